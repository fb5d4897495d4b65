//! MLX, MXFP4 and FP8 files, and other layouts of experts, against what mlx-lm, transformers or PyTorch reads.

use super::*;
use pyrosome_checkpoint::Weight;

const MODELS: [&str; 14] = [
    "mlx-llama-4bit",
    "mlx-llama-8bit",
    "mlx-qwen3-moe-mixed",
    "mlx-gpt-oss-mxfp4-q8",
    "mlx-deepseek-4bit",
    "mlx-mixtral-5bit",
    "mlx-granitemoe-5bit",
    "mlx-glm4-moe-5bit",
    "mxfp4-gpt-oss",
    "fp8-deepseek",
    "fp8-qwen3-moe",
    "fused-mixtral",
    "fused-granitemoe",
    "fused-glm4-moe",
];

#[derive(Deserialize)]
struct Extras {
    weights: Vec<(Weight, [f64; 4])>,
    /// mlx-lm's logits if it rounds the inputs of quantized matrices, as ggml's kernels do.
    with_rounded_inputs: Option<Vec<(usize, Vec<f32>)>>,
}

fn folder(name: &str) -> PathBuf {
    fixture("formats").join(name)
}

fn expected<T: serde::de::DeserializeOwned>(name: &str) -> T {
    serde_json::from_slice(&std::fs::read(folder(name).join("reference.json")).unwrap()).unwrap()
}

/// Sums under pseudo-random signs, as in `make_formats.py`. Errors in the values move them by about the errors' norm.
fn fingerprint(values: &[f32]) -> [f64; 4] {
    const GOLDEN: u64 = 0x9E37_79B9_7F4A_7C15;
    let mut sums = [0.0; 4];
    for (index, &value) in (1u64..).zip(values) {
        let mixed = index.wrapping_mul(GOLDEN);
        let signs = (mixed ^ mixed >> 32).wrapping_mul(GOLDEN);
        for (bit, sum) in sums.iter_mut().enumerate() {
            *sum += f64::from(if signs >> (63 - bit) & 1 == 0 { value } else { -value });
        }
    }
    sums
}

#[test]
fn every_weight_is_exact_or_rounded_as_its_note_says() {
    let mut rounded = Vec::new();
    for name in MODELS {
        let checkpoint = Checkpoint::open(&folder(name), None).unwrap();
        let (model, Extras { weights, .. }) = (checkpoint.model(), expected(name));
        assert_eq!(weights.len(), model.tensors.len(), "{name}");
        for (weight, sums) in weights {
            let (slice, stored, mut bytes) = (model.whole(weight), model.tensors[&weight].stored, Vec::new());
            checkpoint.read(weight, &slice, |piece| bytes.extend(piece)).unwrap();
            let mut values = vec![0.0; slice.shape().iter().product()];
            loader::kind(stored).decode(&bytes, &mut values);
            let squares: f64 =
                fingerprint(&values).iter().zip(sums).map(|(ours, theirs)| (ours - theirs).powi(2)).sum();
            let error = (squares / 4.0 / values.iter().map(|&value| f64::from(value).powi(2)).sum::<f64>()).sqrt();
            let lossy = stored == DataType::Q8_0;
            assert!(error < if lossy { 0.02 } else { 2e-6 }, "{name}, {weight:?} as {stored}: {error}");
            assert!(!lossy || !model.notes.is_empty());
            rounded.extend(lossy.then_some(error * error));
        }
    }
    let error = (rounded.iter().sum::<f64>() / rounded.len() as f64).sqrt();
    println!("rounding to Q8_0 changed {} weights by {:.2}%", rounded.len(), error * 100.0);
    assert!(error < 0.0065, "{error}");
}

#[test]
fn logits_match_on_one_rank_and_on_three() {
    let mut misses = Vec::new();
    for name in MODELS {
        let (exact, mut rounded, extras): (Logits, Logits, Extras) = (expected(name), expected(name), expected(name));
        rounded.logits = extras.with_rounded_inputs.unwrap_or(rounded.logits);
        // FP8 is rounded to Q8_0, as no reference is. That is 25 times as coarse as F16, which shows what rounding costs.
        let in_f16 = || Trial::new(folder(name), Some("F16"), Layout::tensor, &[1]).error(&exact);
        let as_stored = if name.starts_with("fp8") { 2.0 * 25.0 * in_f16() } else { 0.05 };
        let runs = [(None, &rounded, as_stored), (Some("F16"), &exact, 0.01), (Some("F32"), &exact, TOLERANCE)];
        for (quantize, expected, bound) in runs {
            for ranks in [1, 3] {
                let error = Trial::new(folder(name), quantize, Layout::tensor, &vec![1; ranks]).error(expected);
                println!("{name} as {} on {ranks}: {error:.1e}", quantize.unwrap_or("stored"));
                misses.extend((error >= bound).then_some((name, quantize, ranks, error)));
            }
        }
    }
    assert_eq!(misses, []);
}

#[test]
fn a_split_gguf_file_matches_transformers() {
    let part = folder("split").join("llama-8x2-00002-of-00003.gguf");
    assert!(Trial::new(part, None, Layout::pipeline, &[1, 1]).error(&reference("llama-8x2")) < TOLERANCE);
}
