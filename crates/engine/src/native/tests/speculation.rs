//! Draft tokens change how many steps an answer takes, and nothing else.

use super::serving::{every_split, greedy, ids, serve};
use super::*;
use crate::scheduler::Scheduler;
use crate::{Request, Sampling, SpeculationStats};

/// A random model falls into loops, which its context predicts. With noise it leaves them again.
fn requests(speculate: bool) -> [Request; 3] {
    let noisy =
        Sampling { temperature: 0.4, seed: 5, frequency_penalty: 0.01, logprobs: Some(1), ..Sampling::default() };
    let shortlisted = Sampling { temperature: 0.8, top_k: 2, ..Sampling::default() };
    // The first crosses a granule, and the others end in the middle of a draft.
    [
        greedy(&[5, 6, 7, 8].repeat(60), 60),
        Request { sampling: noisy, ..greedy(&[9, 9, 9], 41) },
        Request { sampling: shortlisted, ..greedy(&[1, 2], 30) },
    ]
    .map(|request| Request { speculate, ..request })
}

fn draft(name: &str) -> Leader {
    let Trial { path, config, .. } = Trial::new(tiny(name), None, Layout::tensor, &[1]);
    let listener = Listener::bind(Ipv4Addr::LOCALHOST.into()).unwrap();
    let address = (Ipv4Addr::LOCALHOST, listener.port()).into();
    let group = Group::connect(listener, GroupConfig::new(0, vec![address], ClusterKey::generate().unwrap(), 1));
    let (checkpoint, device) = (Checkpoint::open(&path, None).unwrap(), RankDevice::open(None, 1).unwrap());
    Leader::new(Rank::load(&checkpoint, config, group.unwrap(), device).unwrap())
}

/// The answers one by one and then together.
fn answers(trial: &Trial, speculate: bool, draft_name: Option<&str>) -> (Vec<Vec<u32>>, SpeculationStats) {
    trial.run(|engine| {
        let (mut scheduler, requests) = (Scheduler::new(engine), requests(speculate));
        scheduler.take_drafts_as_free();
        draft_name.into_iter().for_each(|name| scheduler.set_draft(Box::new(draft(name))));
        let turns = requests.chunks(1).chain([&requests[..]]).flat_map(|some| serve(&mut scheduler, some));
        (turns.map(|answer| ids(&answer)).collect(), scheduler.speculation_stats)
    })
}

#[test]
fn every_split_gives_the_same_tokens_with_accepted_and_rejected_drafts() {
    let (expected, none) = answers(&Trial::new(tiny("granite"), None, Layout::tensor, &[1]), false, None);
    assert_eq!(none, SpeculationStats::default());
    for (split, mut trial) in every_split() {
        trial.config.capacity.pool_tokens = 8192;
        let [lookup, twin, stranger] = [None, Some("granite"), Some("llama-9x3")].map(|draft| {
            let (found, stats) = answers(&trial, true, draft);
            assert_eq!(found, expected, "{split} with {draft:?}");
            stats
        });
        assert!(0 < lookup.accepted && lookup.accepted < lookup.drafted, "{split}: {lookup:?}");
        // The model as its own draft is right even about noise.
        assert!(twin.accepted > 200 && twin.accepted > twin.drafted * 3 / 4, "{split}: {twin:?}");
        assert!(stranger.drafted > lookup.drafted && stranger.accepted < twin.accepted, "{split}: {stranger:?}");
    }
}
