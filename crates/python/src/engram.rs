//! Tables sharded over the ranks.

use std::sync::Mutex;

use pyo3::prelude::*;
use pyrosome_comm::engram;

use crate::error::OrRaise;
use crate::group::{Group, take};
use crate::tensor::Tensor;

#[pyclass(frozen, module = "pyrosome._native")]
pub struct Engram {
    engram: engram::Engram,
    group: Py<Group>,
}

#[pymethods]
impl Engram {
    #[new]
    fn new(group: Bound<'_, Group>, rows: Vec<usize>, row_bytes: usize) -> PyResult<Self> {
        let engram = group.get().with(group.py(), |group| engram::Engram::create(group, &rows, row_bytes))?;
        Ok(Self { engram, group: group.unbind() })
    }

    fn shard(&self, py: Python<'_>, layer: usize) -> PyResult<Shard> {
        self.engram.shard(layer).or_raise(py).map(Shard)
    }

    fn total_rows(&self, py: Python<'_>, layer: usize) -> PyResult<usize> {
        self.engram.total_rows(layer).or_raise(py)
    }

    fn is_all_mapped(&self) -> bool {
        self.engram.is_all_mapped()
    }

    fn fetch(&self, py: Python<'_>, layer: usize, rows: Tensor<i64>) -> PyResult<Fetch> {
        let fetch = self.group.get().with(py, |group| self.engram.fetch(group, layer, rows.get()))?;
        Ok(Fetch { fetch: Mutex::new(Some(fetch)), group: self.group.clone_ref(py) })
    }
}

#[pyclass(frozen, module = "pyrosome._native")]
pub struct Fetch {
    fetch: Mutex<Option<engram::Fetch>>,
    group: Py<Group>,
}

#[pymethods]
impl Fetch {
    fn wait(&self, py: Python<'_>, mut out: Tensor) -> PyResult<()> {
        let fetch = take(py, &self.fetch)?;
        self.group.get().with(py, |group| fetch.wait(group, out.get_mut()))
    }
}

/// This rank's rows of one layer, which stay at `address` for as long as this object lives.
#[pyclass(frozen, module = "pyrosome._native")]
pub struct Shard(engram::Shard);

#[pymethods]
impl Shard {
    #[getter]
    fn address(&self) -> usize {
        self.0.as_ptr().expose_provenance()
    }

    #[getter]
    fn bytes(&self) -> usize {
        self.0.bytes()
    }
}
