//! `pyrosome._native`: the operations of `pyrosome-comm` on CPU tensors.
//!
//! The module is private to the Python package, which checks shapes and types and allocates every output.

#![cfg(feature = "extension")]

mod engram;
mod ep;
mod error;
mod group;
mod handle;
mod tensor;

#[pyo3::pymodule]
mod _native {
    #[pymodule_export]
    use crate::engram::{Engram, Fetch, Shard};
    #[pymodule_export]
    use crate::ep::{Combine, Dispatch, Placement, quantize, refuse};
    #[pymodule_export]
    use crate::group::{Group, Invitation};
    #[pymodule_export]
    use crate::handle::Handle;

    #[pymodule_export]
    const MAX_RANKS: usize = pyrosome_comm::MAX_RANKS;
}
