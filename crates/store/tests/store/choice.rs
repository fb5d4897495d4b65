use std::sync::Mutex;

use pyrosome_planner::{Description, Options, rank};
use pyrosome_store::Store;
use tempfile::tempdir;

use crate::mock::{Hub, REPO};
use crate::{config, fixture, name};

const ROOMY: usize = 1 << 20;
const FAST: Option<(f64, usize)> = Some((50.0, ROOMY));
const SLOW: Option<(f64, usize)> = Some((5.0, ROOMY));
const CRAMPED: Option<(f64, usize)> = Some((50.0, 16));

/// `verdicts` are the speed and context of each variant that is planned, in turn. Gives the tag, and whether it fits.
async fn choose(tags: &[&str], verdicts: &[Option<(f64, usize)>]) -> (String, bool) {
    let file = std::fs::read(fixture("models/llama-q4k.gguf")).unwrap();
    let (home, hub) =
        (tempdir().unwrap(), Hub::with(tags.iter().map(|tag| (format!("m-{tag}.gguf"), file.clone())).collect()));
    let topology = Description::from_names("M3 Ultra").unwrap().topology;
    let verdicts = Mutex::new(verdicts.iter());
    let plan = async |model| {
        let mut plan = rank(&model, &topology, &Options::default()).plans.remove(0);
        (plan.decode_tokens_per_s, plan.context) = verdicts.lock().unwrap().next().unwrap().ok_or("too large")?;
        Ok(plan)
    };
    let store = Store::new(config(home.path(), &hub.endpoint)).unwrap();
    let chosen = store.choose(&name(REPO), u64::MAX, &plan).await.unwrap();
    assert_eq!(verdicts.lock().unwrap().len(), 0);
    assert_eq!(hub.requests().iter().filter(|request| request.target.contains("/revision/")).count(), 1);
    (chosen.variant.name.tag().unwrap().to_owned(), chosen.plan.is_ok())
}

#[tokio::test]
async fn the_best_quantization_leaves_room_and_speed() {
    let tags = ["BF16", "Q8_0", "Q6_K", "Q4_K_M", "Q3_K_M", "Q2_K", "IQ1_S"];
    // Q4_K_M is planned first, and then either those above it or those below.
    for (verdicts, tag, fits) in [
        (&[FAST, FAST][..], "Q8_0", true),
        (&[FAST, None, FAST], "Q6_K", true),
        (&[FAST, SLOW, CRAMPED], "Q4_K_M", true),
        (&[SLOW], "Q4_K_M", true),
        (&[CRAMPED, SLOW], "Q3_K_M", true),
        (&[None, CRAMPED, CRAMPED], "Q3_K_M", true),
        (&[None, None, None], "Q2_K", false),
    ] {
        assert_eq!(choose(&tags, verdicts).await, (tag.to_owned(), fits), "{verdicts:?}");
    }
    assert_eq!(choose(&["mxfp4"], &[SLOW]).await.0, "MXFP4");
    assert_eq!(choose(&["F16"], &[FAST]).await.0, "F16");
}
