//! A made-up layer whose inputs any rank can compute, and its dense reference.

use pyrosome_comm::ep::{self, Element, Handle, Layout, Placement, Routing, Rows, RowsMut, Sum, Weights};
use pyrosome_comm::{Error, Group};

use super::random;

/// Rows that nothing has written hold this, which is a NaN in every type.
pub const UNTOUCHED: u8 = 0xff;

pub fn encode(element: Element, values: &[f32]) -> Vec<u8> {
    match element {
        Element::F32 => values.iter().flat_map(|value| value.to_ne_bytes()).collect(),
        Element::Bf16 => values.iter().flat_map(|&value| half::bf16::from_f32(value).to_ne_bytes()).collect(),
    }
}

pub fn decode(element: Element, bytes: &[u8]) -> Vec<f32> {
    match element {
        Element::F32 => bytes.as_chunks().0.iter().map(|word| f32::from_ne_bytes(*word)).collect(),
        Element::Bf16 => bytes.as_chunks().0.iter().map(|word| half::bf16::from_ne_bytes(*word).to_f32()).collect(),
    }
}

pub fn expert(number: usize, value: f32) -> f32 {
    value * (1.0 + number as f32 / 8.0) + (number % 5) as f32
}

/// One rank's input.
#[derive(Clone)]
pub struct Batch {
    pub rows: Vec<u8>,
    pub experts: Vec<i64>,
    pub weights: Vec<f32>,
}

#[derive(Clone, Debug)]
pub struct Layer {
    pub seed: usize,
    pub tokens: Vec<usize>,
    pub owners: Vec<usize>,
    pub hidden: usize,
    pub top_k: usize,
    pub element: Element,
    pub layout: Layout,
    /// Of 8 slots, how many are -1.
    pub blanks: u64,
    /// Only the first so many experts are chosen.
    pub popular: usize,
}

impl Layer {
    pub fn new(tokens: &[usize], layout: Layout) -> Self {
        let (tokens, owners) = (tokens.to_vec(), (0..4 * tokens.len()).map(|expert| expert / 4).collect());
        Self {
            seed: 1,
            tokens,
            owners,
            hidden: 200,
            top_k: 4,
            element: Element::Bf16,
            layout,
            blanks: 1,
            popular: usize::MAX,
        }
    }

    pub fn in_every_layout(tokens: &[usize]) -> [Self; 3] {
        let max_tokens = *tokens.iter().max().unwrap();
        [Layout::Tokens, Layout::Expanded { alignment: 4 }, Layout::Slots { max_tokens }]
            .map(|layout| Self::new(tokens, layout))
    }

    pub fn placement(&self) -> Placement {
        Placement::new(&self.owners, self.tokens.len()).unwrap()
    }

    pub fn row_bytes(&self) -> usize {
        self.hidden * self.element.bytes()
    }

    pub fn batch(&self, rank: usize) -> Batch {
        let mut draws = random(self.seed * 64 + rank).map(|bits| bits >> 8);
        let (pairs, experts) = (self.tokens[rank] * self.top_k, self.owners.len().min(self.popular) as u64);
        let choose = |bits: u64| if bits % 8 < self.blanks { -1 } else { (bits / 8 % experts) as i64 };
        let experts = draws.by_ref().take(pairs).map(choose).collect();
        let weights = draws.by_ref().take(pairs).map(|bits| (bits % 1000) as f32 / 999.0).collect();
        let values: Vec<_> =
            draws.take(self.tokens[rank] * self.hidden).map(|bits| (bits % 2001) as f32 / 250.0 - 4.0).collect();
        Batch { rows: encode(self.element, &values), experts, weights }
    }

    pub fn start<'a>(&self, group: &mut Group, batch: &'a Batch) -> Result<ep::Dispatch<'a>, Error> {
        let Self { top_k, layout, .. } = *self;
        let placement = &self.placement();
        let routing = Routing { placement, experts: &batch.experts, weights: Some(&batch.weights), top_k, layout };
        ep::dispatch(group, &routing, Rows::plain(&batch.rows, self.row_bytes()))
    }

    pub fn finish(&self, group: &mut Group, mut dispatch: ep::Dispatch<'_>) -> Result<(Handle, Vec<u8>), Error> {
        let mut rows = vec![UNTOUCHED; dispatch.handle(group)?.rows() * self.row_bytes()];
        Ok((dispatch.receive(group, RowsMut::plain(&mut rows))?, rows))
    }

    pub fn dispatch(&self, group: &mut Group, batch: &Batch) -> Result<(Handle, Vec<u8>), Error> {
        let dispatch = self.start(group, batch)?;
        self.finish(group, dispatch)
    }

    /// Runs this rank's experts in place. In the layout by token, it also weights and sums them.
    pub fn compute(&self, rank: usize, handle: &Handle, rows: &mut [u8]) {
        let numbers = self.placement().experts_of(rank);
        let mut update = |row: usize, function: &dyn Fn(f32) -> f32| {
            let row = &mut rows[row * self.row_bytes()..][..self.row_bytes()];
            let values: Vec<_> = decode(self.element, row).into_iter().map(function).collect();
            row.copy_from_slice(&encode(self.element, &values));
        };
        if self.layout == Layout::Tokens {
            let choices = handle.local_experts().chunks(self.top_k).zip(handle.weights().chunks(self.top_k));
            for (row, (locals, weights)) in choices.enumerate() {
                let here = || locals.iter().zip(weights).filter(|(local, _)| **local >= 0);
                update(row, &|value| {
                    here().map(|(&local, weight)| weight * expert(numbers[local as usize], value)).sum()
                });
            }
        }
        for ((&start, &count), &number) in handle.expert_starts().iter().zip(handle.expert_counts()).zip(&numbers) {
            (start..start + count).for_each(|row| update(row as usize, &|value| expert(number, value)));
        }
    }

    /// The sum that DeepEP's mode of this layout has, with weights.
    pub fn sum<'a>(&self, batch: &'a Batch) -> Sum<'a> {
        let weights = match self.layout {
            Layout::Tokens => Weights::None,
            Layout::Expanded { .. } => Weights::Dispatched,
            Layout::Slots { .. } => Weights::Given(&batch.weights),
        };
        Sum { weights, ..Sum::new(self.element, self.hidden) }
    }

    pub fn combine(
        &self,
        group: &mut Group,
        batch: &Batch,
        (handle, mut rows): (Handle, Vec<u8>),
    ) -> Result<Vec<u8>, Error> {
        self.compute(group.rank(), &handle, &mut rows);
        let mut out = vec![UNTOUCHED; batch.rows.len()];
        ep::combine(group, &handle, self.sum(batch), &rows)?.receive(group, &[], &mut out)?;
        Ok(out)
    }

    /// Runs the whole layer and checks it against the reference without the experts of the `absent` ranks.
    pub fn verify(&self, group: &mut Group, absent: &[usize]) -> Vec<u8> {
        let batch = self.batch(group.rank());
        let received = self.dispatch(group, &batch).unwrap();
        let out = self.combine(group, &batch, received).unwrap();
        self.check(&batch, &out, absent, &[]);
        out
    }

    /// Compares with a dense computation in F64. BF16 may round four times: at the expert, the rank, the host and the
    /// end, each time by at most 2^-8 of the magnitudes summed.
    pub fn check(&self, batch: &Batch, out: &[u8], absent: &[usize], bias: &[&[u8]]) {
        let (input, out) = (decode(self.element, &batch.rows), decode(self.element, out));
        let bias: Vec<_> = bias.iter().map(|bias| decode(self.element, bias)).collect();
        let precision = if self.element == Element::F32 { 1e-6 } else { 4.0 / 256.0 };
        assert_eq!(input.len(), out.len());
        for (index, (&value, &found)) in input.iter().zip(&out).enumerate() {
            let pairs = index / self.hidden * self.top_k..(index / self.hidden + 1) * self.top_k;
            let term = |pair: usize| {
                let number =
                    usize::try_from(batch.experts[pair]).ok().filter(|&e| !absent.contains(&self.owners[e]))?;
                Some(f64::from(batch.weights[pair]) * f64::from(expert(number, value)))
            };
            let terms = pairs.filter_map(term).chain(bias.iter().map(|bias| bias[index].into()));
            let (dense, size) = terms.fold((0.0, 0.0), |(sum, size), term| (sum + term, size + term.abs()));
            assert!(
                (f64::from(found) - dense).abs() <= precision * size,
                "value {index}: {found}, not {dense}: {self:?}"
            );
        }
    }
}
