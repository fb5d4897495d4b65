//! What a dispatch delivered, copied into tensors on request.

use pyo3::prelude::*;
use pyrosome_comm::ep;

use crate::error::{OrRaise, bad_input};
use crate::group::Group;
use crate::tensor::Tensor;

#[pyclass(frozen, module = "pyrosome._native")]
pub struct Handle(pub ep::Handle);

/// Writes `values` to the front of `out`, and `spare` to the rest.
pub fn fill<V: Copy, T: bytemuck::Pod>(
    py: Python<'_>,
    mut out: Tensor<T>,
    values: &[V],
    convert: impl Fn(V) -> T,
    spare: T,
) -> PyResult<()> {
    let (front, rest) =
        out.get_mut().split_at_mut_checked(values.len()).ok_or_else(|| bad_input(py, "an output is too small"))?;
    front.iter_mut().zip(values).for_each(|(out, &value)| *out = convert(value));
    rest.fill(spare);
    Ok(())
}

#[pymethods]
impl Handle {
    #[getter]
    fn top_k(&self) -> usize {
        self.0.top_k()
    }

    #[getter]
    fn sent_tokens(&self) -> usize {
        self.0.sent_tokens()
    }

    #[getter]
    fn received_tokens(&self) -> usize {
        self.0.received_tokens()
    }

    #[getter]
    fn rows(&self) -> usize {
        self.0.rows()
    }

    #[getter]
    fn tokens_per_source(&self) -> &[u32] {
        self.0.tokens_per_source()
    }

    #[getter]
    fn expert_counts(&self) -> &[u32] {
        self.0.expert_counts()
    }

    fn write_local_experts(&self, py: Python<'_>, out: Tensor<i64>) -> PyResult<()> {
        fill(py, out, self.0.local_experts(), i64::from, -1)
    }

    fn write_weights(&self, py: Python<'_>, out: Tensor<f32>) -> PyResult<()> {
        fill(py, out, self.0.weights(), f32::from, 0.0)
    }

    fn write_row_weights(&self, py: Python<'_>, mut out: Tensor<f32>) -> PyResult<()> {
        let out = out.get_mut();
        let (rows, spare) = out.split_at_mut(self.0.rows().min(out.len()));
        spare.fill(0.0);
        self.0.row_weights(rows).or_raise(py)
    }

    fn write_sources(&self, py: Python<'_>, tokens: Tensor<i64>, slot_rows: Tensor<i64>) -> PyResult<()> {
        fill(py, tokens, self.0.source_tokens(), i64::from, -1)?;
        fill(py, slot_rows, self.0.slot_rows(), i64::from, -1)
    }

    fn write_slots(
        &self,
        py: Python<'_>,
        counts: Tensor<u32>,
        mut src_info: Tensor<i32>,
        mut layout_range: Tensor<i64>,
    ) -> PyResult<()> {
        fill(py, counts, self.0.expert_counts(), u32::from, 0)?;
        self.0.slot_sources(src_info.get_mut(), layout_range.get_mut()).or_raise(py)
    }

    fn return_weights(
        &self,
        py: Python<'_>,
        group: &Group,
        weights: Tensor<f32>,
        mut out: Tensor<f32>,
    ) -> PyResult<()> {
        group.with(py, |group| ep::return_weights(group, &self.0, weights.get(), out.get_mut()))
    }
}
