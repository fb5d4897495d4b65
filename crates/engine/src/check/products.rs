//! Products with one type of weights, against scalar arithmetic on the dequantized values.

use super::Worst;
use crate::Error;
use crate::sampling::mix;
use pyrosome_checkpoint::DataType;
use pyrosome_ggml::{Builder, Device, Kind, Usage};

/// Two of the largest blocks. Rows come in whole tiles of every repacked layout, AMX's too.
const COLUMNS: usize = 512;
const EXPERT_ROWS: usize = 64;
const EXPERTS: usize = 4;
const CHOSEN: usize = 2;
/// The experts, one after another, also serve as one matrix.
const ROWS: usize = EXPERTS * EXPERT_ROWS;
/// Back ends have kernels for one token, for up to 8, and for tiles of up to 64, the last of which is partly filled.
const TOKENS: [usize; 3] = [1, 5, 70];
/// Inputs are so many vectors, times factors. That leaves few scalar products to compute.
const VECTORS: usize = 7;
/// Some GPUs round the inputs of FP4 weights to FP4. These survive that, if every 16 of them include the largest.
const INPUT_VALUES: [f32; 11] = [6.0, -6.0, 4.0, -4.0, 3.0, -3.0, 2.0, -2.0, 1.0, -1.0, 0.0];
const LAYOUTS: [(Usage, &str); 3] =
    [(Usage::Matrix, "a matrix"), (Usage::Plain, "a matrix that is not repacked"), (Usage::Experts, "experts")];

struct Random(u64);

impl Random {
    fn next(&mut self) -> u64 {
        self.0 += 1;
        mix(self.0)
    }

    /// Between -1 and 1.
    fn signed(&mut self) -> f32 {
        self.next() as i32 as f32 / i32::MAX as f32
    }
}

/// The rows of a product's input, and with `Usage::Experts` the expert of each. A token then has `CHOSEN` rows.
struct Inputs {
    rows: Vec<f32>,
    experts: Option<Vec<i32>>,
}

fn multiply(device: &Device, weights: &pyrosome_ggml::Tensor, inputs: &Inputs) -> Result<Vec<f32>, Error> {
    let (builder, rows) = (Builder::new(device), inputs.rows.len() / COLUMNS);
    let shape = if inputs.experts.is_some() { [COLUMNS, CHOSEN, rows / CHOSEN] } else { [COLUMNS, rows, 1] };
    let (input, chosen) = (device.field(Kind::F32, shape)?, device.field(Kind::I32, [CHOSEN, shape[2], 1])?);
    input.host(device).copy_from_slice(&inputs.rows);
    let product = match &inputs.experts {
        Some(experts) => {
            chosen.host(device).copy_from_slice(experts);
            chosen.upload_all(device);
            builder.node(&input).project_experts(weights, builder.indices(&chosen, EXPERTS))
        }
        None => builder.node(&input).project(weights),
    };
    let output = device.field(Kind::F32, product.shape())?;
    builder.store(product, builder.node(&output));
    let (segment, graph) = (builder.cut(), builder.finish());
    input.upload_all(device);
    graph.run(device, segment)?;
    output.download_all(device);
    Ok(output.host(device).to_vec())
}

/// Quantizing to these takes an importance matrix or seconds, but any bits are a valid block.
fn has_lattice(data_type: DataType) -> bool {
    ["IQ1", "IQ2", "IQ3"].iter().any(|start| data_type.to_string().starts_with(start))
}

fn random_weights(data_type: DataType, kind: Kind, random: &mut Random) -> Vec<u8> {
    let mut bytes = Vec::new();
    if has_lattice(data_type) {
        let (mut block, mut values) = (vec![0; kind.bytes(kind.block_values())], vec![0.0; kind.block_values()]);
        while bytes.len() < kind.bytes(ROWS * COLUMNS) {
            block.fill_with(|| random.next() as u8);
            kind.decode(&block, &mut values);
            // Most bits make a scale far too large or too small.
            if values.iter().all(|value| value.abs() < 2.0) && values.iter().any(|value| value.abs() > 0.25) {
                bytes.extend_from_slice(&block);
            }
        }
        return bytes;
    }
    let mut values = vec![0.0; ROWS * COLUMNS];
    for group in values.chunks_exact_mut(16) {
        // Groups differ in scale and in mean, or a kernel could take one's for another's unseen.
        let (scale, mean) = (0.6 + 0.4 * random.signed(), 0.2 * random.signed());
        group.fill_with(|| mean + scale * random.signed());
    }
    kind.encode(&values, COLUMNS, &mut bytes);
    bytes
}

fn random_vector(random: &mut Random) -> Vec<f32> {
    let choices = |column: usize| if column.is_multiple_of(16) { 2 } else { INPUT_VALUES.len() };
    (0..COLUMNS).map(|column| INPUT_VALUES[random.next() as usize % choices(column)]).collect()
}

/// The vector of an input's row, and its factor: a power of two. No two of 70 rows in turn are alike.
fn recipe(row: usize) -> (usize, f32) {
    let round = row / VECTORS;
    (row % VECTORS, [1.0, -1.0][round % 2] / f32::from(4u8 << (round / 2 % 5)))
}

/// A token's experts differ, and tokens take them in changing orders.
fn expert_of(row: usize) -> usize {
    let token = mix((row / CHOSEN) as u64) as usize;
    (token % EXPERTS + row % CHOSEN * (1 + token / EXPERTS % (EXPERTS - 1))) % EXPERTS
}

/// Random weights, and what scalar arithmetic makes of them.
pub(super) struct Problem {
    kind: Kind,
    pub weights: Vec<u8>,
    vectors: [Vec<f32>; VECTORS],
    /// By vector and row of the weights.
    products: [Vec<f32>; VECTORS],
}

impl Problem {
    pub fn new(data_type: DataType) -> Self {
        let kind = Kind::from_id(data_type.id()).expect("checkpoints list only types that ggml has");
        let mut random = Random(0);
        let (weights, mut values) = (random_weights(data_type, kind, &mut random), vec![0.0; ROWS * COLUMNS]);
        kind.decode(&weights, &mut values);
        let vectors: [_; VECTORS] = std::array::from_fn(|_| random_vector(&mut random));
        let products = vectors.each_ref().map(|vector| {
            let dot = |row: &[f32]| row.iter().zip(vector).fold(0.0, |sum, (weight, input)| sum + weight * input);
            values.chunks_exact(COLUMNS).map(dot).collect()
        });
        Self { kind, weights, vectors, products }
    }

    fn inputs(&self, tokens: usize, has_experts: bool) -> Inputs {
        let count = if has_experts { CHOSEN * tokens } else { tokens };
        let mut rows = Vec::with_capacity(count * COLUMNS);
        for (vector, factor) in (0..count).map(recipe) {
            rows.extend(self.vectors[vector].iter().map(|value| value * factor));
        }
        Inputs { rows, experts: has_experts.then(|| (0..count).map(|row| expert_of(row) as i32).collect()) }
    }

    fn expected(&self, row: usize, has_experts: bool) -> Vec<f32> {
        let ((vector, factor), first) = (recipe(row), expert_of(row) * EXPERT_ROWS);
        let outputs = if has_experts { first..first + EXPERT_ROWS } else { 0..ROWS };
        self.products[vector][outputs].iter().map(|product| product * factor).collect()
    }

    pub fn compare(&self, device: &Device) -> Result<Worst, Error> {
        let mut worst = Worst::default();
        for (usage, layout) in LAYOUTS {
            let has_experts = usage == Usage::Experts;
            let shape = if has_experts { [COLUMNS, EXPERT_ROWS, EXPERTS] } else { [COLUMNS, ROWS, 1] };
            let weights = device.weight(self.kind, shape, usage)?;
            let mut upload = weights.upload();
            upload.push(&self.weights);
            upload.finish();
            for tokens in TOKENS {
                let inputs = self.inputs(tokens, has_experts);
                let values = multiply(device, &weights, &inputs)?;
                for row in 0..inputs.rows.len() / COLUMNS {
                    let own = values.get(row * shape[1]..(row + 1) * shape[1]).unwrap_or_default();
                    let place = || format!("with {layout} and {tokens} token{}", if tokens == 1 { "" } else { "s" });
                    worst.compare(own, &self.expected(row, has_experts), place);
                }
            }
        }
        Ok(worst)
    }
}
