//! The memory that this process can get, within the limit of every cgroup above it.

use crate::darwin;
use crate::host::boot_id;
use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use sysinfo::System;

#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Memory {
    pub total_bytes: u64,
    pub available_bytes: u64,
    /// Past this the kernel kills a process, whatever the user offers.
    pub limit_bytes: Option<u64>,
    /// Equal for processes that draw on the same memory.
    pub pool: String,
}

#[derive(Debug, PartialEq)]
struct Limit {
    /// The limit less what the group's processes hold. Cached files give way, and do not count.
    room_bytes: u64,
    folder: PathBuf,
}

pub fn memory() -> Memory {
    let mut system = System::new();
    system.refresh_memory();
    let read = |path: &Path| fs::read_to_string(path).ok();
    let limit = read(Path::new("/proc/self/cgroup")).and_then(|groups| tightest_limit(&groups, read));
    // Version 1 writes "no limit" as a huge number.
    let limit = limit.filter(|limit| limit.room_bytes < system.total_memory());
    let group = limit.as_ref().and_then(|limit| fs::metadata(&limit.folder).ok()).map_or(0, |folder| folder.ino());
    let limit_bytes = limit.map(|limit| limit.room_bytes);
    let total_bytes = system.total_memory();
    let available_bytes = darwin::available_bytes(total_bytes).unwrap_or_else(|| system.available_memory());
    Memory {
        total_bytes,
        available_bytes: available_bytes.min(limit_bytes.unwrap_or(u64::MAX)),
        limit_bytes,
        pool: format!("{} {group}", boot_id()),
    }
}

/// `groups` is the text of `/proc/self/cgroup`. A container sees its own group as the root, where every walk ends.
fn tightest_limit(groups: &str, read: impl Fn(&Path) -> Option<String>) -> Option<Limit> {
    let mut limits = Vec::new();
    for line in groups.lines() {
        let (root, limit_file, held_field, group) = match line.splitn(3, ':').collect::<Vec<_>>()[..] {
            [_, "", group] => ("/sys/fs/cgroup", "memory.max", "anon ", group),
            [_, controllers, group] if controllers.split(',').any(|name| name == "memory") => {
                ("/sys/fs/cgroup/memory", "memory.limit_in_bytes", "total_rss ", group)
            }
            _ => continue,
        };
        for folder in Path::new(group.trim_start_matches('/')).ancestors().map(|group| Path::new(root).join(group)) {
            let Some(limit) = read(&folder.join(limit_file)).and_then(|text| text.trim().parse::<u64>().ok()) else {
                continue;
            };
            let statistics = read(&folder.join("memory.stat")).unwrap_or_default();
            let held = statistics.lines().find_map(|line| line.strip_prefix(held_field)?.parse().ok());
            limits.push(Limit { room_bytes: limit.saturating_sub(held.unwrap_or(0)), folder });
        }
    }
    limits.into_iter().min_by_key(|limit| limit.room_bytes)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn room(groups: &str, files: &[(&str, &str)]) -> Option<u64> {
        let read = |path: &Path| {
            files.iter().find(|(name, _)| Path::new("/sys/fs/cgroup").join(name) == path).map(|file| file.1.to_owned())
        };
        tightest_limit(groups, read).map(|limit| limit.room_bytes)
    }

    #[test]
    fn a_parent_limit_binds_and_cached_files_do_not_count() {
        let files = [
            ("system.slice/a.service/memory.max", "max\n"),
            ("system.slice/memory.max", "1000\n"),
            ("system.slice/memory.stat", "anon 100\nfile 800\nanon_thp 50\n"),
        ];
        assert_eq!(room("0::/system.slice/a.service\n", &files), Some(900));
        assert_eq!(room("0::/user.slice\n", &files), None);
    }

    #[test]
    fn version_one_and_containers_are_read_too() {
        let files = [("memory/memory.limit_in_bytes", "500\n"), ("memory/memory.stat", "rss 1\ntotal_rss 20\n")];
        assert_eq!(room("5:cpu,cpuacct:/x\n4:memory:/docker/abc\n0::/\nnonsense", &files), Some(480));
    }
}
