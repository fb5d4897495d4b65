use super::*;
use pyrosome_checkpoint::Checkpoint;
use pyrosome_engine::KvType;

const GIB: u64 = 1 << 30;

/// The tiny Llama at the sizes of a real one: 10.6 GiB in F32.
fn model() -> Model {
    let path = concat!(env!("CARGO_MANIFEST_DIR"), "/../../tests/fixtures/models/llama-9x3");
    let mut model = Checkpoint::open(path.as_ref(), None).unwrap().model().clone();
    let config = &mut model.config;
    (config.hidden, config.ffn, config.head_size, config.context) = (12_288, 14_336, 128, 1 << 20);
    model
}

fn node(name: &str, gib: u64, round_trip_us: u64) -> Candidate {
    Candidate {
        id: format!("id-{name}"),
        name: name.to_owned(),
        host: name.to_owned(),
        free_bytes: gib * GIB,
        threads: 4,
        round_trip: Duration::from_micros(round_trip_us),
        has_files: true,
        unfit: None,
    }
}

fn names(plan: &Plan) -> Vec<&str> {
    plan.ranks.iter().map(|(node, _)| node.name.as_str()).collect()
}

#[test]
fn a_model_that_fits_stays_on_the_roomiest_node_with_the_context_that_fits() {
    let plan = place(&model(), &[node("a", 1, 0), node("b", 12, 50)], &Options::default()).unwrap();
    assert_eq!(names(&plan), ["b"]);
    assert!((100_000..1 << 20).contains(&plan.config.context), "{}", plan.config.context);
    assert!((11 * GIB..=12 * GIB).contains(&plan.ranks[0].1));
}

#[test]
fn a_larger_one_takes_the_fewest_nodes_and_the_split_that_suits_their_distance() {
    for (round_trip, split) in [(50, Split::Tensor), (5000, Split::Pipeline)] {
        let nodes = [node("a", 8, 0), node("b", 8, round_trip), node("c", 7, 0)];
        let plan = place(&model(), &nodes, &Options::default()).unwrap();
        assert_eq!((names(&plan), plan.split), (vec!["a", "b"], split));
    }
}

#[test]
fn unequal_nodes_get_shards_within_their_memory() {
    let plan = place(&model(), &[node("a", 3, 0), node("b", 10, 0)], &Options::default()).unwrap();
    assert_eq!(plan.config.layout.stages[0].shares, [10 * GIB, 3 * GIB]);
    assert!(plan.ranks.iter().all(|(node, reserved)| *reserved <= node.free_bytes));
}

#[test]
fn explicit_choices_are_obeyed() {
    let nodes = [node("a", 99, 0), node("b", 99, 9000), node("c", 99, 0)];
    let plan = |options| place(&model(), &nodes, &options).unwrap();
    assert_eq!(names(&plan(Options { split: Split::Tensor, ..Options::default() })), ["a", "b", "c"]);
    assert_eq!(names(&plan(Options { nodes: Some(2), ..Options::default() })), ["a", "b"]);
    assert_eq!(names(&plan(Options { on: vec![" C".into(), "id-a".into()], ..Options::default() })), ["c", "a"]);
    let config = plan(Options { context: Some(77), kv_type: Some(KvType::F32), ..Options::default() }).config;
    assert_eq!((config.context, config.kv_type), (77, KvType::F32));
}

#[test]
fn refusals_give_a_reason_to_act_on() {
    let nodes = [
        node("a", 4, 0),
        node("b", 4, 0),
        Candidate { unfit: Some("runs with --no-worker".into()), ..node("c", 99, 0) },
    ];
    for (options, expected) in [
        (Options::default(), "GiB on a, which has 4.0 GiB free, and "),
        (
            Options { nodes: Some(3), ..Options::default() },
            "needs 3 of the nodes, and 2 can take it; c runs with --no-worker",
        ),
        (Options { nodes: Some(0), ..Options::default() }, "--nodes must be 1 to 64"),
        (Options { on: vec!["d".into()], ..Options::default() }, "no node that is up is named \"d\""),
        (Options { on: vec!["c".into()], ..Options::default() }, "c runs with --no-worker"),
        (Options { on: vec!["a".into(), "A".into()], ..Options::default() }, "twice"),
        (Options { context: Some(usize::MAX), ..Options::default() }, "outside the model's range"),
        (Options { split: Split::Expert, ..Options::default() }, "no expert split"),
        (Options { transport: TransportChoice::Rdma, ..Options::default() }, "no RDMA transport"),
    ] {
        let reason = place(&model(), &nodes, &options).unwrap_err();
        assert!(reason.contains(expected), "{reason}");
    }
    assert!(place(&model(), &[], &Options::default()).unwrap_err().contains("0 can take it"));
}
