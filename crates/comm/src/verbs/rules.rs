//! How large a link's slots are, and the limits of Apple's driver.

use std::env;

/// The registered memory below which a link is not worth having.
pub(super) const LEAST_REGION_BYTES: usize = 512 << 10;

/// Whether this process keeps to Apple's rules, as it can be told to on Linux.
pub(super) fn are_apples() -> bool {
    let is_on = |value: String| !["", "0", "false", "no", "off"].contains(&value.trim().to_lowercase().as_str());
    cfg!(target_os = "macos") || env::var("PYROSOME_RDMA_UC").is_ok_and(is_on)
}
