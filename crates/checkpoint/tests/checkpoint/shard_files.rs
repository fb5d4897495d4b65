use crate::{Random, bytes_of, format, tiny};
use pyrosome_checkpoint::{Checkpoint, Layout, Model, ShardFile, Slice, Weight};
use std::fs;

/// The file in reads of random sizes, each of which starts afresh as after an interruption.
fn stream(checkpoint: &Checkpoint, slices: &[(Weight, Slice)], random: &mut Random) -> Vec<u8> {
    let (file, mut bytes) = (ShardFile::new(checkpoint.model(), slices).unwrap(), Vec::new());
    loop {
        let mut buffer = vec![0; 1 + random.below(9000)];
        match file.read_at(checkpoint, bytes.len() as u64, &mut buffer).unwrap() {
            0 => break,
            length => bytes.extend(&buffer[..length]),
        }
    }
    assert_eq!(bytes.len() as u64, file.bytes());
    bytes
}

fn scattered_experts(model: &Model, shares: &[u64]) -> Layout {
    let mut layout = Layout::expert(model, shares);
    for ranks in layout.expert_ranks.iter_mut().flatten() {
        ranks.iter_mut().enumerate().for_each(|(expert, rank)| *rank = u8::from(expert == 1));
    }
    layout
}

#[test]
fn a_shard_file_serves_its_ranks_slices_and_no_others() {
    let (file, mut random) = (tempfile::NamedTempFile::new().unwrap(), Random(3));
    for (path, quantize) in [
        (tiny("granite"), Some("Q8_0")),
        (tiny("granite-f32.gguf"), None),
        (format("mxfp4-gpt-oss"), None),
        (format("fp8-deepseek"), None),
        (tiny("../families/qwen3-next"), None),
        (tiny("../families/qwen3.5-moe-f32.gguf"), None),
    ] {
        let whole = Checkpoint::open(&path, quantize).unwrap();
        let model = whole.model();
        for divide in [Layout::tensor, Layout::pipeline, scattered_experts] {
            let [own, other] = [0, 1].map(|rank| divide(model, &[1, 1]).slices(model, rank).unwrap());
            let bytes = stream(&whole, &own, &mut random);
            fs::write(&file, &bytes).unwrap();
            let shard = Checkpoint::open(file.path(), None).unwrap();
            assert_eq!(shard.model(), model);
            assert!(shard.covers(model, &own) && !shard.covers(model, &other) && whole.covers(model, &other));
            assert_eq!(shard.bytes_read(), 0);
            for (weight, slice) in &own {
                assert_eq!(bytes_of(&shard, *weight, slice), bytes_of(&whole, *weight, slice), "{weight:?}");
            }
            let refusal = other.iter().find_map(|(weight, slice)| shard.read(*weight, slice, |_| {}).err());
            assert!(refusal.unwrap().to_string().contains("does not hold columns"));
            assert_eq!(stream(&shard, &own, &mut random), bytes);
            assert_ne!(ShardFile::new(model, &own).unwrap().key(), ShardFile::new(model, &other).unwrap().key());
        }
    }
}

#[test]
fn under_the_expert_split_a_rank_needs_its_own_experts() {
    let model = Model::describe(&tiny("granite"), None).unwrap();
    let runs = |rank| {
        let slices = scattered_experts(&model, &[1, 1]).slices(&model, rank).unwrap().into_iter();
        let down = slices.filter(|(weight, _)| *weight == Weight::Layer(2, pyrosome_checkpoint::Part::Down));
        down.map(|(_, Slice([.., matrices]))| (matrices.start, matrices.end)).collect::<Vec<_>>()
    };
    assert_eq!((runs(0), runs(1)), (vec![(0, 1), (2, 5)], vec![(1, 2)]));
}

#[test]
fn wrong_requests_and_damaged_shard_files_are_refused() {
    let whole = Checkpoint::open(&format("mlx-llama-4bit"), None).unwrap();
    let model = whole.model();
    for slice in [[0..64, 0..301, 0..1], [0..16, 0..1, 0..1], [0..64, 5..5, 0..1], [0..64, 0..1, 0..usize::MAX]] {
        let refusal = ShardFile::new(model, &[(Weight::Embedding, Slice(slice))]).err().unwrap();
        assert!(refusal.to_string().contains("which the model lacks"), "{refusal}");
    }
    let slices = Layout::tensor(model, &[1, 1]).slices(model, 1).unwrap();
    let another = Checkpoint::open(&format("mlx-llama-8bit"), None).unwrap();
    assert!(ShardFile::new(model, &slices).unwrap().read_at(&another, 0, &mut [0]).is_err());
    assert!(!another.covers(model, &slices));

    let (file, mut random) = (tempfile::NamedTempFile::new().unwrap(), Random(5));
    let bytes = stream(&whole, &slices, &mut random);
    let open = |bytes: &[u8]| {
        fs::write(&file, bytes).unwrap();
        Checkpoint::open(file.path(), None).map_err(|error| error.to_string())
    };
    for length in (0..40).chain([900, bytes.len() - 1]) {
        assert!(open(&bytes[..length]).err().unwrap().contains("is truncated"), "{length}");
    }
    assert!(open(&[&bytes[..], &[0]].concat()).err().unwrap().contains("is corrupt"));
    assert!(open(&[&bytes[..8], &[3], &bytes[9..]].concat()).err().unwrap().contains("shard file of version 3"));
    let header_bytes = 16 + u32::from_le_bytes(bytes[12..16].try_into().unwrap()) as usize;
    for _ in 0..1000 {
        let mut damaged = bytes.clone();
        damaged[random.below(header_bytes)] = b'0' + random.below(10) as u8;
        if let Ok(shard) = open(&damaged) {
            slices.iter().for_each(|(weight, slice)| drop(shard.read(*weight, slice, |_| {})));
        }
    }
}
