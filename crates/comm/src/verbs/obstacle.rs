//! Why one rank cannot use RDMA, in a form that both ranks of a pair can put into words.

use std::io;
use std::path::Path;

use serde::{Deserialize, Serialize};

use super::rules::{APPLE_QUEUE_PAIRS, LEAST_REGION_BYTES, Mode};

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(super) enum Obstacle {
    /// The rank was told not to.
    Declined(String),
    NoRdma,
    /// The driver has none left, though the budget has.
    Exhausted {
        device: String,
        what: String,
    },
    OverBudget {
        device: String,
    },
    /// The queue pair works at this end, and the other does not answer.
    Silence,
    Other(String),
}

impl Obstacle {
    pub fn explain(&self, host: &str) -> String {
        match self {
            Self::Declined(reason) => reason.clone(),
            Self::NoRdma => format!("{host} has no RDMA"),
            Self::Exhausted { device, what } => format!("{device} on {host} has run out of {what}; restart {host}"),
            Self::OverBudget { device } => format!(
                "all {APPLE_QUEUE_PAIRS} queue pairs of {device} on {host} are in use; unload a model or restart {host}"
            ),
            Self::Silence => format!("no test message reached {host}"),
            Self::Other(text) => format!("on {host}, {text}"),
        }
    }

    /// For a host on which the library is missing or lists nothing. The kernel may know better.
    pub fn without_devices(has_library: bool) -> Self {
        let has_entries = |folder| Path::new(folder).read_dir().is_ok_and(|mut entries| entries.next().is_some());
        let text = if !has_entries("/sys/class/infiniband") {
            return Self::NoRdma;
        } else if !has_library {
            "there are RDMA devices but no libibverbs; install it and ibverbs-providers"
        } else if has_entries("/dev/infiniband") {
            "no RDMA device is listed; install ibverbs-providers"
        } else if Path::new("/sys/class/infiniband_verbs/abi_version").exists() {
            "/dev/infiniband is missing; pass it into the container"
        } else {
            "/dev/infiniband is missing; run modprobe ib_uverbs"
        };
        Self::Other(text.into())
    }

    pub fn failed(device: &str, action: &str, error: &io::Error) -> Self {
        Self::Other(format!("{device} cannot {action}: {error}"))
    }

    /// For a failure to make `what`, of which Apple's driver has few.
    pub fn not_made(device: &str, what: &str, mode: Mode, error: &io::Error) -> Self {
        let is_refusal = matches!(error.raw_os_error(), Some(libc::EPERM | libc::EACCES | libc::EOPNOTSUPP));
        if mode.is_reliable() || is_refusal {
            return Self::failed(device, &format!("make {what}"), error);
        }
        Self::Exhausted { device: device.into(), what: format!("{what} ({error})") }
    }

    pub fn not_registered(device: &str, mode: Mode, error: &io::Error) -> Self {
        if cfg!(target_os = "macos") {
            return Self::not_made(device, "memory regions", mode, error);
        }
        let is_limit = matches!(error.raw_os_error(), Some(libc::ENOMEM | libc::EPERM));
        let fix = if is_limit { "; raise the memlock limit (ulimit -l) or grant CAP_IPC_LOCK" } else { "" };
        Self::Other(format!("{device} cannot register {} KiB: {error}{fix}", LEAST_REGION_BYTES >> 10))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_driver_that_has_run_out_means_a_restart_only_under_apples_rules() {
        let explain = |mode, code| {
            Obstacle::not_made("rdma_en2", "protection domains", mode, &io::Error::from_raw_os_error(code)).explain("b")
        };
        for code in [libc::ENOMEM, libc::EBUSY] {
            assert!(explain(Mode::Unreliable, code).ends_with("; restart b"));
            assert!(!explain(Mode::Reliable, code).contains("restart"));
        }
        assert!(!explain(Mode::Unreliable, libc::EACCES).contains("restart"));
    }
}
