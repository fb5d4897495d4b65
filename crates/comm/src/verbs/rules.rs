//! How large a link's slots are, and the limits of Apple's driver.

use std::ffi::c_int;
use std::{env, io};

use serde::{Deserialize, Serialize};

use super::abi;
use super::library::text;

/// The registered memory of a link. It is halved down to the least while the memlock limit refuses it.
pub(super) const REGION_BYTES: usize = 2 << 20;
pub(super) const LEAST_REGION_BYTES: usize = 512 << 10;

/// Apple's driver counts in these.
pub(super) const FRAME_BYTES: usize = 4096;
pub(super) const APPLE_QUEUE_PAIRS: usize = 10;
const APPLE_QUEUE_FRAMES: usize = 4095;
const APPLE_MESSAGE_BYTES: usize = 16_773_120;

/// Whether this process keeps to Apple's rules, as it can be told to on Linux.
pub(super) fn are_apples() -> bool {
    let is_on = |value: String| ["1", "true", "yes", "on"].contains(&value.trim().to_lowercase().as_str());
    cfg!(target_os = "macos") || env::var("PYROSOME_RDMA_UC").is_ok_and(is_on)
}

/// The access flags of a link's memory and of its queue pair.
#[derive(Debug, PartialEq)]
pub(super) struct Access {
    pub region: c_int,
    pub queue_pair: c_int,
}

impl Access {
    /// Sends and receives need no remote access. Apple's driver refuses memory without it, and the programs that are
    /// known to work there give the queue pair the same.
    pub fn under(apples_rules: bool) -> Self {
        let all = abi::ACCESS_LOCAL_WRITE | abi::ACCESS_REMOTE_READ | abi::ACCESS_REMOTE_WRITE;
        if apples_rules {
            Self { region: all, queue_pair: all }
        } else {
            Self { region: abi::ACCESS_LOCAL_WRITE, queue_pair: 0 }
        }
    }
}

/// The kind of a link. Of two ends, the one that comes first here decides.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub(super) enum Mode {
    /// UC in sends of one frame, as macOS 26.2 needs.
    UnreliableSingleFrames,
    Unreliable,
    Reliable,
}

impl Mode {
    pub fn of_this_host() -> Self {
        match are_apples() {
            true if cfg!(target_os = "macos") && !takes_long_sends(&kernel_release()) => Self::UnreliableSingleFrames,
            true => Self::Unreliable,
            false => Self::Reliable,
        }
    }

    pub fn is_reliable(self) -> bool {
        self == Self::Reliable
    }

    /// On UC even the smallest message takes a whole slot on the wire, so slots are smaller there.
    pub fn slot_bytes(self) -> usize {
        match self {
            Self::UnreliableSingleFrames => FRAME_BYTES,
            Self::Unreliable => 4 * FRAME_BYTES,
            Self::Reliable => 8 * FRAME_BYTES,
        }
    }

    /// The slots of each direction in a region.
    pub fn slots(self, region_bytes: usize) -> usize {
        region_bytes / 2 / self.slot_bytes()
    }
}

fn kernel_release() -> String {
    // SAFETY: all zeros is a valid `utsname`, which outlives the call and holds C strings before and after it.
    unsafe {
        let mut names: libc::utsname = std::mem::zeroed();
        libc::uname(&mut names);
        text(names.release.as_ptr())
    }
}

/// Darwin 25.3 is macOS 26.3.
fn takes_long_sends(darwin_release: &str) -> bool {
    darwin_release.split('.').map_while(|number| number.parse::<u32>().ok()).ge([25, 3])
}

/// One send or receive, as Apple's driver sees it.
#[derive(Clone, Copy)]
pub(super) struct Work {
    pub address: usize,
    pub bytes: usize,
    /// The size of the receives at both ends.
    pub slot_bytes: usize,
    /// The requests in its queue, itself included.
    pub queued: usize,
    pub is_ready_to_send: bool,
}

impl Work {
    /// Apple's driver may hang or drop data where a rule is broken, and Linux would not notice. So they are checked here.
    pub fn check(self) -> io::Result<()> {
        let frames = self.bytes.div_ceil(FRAME_BYTES);
        let rules = [
            (self.is_ready_to_send, "work is posted only once the queue pair is ready to send"),
            (self.address.is_multiple_of(FRAME_BYTES), "buffers start on a frame"),
            (self.bytes <= APPLE_MESSAGE_BYTES, "a message has at most 16,773,120 bytes"),
            (frames == self.slot_bytes.div_ceil(FRAME_BYTES), "a send and its receive span the same number of frames"),
            (self.queued * frames <= APPLE_QUEUE_FRAMES, "a queue holds at most 4095 frames"),
        ];
        match rules.into_iter().find(|(is_kept, _)| !is_kept) {
            Some((_, rule)) => Err(io::Error::other(format!("a rule of RDMA over Thunderbolt was broken: {rule}"))),
            None => Ok(()),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_of_apples_rules_is_checked() {
        let good = Work { address: 8192, bytes: 16_384, slot_bytes: 16_384, queued: 1023, is_ready_to_send: true };
        good.check().unwrap();
        for (work, words) in [
            (Work { is_ready_to_send: false, ..good }, "ready to send"),
            (Work { address: 8200, ..good }, "start on a frame"),
            (Work { bytes: 16 << 20, slot_bytes: 16 << 20, queued: 1, ..good }, "16,773,120"),
            (Work { bytes: 12_288, ..good }, "same number of frames"),
            (Work { queued: 1024, ..good }, "4095 frames"),
        ] {
            assert!(work.check().unwrap_err().to_string().contains(words), "{words}");
        }
    }

    #[test]
    fn only_apples_rules_ask_for_remote_access() {
        assert_eq!(Access::under(true), Access { region: 0b111, queue_pair: 0b111 });
        assert_eq!(Access::under(false), Access { region: 0b001, queue_pair: 0 });
    }

    #[test]
    fn long_sends_start_with_macos_26_3() {
        let releases = ["", "25.2.0", "25.3.0", "25.10.0", "26.0.0"];
        assert_eq!(releases.map(takes_long_sends), [false, false, true, true, true]);
    }
}
