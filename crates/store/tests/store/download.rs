use std::fs;
use std::sync::Mutex;

use pyrosome_store::{Error, LocalModel, Store, StoreConfig};
use tempfile::{TempDir, tempdir};
use tokio::sync::Notify;

use crate::mock::{Fault, Hub, REPO, REVISION, contents};
use crate::{config, name};

const CHECKPOINT: [&str; 3] = ["config.json", "model.safetensors", "tokenizer.json"];

async fn set_up(files: &[&str]) -> (Hub, Store, TempDir) {
    let (hub, home) = (Hub::start(files).await, tempdir().unwrap());
    let store = Store::new(config(home.path(), &hub.endpoint)).unwrap();
    (hub, store, home)
}

async fn fetch(store: &Store, text: &str) -> Result<LocalModel, Error> {
    store.fetch(&name(text), |_| {}).await
}

fn assert_whole(model: &LocalModel) {
    for file in CHECKPOINT {
        assert!(fs::read(model.path.join(file)).unwrap() == contents(file), "{file} differs");
    }
}

#[tokio::test]
async fn takes_only_what_a_checkpoint_needs_and_only_once() {
    let extras = ["README.md", "consolidated.safetensors", "onnx/model.safetensors", "tiny-Q4_0.gguf"];
    let (hub, store, home) = set_up(&[&extras[..], &CHECKPOINT[..]].concat()).await;
    let reports = Mutex::new(Vec::new());
    let model = store.fetch(&name("acme/tiny:q8_0"), |report| reports.lock().unwrap().push(report)).await.unwrap();

    assert_whole(&model);
    assert_eq!(fs::read_dir(&model.path).unwrap().count(), CHECKPOINT.len());
    assert_eq!(model.path, home.path().join("models/hub/acme/tiny/snapshots").join(REVISION));
    assert_eq!(model.quantize.as_deref(), Some("Q8_0"));
    let reports = reports.into_inner().unwrap();
    assert!(reports.is_sorted_by_key(|report| report.done) && reports.iter().all(|report| report.total == 100_200));
    assert_eq!(reports.last().unwrap().done, 100_200);

    let requests = hub.requests().len();
    assert_whole(&fetch(&store, "ACME/Tiny").await.unwrap());
    assert_eq!(hub.requests().len(), requests);
    assert_eq!(store.list(), [REPO]);
}

#[tokio::test]
async fn a_tag_picks_one_gguf() {
    let files = ["t-BF16.gguf", "t-F16.gguf", "mmproj-F16.gguf", "t.q4_k_m.gguf", "big/t-Q8_0-00001-of-00002.gguf"];
    let (hub, store, _home) = set_up(&files).await;
    let untagged = fetch(&store, REPO).await.unwrap_err().to_string();
    assert!(untagged.ends_with("BF16, F16, Q4_K_M, Q8_0"), "{untagged}");
    assert!(matches!(fetch(&store, "acme/tiny:Q4_K").await, Err(Error::UnknownTag { .. })));
    assert!(matches!(fetch(&store, "acme/tiny:Q8_0").await, Err(Error::SplitGguf { .. })));
    for (text, file) in [("acme/tiny:f16", "t-F16.gguf"), ("acme/tiny:Q4_K_M", "t.q4_k_m.gguf")] {
        let model = fetch(&store, text).await.unwrap();
        assert!(fs::read(model.path).unwrap() == contents(file) && model.quantize.is_none());
    }
    assert_eq!(hub.weight_offsets(), [0, 0]);
    assert_eq!(store.list(), ["acme/tiny:F16", "acme/tiny:Q4_K_M"]);
}

#[tokio::test]
async fn a_lone_gguf_needs_no_tag() {
    let (_hub, store, _home) = set_up(&["config.json", "sub/tiny.gguf"]).await;
    let model = fetch(&store, REPO).await.unwrap();
    assert!(model.path.ends_with("sub/tiny.gguf"));
    assert_eq!(store.find(&name(REPO)).unwrap().unwrap().path, model.path);
}

#[tokio::test]
async fn survives_cuts_a_refused_range_and_an_ignored_range() {
    let (hub, store, _home) = set_up(&CHECKPOINT).await;
    let refused = Fault::Status(416, "retry-after: 0".into());
    hub.misbehave([Fault::CutAfter(40_000), refused, Fault::CutAfter(50_000), Fault::IgnoreRange]);
    assert_whole(&fetch(&store, REPO).await.unwrap());
    assert_eq!(hub.weight_offsets(), [0, 40_000, 0, 50_000]);
}

#[tokio::test]
async fn gives_up_in_the_end_and_resumes_later() {
    let (hub, store, _home) = set_up(&CHECKPOINT).await;
    hub.misbehave([Fault::CutAfter(40_000)]);
    hub.misbehave(vec![Fault::Status(503, "retry-after: 0".into()); 5]);
    let error = fetch(&store, REPO).await.unwrap_err().to_string();
    assert!(error.contains("model.safetensors") && error.contains("503"), "{error}");
    assert!(store.find(&name(REPO)).unwrap().is_none() && store.list().is_empty());
    assert_whole(&fetch(&store, REPO).await.unwrap());
    assert_eq!(hub.weight_offsets()[1..], [40_000; 6]);
}

#[tokio::test]
async fn a_dropped_fetch_frees_the_model_for_the_next() {
    let (hub, store, _home) = set_up(&CHECKPOINT).await;
    hub.misbehave([Fault::HangAfter(40_000)]);
    let (model, under_way) = (name(REPO), Notify::new());
    let progress = |report: pyrosome_store::Progress| {
        if report.done >= 40_000 {
            under_way.notify_one();
        }
    };
    tokio::select! {
        _ = store.fetch(&model, progress) => panic!("the hub never sent the whole file"),
        () = under_way.notified() => {}
    }
    assert!(store.find(&model).unwrap().is_none());
    assert_whole(&fetch(&store, REPO).await.unwrap());
}

#[tokio::test]
async fn a_corrupt_file_is_fetched_again_but_never_kept() {
    let (hub, store, _home) = set_up(&CHECKPOINT).await;
    hub.misbehave(vec![Fault::FlipByte; 3]);
    assert!(matches!(fetch(&store, REPO).await, Err(Error::Corrupt { .. })));
    assert!(store.find(&name(REPO)).unwrap().is_none());
    assert_whole(&fetch(&store, REPO).await.unwrap());
}

#[tokio::test]
async fn a_file_that_was_cut_short_on_disk_is_replaced() {
    let (_hub, store, _home) = set_up(&CHECKPOINT).await;
    fs::write(fetch(&store, REPO).await.unwrap().path.join("model.safetensors"), "short").unwrap();
    assert!(store.find(&name(REPO)).unwrap().is_none());
    assert_whole(&fetch(&store, REPO).await.unwrap());
}

#[tokio::test(flavor = "multi_thread")]
async fn stores_in_one_home_share_a_download() {
    let (hub, _, home) = set_up(&CHECKPOINT).await;
    hub.misbehave([Fault::CutAfter(40_000)]);
    let tasks = [(); 4].map(|()| {
        let store = Store::new(config(home.path(), &hub.endpoint)).unwrap();
        tokio::spawn(async move { fetch(&store, REPO).await })
    });
    for task in tasks {
        assert_whole(&task.await.unwrap().unwrap());
    }
    assert_eq!(hub.weight_offsets(), [0, 40_000]);
}

#[tokio::test]
async fn the_token_goes_to_the_hub_only() {
    let files = [&CHECKPOINT[..], &["README.md"]].concat();
    let (hub, other, home) = (Hub::start(&files).await, Hub::start(&files).await, tempdir().unwrap());
    let location = format!("location: {}/{REPO}/resolve/{REVISION}/model.safetensors", other.endpoint);
    hub.serve_later_pages_at(&other);
    // The other host redirects once more, to itself.
    hub.misbehave([Fault::Status(302, location.clone())]);
    other.misbehave([Fault::Status(302, location)]);
    let store = Store::new(StoreConfig { token: Some("secret".into()), ..config(home.path(), &hub.endpoint) }).unwrap();
    assert_whole(&fetch(&store, REPO).await.unwrap());
    assert!(hub.requests().iter().all(|request| request.authorization.as_deref() == Some("Bearer secret")));
    assert_eq!(
        other.requests().into_iter().map(|request| request.authorization).collect::<Vec<_>>(),
        [None, None, None]
    );
}

#[tokio::test]
async fn file_names_stay_inside_the_store() {
    for file in ["../outside.gguf", "sub/../../outside.gguf", "sub//outside.gguf"] {
        let (hub, store, home) = set_up(&[file]).await;
        assert!(matches!(fetch(&store, REPO).await, Err(Error::BadAnswer { .. })), "{file}");
        assert!(hub.weight_offsets().is_empty() && !home.path().join("models").exists());
    }
}

#[tokio::test]
async fn refusals_say_which_they_are() {
    let (hub, store, _home) = set_up(&CHECKPOINT).await;
    assert!(matches!(fetch(&store, "acme/tinny").await, Err(Error::UnknownRepository { .. })));
    hub.misbehave([Fault::Status(401, "x-error-code: GatedRepo".into())]);
    assert!(matches!(fetch(&store, REPO).await, Err(Error::Gated { .. })));
    let (_hub, store, _home) = set_up(&["config.json", "pytorch_model.bin", "tokenizer.json"]).await;
    assert!(matches!(fetch(&store, REPO).await, Err(Error::NotAModel { .. })));
}

#[tokio::test]
async fn offline_contacts_nothing() {
    let (hub, _, home) = set_up(&CHECKPOINT).await;
    let store = Store::new(StoreConfig { offline: true, ..config(home.path(), &hub.endpoint) }).unwrap();
    assert!(matches!(fetch(&store, REPO).await, Err(Error::Offline { .. })));
    assert!(matches!(fetch(&store, "tiny").await, Err(Error::NotInFolders { .. })));
    assert!(hub.requests().is_empty());
}
