//! Expert parallelism: [`dispatch`] takes each token to the ranks that hold its experts, and [`combine`] sums what
//! they made of it at the rank that it came from.
//!
//! Every rank starts the same calls in the same order. A call starts sending at once and ends with `receive`; with
//! `detach` in between, its rows travel while the caller computes.
//!
//! ```
//! use pyrosome_comm::ep::{self, Element, Layout, Placement, Routing, Rows, RowsMut, Sum, Weights};
//! use pyrosome_comm::{Error, Group};
//!
//! let mut group = Group::solo();
//! let placement = Placement::even(4, group.size())?;
//! let layout = Layout::Expanded { alignment: 1 };
//! let routing = Routing { placement: &placement, experts: &[3, 0], weights: Some(&[0.5, 2.0]), top_k: 2, layout };
//! let token = 10_f32.to_ne_bytes();
//!
//! let mut dispatch = ep::dispatch(&mut group, &routing, Rows::plain(&token, 4))?;
//! let mut rows = vec![0; 4 * dispatch.handle(&mut group)?.rows()];
//! let handle = dispatch.receive(&mut group, RowsMut::plain(&mut rows))?;
//! assert_eq!(handle.expert_counts(), [1, 0, 0, 1]);
//!
//! let sum = Sum { weights: Weights::Dispatched, ..Sum::new(Element::F32, 1) };
//! let mut out = [0; 4];
//! ep::combine(&mut group, &handle, sum, &rows)?.receive(&mut group, &[], &mut out)?;
//! assert_eq!(f32::from_ne_bytes(out), 25.0);
//! # Ok::<_, Error>(())
//! ```

mod combine;
mod dispatch;
mod exchange;
pub mod fp8;
mod handle;
mod kernels;
mod outputs;
mod placement;
mod reducer;
mod routing;
mod rows;

pub use combine::{Combine, Sum, Weights, combine, return_weights};
pub use dispatch::{Dispatch, dispatch, redispatch};
pub use exchange::refuse;
pub use handle::Handle;
pub use placement::{Counts, MAX_EXPERTS, Placement};
pub use routing::{Layout, MAX_PAIRS, Routing};
pub use rows::{Element, Rows, RowsMut};
