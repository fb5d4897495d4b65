//! Guesses change how many steps an answer takes, and nothing else.

use super::serving::{every_split, greedy, ids, serve};
use super::*;
use crate::scheduler::Scheduler;
use crate::{Guesses, Request, Sampling};

/// A random model falls into loops, which its context predicts. With noise it leaves them again.
fn requests(speculate: bool) -> [Request; 3] {
    let noisy =
        Sampling { temperature: 0.4, seed: 5, frequency_penalty: 0.01, logprobs: Some(1), ..Sampling::default() };
    let shortlisted = Sampling { temperature: 0.8, top_k: 2, ..Sampling::default() };
    // The first crosses a granule, and the others end in the middle of guesses.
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
    let (checkpoint, seat) = (Checkpoint::open(&path, None).unwrap(), Seat::open(None, 1).unwrap());
    Leader::new(Rank::load(&checkpoint, config, group.unwrap(), seat).unwrap())
}

/// The answers one by one and then together.
fn answers(trial: &Trial, speculate: bool, draft_name: Option<&str>) -> (Vec<Vec<u32>>, Guesses) {
    trial.run(|engine| {
        let (mut scheduler, requests) = (Scheduler::new(engine), requests(speculate));
        scheduler.take_guesses_as_free();
        draft_name.into_iter().for_each(|name| scheduler.set_draft(Box::new(draft(name))));
        let turns = requests.chunks(1).chain([&requests[..]]).flat_map(|some| serve(&mut scheduler, some));
        (turns.map(|answer| ids(&answer)).collect(), scheduler.guesses)
    })
}

#[test]
fn every_split_gives_the_same_tokens_with_right_and_wrong_guesses() {
    let (expected, none) = answers(&Trial::new(tiny("granite"), None, Layout::tensor, &[1]), false, None);
    assert_eq!(none, Guesses::default());
    for (split, mut trial) in every_split() {
        trial.config.capacity.pool_tokens = 8192;
        let [lookup, twin, stranger] = [None, Some("granite"), Some("llama-9x3")].map(|draft| {
            let (found, guesses) = answers(&trial, true, draft);
            assert_eq!(found, expected, "{split} with {draft:?}");
            guesses
        });
        assert!(0 < lookup.right && lookup.right < lookup.made, "{split}: {lookup:?}");
        // The model as its own draft is right even about noise.
        assert!(twin.right > 200 && twin.right > twin.made * 3 / 4, "{split}: {twin:?}");
        assert!(stranger.made > lookup.made && stranger.right < twin.right, "{split}: {stranger:?}");
    }
}
