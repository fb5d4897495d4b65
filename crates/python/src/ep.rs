//! Dispatch and combine as objects that hold their input tensors while the rows are on their way.

#![allow(unsafe_code)]

use std::sync::Mutex;

use pyo3::prelude::*;
use pyrosome_comm::ep::{self, Element, Layout, Routing, Rows, RowsMut, Sum, Weights, fp8};

use crate::error::OrRaise;
use crate::group::{Group, lock, take};
use crate::handle::{Handle, fill};
use crate::tensor::Tensor;

#[pyclass(frozen, module = "pyrosome._native")]
pub struct Placement(ep::Placement);

#[pymethods]
impl Placement {
    #[new]
    fn new(py: Python<'_>, experts: usize, ranks: usize) -> PyResult<Self> {
        ep::Placement::even(experts, ranks).or_raise(py).map(Self)
    }

    fn count(
        &self,
        py: Python<'_>,
        experts: Tensor<i64>,
        hosts: Vec<usize>,
        out: (Tensor<u32>, Option<Tensor<u32>>, Tensor<u32>, Tensor),
    ) -> PyResult<()> {
        let (per_rank, per_host, per_expert, mut in_rank) = out;
        let counts = self.0.count(experts.get(), experts.columns).or_raise(py)?;
        if let Some(per_host) = per_host {
            fill(py, per_host, &counts.tokens_per_host(&hosts), u32::from, 0)?;
        }
        for (row, ranks) in in_rank.get_mut().chunks_exact_mut(self.0.ranks()).zip(counts.ranks_of_token) {
            row.iter_mut().enumerate().for_each(|(rank, wanted)| *wanted = (ranks >> rank & 1) as u8);
        }
        fill(py, per_rank, &counts.tokens_per_rank, u32::from, 0)?;
        fill(py, per_expert, &counts.tokens_per_expert, u32::from, 0)
    }
}

#[pyclass(frozen, module = "pyrosome._native")]
pub struct Dispatch {
    /// Borrows from `_input`, so it comes first and is dropped first.
    call: Mutex<Option<ep::Dispatch<'static>>>,
    _input: (Tensor, Option<Tensor>),
    group: Py<Group>,
}

impl Dispatch {
    fn start(
        group: Bound<'_, Group>,
        data: Tensor,
        scales: Option<Tensor>,
        send: impl FnOnce(&mut pyrosome_comm::Group, Rows<'static>) -> Result<ep::Dispatch<'static>, pyrosome_comm::Error>
        + Send,
    ) -> PyResult<Self> {
        // SAFETY: only `call` keeps the slices, and it never outlives `_input`.
        let lent = unsafe { (data.lend(), scales.as_ref().map_or(&[][..], |scales| scales.lend())) };
        let scale_bytes = scales.as_ref().map_or(0, Tensor::row_bytes);
        let rows = Rows { data: lent.0, row_bytes: data.row_bytes(), scales: lent.1, scale_bytes };
        let call = group.get().with(group.py(), |group| send(group, rows))?;
        Ok(Self { call: Mutex::new(Some(call)), _input: (data, scales), group: group.unbind() })
    }
}

#[pymethods]
impl Dispatch {
    #[new]
    #[pyo3(signature = (group, data, scales, placement, experts, weights, alignment=None, max_tokens=None))]
    #[expect(clippy::too_many_arguments, reason = "a Python signature")]
    fn new(
        group: Bound<'_, Group>,
        data: Tensor,
        scales: Option<Tensor>,
        placement: &Placement,
        experts: Tensor<i64>,
        weights: Option<Tensor<f32>>,
        alignment: Option<usize>,
        max_tokens: Option<usize>,
    ) -> PyResult<Self> {
        let routing = Routing {
            placement: &placement.0,
            experts: experts.get(),
            weights: weights.as_ref().map(Tensor::get),
            top_k: experts.columns,
            layout: match (alignment, max_tokens) {
                (_, Some(max_tokens)) => Layout::Slots { max_tokens },
                (Some(alignment), None) => Layout::Expanded { alignment },
                (None, None) => Layout::Tokens,
            },
        };
        Self::start(group, data, scales, |group, rows| ep::dispatch(group, &routing, rows))
    }

    #[staticmethod]
    fn replay(group: Bound<'_, Group>, data: Tensor, scales: Option<Tensor>, handle: &Handle) -> PyResult<Self> {
        Self::start(group, data, scales, |group, rows| ep::redispatch(group, &handle.0, rows))
    }

    fn detach(&self, py: Python<'_>) -> PyResult<()> {
        let call = take(py, &self.call)?;
        *lock(&self.call) = Some(self.group.get().with(py, |group| call.detach(group))?);
        Ok(())
    }

    fn handle(&self, py: Python<'_>) -> PyResult<Handle> {
        let mut call = take(py, &self.call)?;
        let handle = self.group.get().with(py, |group| call.handle(group))?;
        *lock(&self.call) = Some(call);
        Ok(Handle(handle))
    }

    #[pyo3(signature = (data, scales, zero_padding=false, scale_block=None))]
    fn receive(
        &self,
        py: Python<'_>,
        mut data: Tensor,
        mut scales: Option<Tensor>,
        zero_padding: bool,
        scale_block: Option<usize>,
    ) -> PyResult<Handle> {
        let call = take(py, &self.call)?;
        let scales = scales.as_mut().map(Tensor::get_mut).unwrap_or_default();
        let out = RowsMut { data: data.get_mut(), scales, zero_padding, scale_block };
        self.group.get().with(py, |group| call.receive(group, out)).map(Handle)
    }
}

#[pyclass(frozen, module = "pyrosome._native")]
pub struct Combine {
    /// Borrows from `rows`, so it comes first and is dropped first.
    call: Mutex<Option<ep::Combine<'static>>>,
    rows: Tensor,
    group: Py<Group>,
}

#[pymethods]
impl Combine {
    #[new]
    fn new(
        group: Bound<'_, Group>,
        handle: &Handle,
        rows: Tensor,
        weights: Option<Tensor<f32>>,
        single_reduction: bool,
    ) -> PyResult<Self> {
        let weights = weights.as_ref().map_or(Weights::None, |weights| Weights::Given(weights.get()));
        let sum = Sum { element: element_of(&rows), hidden: rows.columns, weights, single_reduction };
        // SAFETY: only `call` keeps the slice, and it never outlives `rows`.
        let lent = unsafe { rows.lend() };
        let call = group.get().with(group.py(), |group| ep::combine(group, &handle.0, sum, lent))?;
        Ok(Self { call: Mutex::new(Some(call)), rows, group: group.unbind() })
    }

    fn detach(&self, py: Python<'_>) -> PyResult<()> {
        let call = take(py, &self.call)?;
        *lock(&self.call) = Some(self.group.get().with(py, |group| call.detach(group))?);
        Ok(())
    }

    fn receive(&self, py: Python<'_>, biases: Vec<Tensor>, mut out: Tensor) -> PyResult<()> {
        // Frameworks carve the input and the output from one workspace.
        if out.overlaps(&self.rows) {
            self.detach(py)?;
        }
        let call = take(py, &self.call)?;
        let biases: Vec<_> = biases.iter().map(Tensor::get).collect();
        self.group.get().with(py, |group| call.receive(group, &biases, out.get_mut()))
    }
}

fn element_of(rows: &Tensor) -> Element {
    if rows.element_bytes == Element::F32.bytes() { Element::F32 } else { Element::Bf16 }
}

#[pyfunction]
pub fn refuse(py: Python<'_>, group: &Group, reason: &str) -> PyResult<()> {
    group.with(py, |group| {
        ep::refuse(group, reason);
        Ok(())
    })
}

#[pyfunction]
pub fn quantize(
    py: Python<'_>,
    rows: Tensor,
    round_scale: bool,
    use_ue8m0: bool,
    mut data: Tensor,
    mut scales: Tensor,
) -> PyResult<()> {
    let scale = match (use_ue8m0, round_scale) {
        (true, _) => fp8::Scale::Ue8m0,
        (false, true) => fp8::Scale::PowerOfTwo,
        (false, false) => fp8::Scale::Exact,
    };
    py.detach(|| fp8::quantize(rows.get(), element_of(&rows), rows.columns, scale, data.get_mut(), scales.get_mut()))
        .or_raise(py)
}
