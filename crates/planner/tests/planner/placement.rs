use super::*;
use pyrosome_checkpoint::KvType;

#[test]
fn two_nodes_split_by_tensors_on_a_fast_link_by_layers_on_a_slower_one_and_never_at_the_cost_of_decoding() {
    let (model, pair) = (granite(), [machine("a", 8 * GIB), machine("b", 8 * GIB)]);
    let alone = best(&model, &mesh(&pair[..1], 0.0), json!({}));
    let near = best(&model, &mesh(pair.clone(), 10e-6), json!({}));
    assert_eq!((near.split, near.shape().as_str()), (Split::Tensor, "tensor over 2"));
    assert!(displaces(&near, &alone) && !displaces(&alone, &near) && !displaces(&near, &near));
    assert_eq!(best(&model, &mesh(pair.clone(), 1e-3), json!({})).shape(), "pipeline over 2");
    let far = rank(&model, &mesh(pair, 5e-3), &Options::default());
    assert!(
        far.plans[0] == alone && far.rejected[0].reason.contains("decodes more slowly than on fewer nodes; --on a,b")
    );
    assert_eq!(alone.shape(), "single node");
}

#[test]
fn a_prompts_sums_hide_behind_computing_until_the_link_is_the_limit() {
    let plan = |bytes_per_s: f64, depth: usize| {
        let mut topology = mesh([machine("a", 8 * GIB), machine("b", 8 * GIB)], 50e-6);
        topology.links[0].bytes_per_s = bytes_per_s;
        best(&granite(), &topology, json!({"split": "tensor", "nodes": 2, "depth": depth}))
    };
    assert!(plan(50e6, 128).overlaps_sums && !plan(1.25e9, 128).overlaps_sums);
    assert!(plan(50e6, 8192).prefill_tokens_per_s > 0.99 * plan(125e6, 8192).prefill_tokens_per_s);
    // A token has 49 sums of 1,024 values, in 17 bits each.
    let carried = 5e6 / (49.0 * 1024.0 * 17.0 / 8.0);
    let prefill = plan(5e6, 128).prefill_tokens_per_s;
    assert!((0.95 * carried..=carried).contains(&prefill), "{prefill}");
}

#[test]
fn experts_that_do_not_divide_evenly_run_in_halves_on_a_fast_link_too() {
    let pair = mesh([machine("a", 512 * GIB), machine("b", 512 * GIB)], 10e-6);
    let overlaps = |width: usize| {
        let config = json!({
            "model_type": "granitemoe", "dtype": "bfloat16", "num_hidden_layers": 24, "hidden_size": 1024,
            "num_attention_heads": 16, "num_key_value_heads": 8, "intermediate_size": width, "vocab_size": 49155,
            "num_local_experts": 32, "num_experts_per_tok": 8, "max_position_embeddings": 1024,
        });
        best(&described(config, Some("Q4_K")), &pair, json!({"split": "tensor", "nodes": 2})).overlaps_sums
    };
    // Three blocks of 256 columns go two to one.
    assert_eq!([768, 1024].map(overlaps), [true, false]);
}

#[test]
fn decoding_is_predicted_from_the_bytes_that_a_token_reads() {
    let topology = mesh([machine("a", 64 * GIB)], 0.0);
    // Llama reads all but its embedding, and Granite a quarter of its experts, as its "400M active" says.
    for (model, bytes) in [(llama(), 7.505e9 * 2.0), (granite(), 0.429e9 * 34.0 / 32.0)] {
        let ratio = best(&model, &topology, json!({"depth": 128})).decode_tokens_per_s / (20e9 / bytes);
        assert!((0.85..1.0).contains(&ratio), "{ratio}");
    }
}

#[test]
fn nodes_that_would_fight_over_cores_are_not_combined() {
    for (threads, cores, ranks) in [(1, 2, 2), (2, 2, 1), (1, 1, 1), (3, 4, 1), (4, 8, 2)] {
        let node = |name| Machine { threads, cores, core_pool: "host".into(), ..machine(name, 8 * GIB) };
        let plan = best(&granite(), &mesh([node("a"), node("b")], 1e-6), json!({}));
        assert_eq!(plan.ranks.len(), ranks, "{threads} threads each on {cores} cores");
    }
}

#[test]
fn nodes_on_one_host_share_its_memory_bandwidth() {
    let gain = |pool_bytes_per_s: f64| {
        let mut pair = ["a", "b"].map(|name| Machine { cores: 2, core_pool: "host".into(), ..machine(name, 64 * GIB) });
        pair.iter_mut().for_each(|node| node.speed.pool_bytes_per_s = pool_bytes_per_s);
        let speed = |choices| best(&llama(), &mesh(pair.clone(), 1e-6), choices).decode_tokens_per_s;
        (10.0 * speed(json!({"split": "tensor", "depth": 128})) / speed(json!({"nodes": 1, "depth": 128}))).round()
            / 10.0
    };
    assert_eq!([0.0, 26e9, 99e9].map(gain), [1.0, 1.3, 2.0]);
}

#[test]
fn a_split_that_decodes_no_slower_wins_by_its_prefill() {
    let ranks = |pool_bytes_per_s: f64| {
        let mut pair = ["a", "b"].map(|name| Machine { cores: 2, core_pool: "host".into(), ..machine(name, 64 * GIB) });
        pair.iter_mut().for_each(|node| node.speed.pool_bytes_per_s = pool_bytes_per_s);
        best(&llama(), &mesh(pair, 1e-6), json!({})).ranks.len()
    };
    assert_eq!([20e9, 40e9].map(ranks), [2, 2]);
}

#[test]
fn a_tiny_or_unreachable_node_does_not_stand_in_the_way() {
    let tiny = mesh([machine("a", MIB), machine("b", 8 * GIB)], 10e-6);
    let unreachable = Topology { machines: vec![machine("a", GIB), machine("b", 8 * GIB)], links: Vec::new() };
    for topology in [tiny, unreachable] {
        assert_eq!(names(&best(&granite(), &topology, json!({}))), ["b"]);
    }
}

#[test]
fn unequal_budgets_get_unequal_shards() {
    for model in [llama(), granite()] {
        let tenth = weight_bytes(&model) / 8;
        let nine_to_one = mesh([machine("a", 9 * tenth), machine("b", tenth)], 10e-6);
        let three = mesh([machine("a", 2 * tenth), machine("b", 5 * tenth), machine("c", 3 * tenth)], 10e-6);
        for (topology, split) in [&nine_to_one, &three].into_iter().flat_map(|one| [(one, "tensor"), (one, "pipeline")])
        {
            let plan = best(&model, topology, json!({"split": split}));
            assert_within_budgets(&plan, topology);
            assert!(plan.context >= 2048 && plan.ranks.iter().all(|rank| rank.weight_bytes > tenth / 8), "{plan:?}");
        }
        assert_eq!(best(&model, &three, json!({})).ranks.len(), 3);
    }
}

#[test]
fn shares_follow_speed_but_not_noise() {
    let shares = |factor: f64| {
        let topology = mesh([machine("a", 64 * GIB), faster(factor, machine("b", 64 * GIB))], 10e-6);
        best(&llama(), &topology, json!({})).layout.stages.remove(0).shares
    };
    assert_eq!([shares(0.85), shares(1.19), shares(3.0)], [[1, 1], [1, 1], [2500, 7500]]);
}

#[test]
fn near_ties_go_to_the_node_with_the_files_and_then_by_name() {
    let first = |factor: f64, has_files: bool| {
        let nodes = [faster(factor, machine("b", 9 * GIB)), Machine { has_files, ..machine("a", 8 * GIB) }];
        best(&granite(), &mesh(nodes, 5e-3), json!({})).ranks.remove(0).name
    };
    assert_eq!([first(1.19, true), first(0.85, false), first(1.3, true), first(0.7, false)], ["a", "b", "b", "a"]);
}

#[test]
fn a_node_that_adds_little_is_left_out_with_the_reason() {
    let topology = mesh([machine("a", 64 * GIB), faster(0.08, machine("b", 64 * GIB))], 1e-6);
    let ranking = rank(&llama(), &topology, &Options::default());
    assert_eq!(names(&ranking.plans[0]), ["a"]);
    assert!(ranking.rejected[0].reason.contains("counts as a tie; --on a,b"), "{:?}", ranking.rejected);
}

#[test]
fn a_pipeline_fills_its_fast_node_unless_it_was_asked_for() {
    let topology = mesh([faster(3.0, machine("a", 15 * GIB)), machine("b", 14 * GIB)], 20e-3);
    let layers = |choices| best(&llama(), &topology, choices).layout.stages[0].layers.len();
    assert_eq!(layers(json!({"split": "pipeline"})), 24);
    assert!(layers(json!({})) >= 30);
}

#[test]
fn close_nodes_form_tensor_groups_in_a_pipeline() {
    let mut topology = mesh(["a", "b", "c", "d", "e"].map(|name| machine(name, 4 * GIB)), 20e-3);
    topology.links.extend([tcp(0, 3, 10e-6), tcp(1, 2, 10e-6), tcp(1, 4, 10e-6), tcp(2, 4, 10e-6)]);
    let plan = best(&llama(), &topology, json!({}));
    assert_eq!((plan.shape().as_str(), names(&plan)), ("2 stages of 2+3", vec!["a", "d", "b", "c", "e"]));
}

#[test]
fn the_fast_island_is_found_among_many_nodes() {
    let mut topology = mesh((0..40).map(|index| machine(&format!("n{index:02}"), 6 * GIB)).collect::<Vec<_>>(), 10e-3);
    let island = [7, 19, 23, 38];
    topology.links.extend(island.iter().flat_map(|&a| island.map(|b| tcp(a, b, 5e-6))));
    let plan = best(&llama(), &topology, json!({}));
    assert_eq!((plan.split, names(&plan)), (Split::Tensor, vec!["n07", "n19", "n23", "n38"]));
}

#[test]
fn the_default_context_leaves_room_for_other_models_and_shrinks_when_it_must() {
    let model = llama();
    let with_tokens = |tokens: u64| {
        let topology = mesh([machine("a", weight_bytes(&model) + tokens * (128 << 10))], 0.0);
        let plan = best(&model, &topology, json!({}));
        assert_within_budgets(&plan, &topology);
        (plan.context, plan.step_tokens)
    };
    assert_eq!(with_tokens(400_000), (131_072, 512));
    assert!((48_000..56_000).contains(&with_tokens(64_000).0));
    assert_eq!(with_tokens(13_000), (8192, 512));
    let (context, step_tokens) = with_tokens(2200);
    assert!((768..=1280).contains(&context) && step_tokens < 512, "{context} {step_tokens}");
}

#[test]
fn a_useful_context_comes_before_speed() {
    let model = llama();
    let cramped = faster(4.0, machine("a", weight_bytes(&model) + 220 * MIB));
    let topology = Topology { machines: vec![cramped, machine("b", 64 * GIB)], links: Vec::new() };
    let ranking = rank(&model, &topology, &Options::default());
    assert_eq!(names(&ranking.plans[0]), ["b"]);
    assert!(ranking.rejected.iter().any(|rejection| rejection.reason.contains("has room for a context of only")));
    assert_eq!(names(&best(&model, &topology, json!({"context": 256}))), ["a"]);
}

#[test]
fn explicit_choices_are_obeyed() {
    let topology = mesh(["a", "b", "c"].map(|name| machine(name, 99 * GIB)), 9e-3);
    let plan = |choices| best(&llama(), &topology, choices);
    assert_eq!(plan(json!({"split": "tensor"})).shape(), "tensor over 3");
    assert_eq!(plan(json!({"split": "pipeline"})).shape(), "pipeline over 3");
    assert_eq!(names(&plan(json!({"nodes": 2}))), ["a", "b"]);
    assert_eq!(names(&plan(json!({"on": [" C", "id-a"]}))), ["c", "a"]);
    assert_eq!(names(&plan(json!({"on": ["c", "b"], "nodes": 1}))), ["b"]);
    let chosen = plan(json!({"context": 77, "kv_type": "f32"}));
    assert_eq!((chosen.context, chosen.kv_type), (77, KvType::F32));
}

#[test]
fn a_pair_uses_its_best_link_unless_a_transport_is_given() {
    let mut topology = mesh([machine("a", 8 * GIB), machine("b", 8 * GIB)], 5e-3);
    topology.links.push(Link { kind: LinkKind::Rdma, ..tcp(1, 0, 5e-6) });
    let shape = |transport| best(&granite(), &topology, json!({"transport": transport})).shape();
    assert_eq!(
        ["auto", "rdma", "tcp", "shm"].map(shape),
        ["tensor over 2", "tensor over 2", "pipeline over 2", "single node"]
    );
}

#[test]
fn a_plan_is_reassessed_until_it_cannot_run() {
    let (model, topology) = (granite(), mesh([machine("a", 8 * GIB), machine("b", 8 * GIB)], 10e-6));
    let plan = best(&model, &topology, json!({}));
    let after = |change: &dyn Fn(&mut Topology)| {
        let mut changed = topology.clone();
        change(&mut changed);
        reassess(&plan, &model, &changed, &Options::default())
    };
    let slower = after(&|topology| topology.links[0].latency_s = 1e-3).unwrap();
    assert!(displaces(&plan, &slower) && slower.ranks == plan.ranks && slower.layout == plan.layout);
    assert!(after(&|topology| topology.machines[1].free_bytes = plan.ranks[1].bytes).is_some());
    assert!(after(&|topology| topology.machines[1].free_bytes = plan.ranks[1].bytes - 1).is_none());
    assert!(after(&|topology| topology.machines[0].unfit = Some("is leaving".into())).is_none());
    assert!(after(&|topology| topology.machines.truncate(1)).is_none());
    assert!(after(&|topology| topology.links.clear()).is_none());
    assert!(reassess(&plan, &llama(), &topology, &Options::default()).is_none());
}
