use crate::{Random, tiny};
use pyrosome_checkpoint::{Checkpoint, DataType, Layout, Model, Part, Slice, Weight};

fn model(name: &str, quantize: Option<&str>) -> Model {
    Checkpoint::open(&tiny(name), quantize).unwrap().model().clone()
}

#[test]
fn shards_cover_each_matrix_once_and_respect_blocks() {
    let mut random = Random(1);
    let models = [("llama-9x3", None), ("llama-8x2", Some("Q8_0")), ("granite", None), ("llama-q4k.gguf", None)];
    for model in models.map(|(name, quantize)| model(name, quantize)) {
        for round in 0..100 {
            let ranks = if round == 0 { 64 } else { 1 + random.below(9) };
            let shares: Vec<u64> = (0..ranks).map(|_| random.below(10) as u64).collect();
            for layout in [Layout::tensor(&model, &shares), Layout::pipeline(&model, &shares)] {
                let shards: Vec<_> = (0..ranks).map(|rank| layout.shard(&model, rank).unwrap()).collect();
                let tokens = |range: fn(&_) -> _| shards.iter().flat_map::<std::ops::Range<usize>, _>(range).eq(0..300);
                assert!(tokens(|shard| shard.embedding.clone()) && tokens(|shard| shard.head.clone()));
                let slices: Vec<_> = shards.iter().map(|shard| shard.slices(&model)).collect();
                for (weight, info) in &model.tensors {
                    use Part::*;
                    let pieces: Vec<&Slice> = slices.iter().filter_map(|slices| slices.get(weight)).collect();
                    let on_blocks = |slice: &&Slice| slice.0[0].start.is_multiple_of(info.held.block_values());
                    assert!(!pieces.is_empty() && pieces.iter().all(on_blocks), "{weight:?} as {shares:?}");
                    if let Weight::Layer(_, Query | AttentionOut | Gate | Up | Down)
                    | Weight::Bias(_, AttentionOut | Down) = weight
                    {
                        let bytes: usize = pieces.iter().map(|slice| slice.bytes(info.held)).sum();
                        assert_eq!(bytes, model.whole(*weight).bytes(info.held), "{weight:?} as {shares:?}");
                    }
                }
            }
        }
    }
}

#[test]
fn nine_heads_on_four_ranks_even_out_over_the_layers() {
    let model = model("llama-9x3", None);
    let layout = Layout::tensor(&model, &[1; 4]);
    for rank in 0..4 {
        let shard = layout.shard(&model, rank).unwrap();
        assert!(shard.layers.iter().all(|layer| (2..=3).contains(&layer.heads.len())));
        assert!((11..=12).contains(&shard.layers.iter().map(|layer| layer.heads.len()).sum::<usize>()));
    }
    let second = &layout.shard(&model, 2).unwrap().layers[0];
    assert_eq!((second.heads.clone(), second.kv_heads.clone()), (5..7, 1..3));
}

#[test]
fn experts_are_cut_while_they_can_be_and_then_placed_whole() {
    let model = model("granite", None);
    let layer = |ranks| Layout::tensor(&model, &vec![1; ranks]).shard(&model, 0).unwrap().layers.remove(0);
    assert_eq!((layer(3).ffn, layer(3).experts), (0..32, 0..5));
    assert_eq!((layer(5).ffn, layer(5).experts), (0..96, 0..1));
}

#[test]
fn a_layout_with_a_gap_has_no_shards() {
    let model = model("granite", None);
    let mut layout = Layout::pipeline(&model, &[1, 1]);
    assert!(layout.shard(&model, 1).is_some() && layout.shard(&model, 2).is_none());
    layout.stages[1].layers.start += 1;
    assert!(layout.shard(&model, 0).is_none());
}

#[test]
fn quantizing_spares_norms_and_rows_that_are_not_whole_blocks() {
    let held = |name, tag, part| model(name, Some(tag)).tensors[&Weight::Layer(1, part)].held.to_string();
    assert_eq!(held("granite", " q4_0", Part::Down), "Q4_0");
    assert_eq!(held("granite", "Q4_K_M", Part::Down), "Q8_0");
    assert_eq!(held("granite", "Q8_0", Part::Router), "F32");
    assert_eq!(held("llama-9x3", "Q8_0", Part::Query), "F32");
    assert_eq!(model("granite", Some("bf16")).tensors[&Weight::Embedding].held, DataType::BF16);
}
