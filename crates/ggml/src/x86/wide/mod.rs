//! Products for CPUs with VNNI, which adds four products of bytes in one instruction. They read the weights that the
//! AVX2 kernels read, and serve the steps in which arithmetic sets the pace.

mod expanded;
pub(super) mod formats;
pub(super) mod lanes;
pub(super) mod plain;
pub(super) mod quants;
