//! What a Mac's own tools say of its memory and cores, where `sysinfo` counts the wrong things.

use crate::facts::value;
use crate::inventory::Tools;
use std::sync::OnceLock;

const LEVELS: usize = 4;

/// `None` on other systems.
fn run(command: &str) -> Option<String> {
    cfg!(target_os = "macos").then(|| Tools::of_system().run(command).ok())?
}

/// The kernel's settings that last until it stops.
fn settings() -> &'static str {
    static SETTINGS: OnceLock<String> = OnceLock::new();
    let levels = || (0..LEVELS).map(|level| format!(" hw.perflevel{level}.name hw.perflevel{level}.physicalcpu"));
    SETTINGS.get_or_init(|| {
        run(&format!("sysctl -i kern.bootsessionuuid{}", String::from_iter(levels()))).unwrap_or_default()
    })
}

/// A Mac's name changes with its network, and its boot time with its clock.
pub(crate) fn boot_id() -> Option<String> {
    value(settings(), "kern.bootsessionuuid").map(str::to_owned)
}

pub(crate) fn fast_cores() -> Option<usize> {
    fast_cores_in(settings())
}

pub(crate) fn available_bytes(total_bytes: u64) -> Option<u64> {
    Some(total_bytes.saturating_sub(used_bytes(&run("vm_stat")?)?))
}

/// Each of ggml's threads waits for the slowest, so efficiency cores are left out. Level 0 is the fastest, but on an
/// M5 Pro two thirds of the cores are performance cores at level 1.
fn fast_cores_in(settings: &str) -> Option<usize> {
    let setting = |level: usize, name: &str| value(settings, &format!("hw.perflevel{level}.{name}"));
    let cores = |level| setting(level, "physicalcpu")?.parse::<usize>().ok();
    let others = (1..LEVELS).filter(|&level| setting(level, "name") == Some("Performance")).filter_map(cores);
    Some(cores(0)? + others.sum::<usize>())
}

/// Activity Monitor's "Memory Used". Cached files and purgeable pages give way, and do not count.
fn used_bytes(vm_stat: &str) -> Option<u64> {
    let page_bytes: u64 = vm_stat.split_once("page size of ")?.1.split(' ').next()?.parse().ok()?;
    let pages = |name| value(vm_stat, name)?.trim_end_matches('.').parse::<u64>().ok();
    let of_programs = pages("Anonymous pages")?.saturating_sub(pages("Pages purgeable")?);
    Some((of_programs + pages("Pages wired down")? + pages("Pages occupied by compressor")?) * page_bytes)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_mac_that_has_compressed_much_still_has_its_cached_files_to_offer() {
        // Of 16 GiB. The compressor's pages are more than the free, inactive and purgeable ones together.
        let vm_stat = "Mach Virtual Memory Statistics: (page size of 16384 bytes)
Pages free:                               16384.
Pages active:                            376832.
Pages inactive:                          196608.
Pages speculative:                            0.
Pages wired down:                        131072.
Pages purgeable:                          16384.
\"Translation faults\":                 123456789.
File-backed pages:                       294912.
Anonymous pages:                         278528.
Pages stored in compressor:              900000.
Pages occupied by compressor:            327680.
";
        assert_eq!(used_bytes(vm_stat), Some((4 + 2 + 5) << 30));
        assert_eq!(used_bytes(&vm_stat.replace("Anonymous", "Other")), None);
    }

    #[test]
    fn efficiency_cores_are_left_out_and_no_others() {
        let count = |levels: &[(&str, usize)]| {
            let lines = |(level, (name, cores)): (usize, &(&str, usize))| {
                format!("hw.perflevel{level}.name: {name}\nhw.perflevel{level}.physicalcpu: {cores}\n")
            };
            fast_cores_in(&String::from_iter(levels.iter().enumerate().map(lines)))
        };
        assert_eq!(count(&[("Performance", 24), ("Efficiency", 8)]), Some(24));
        assert_eq!(count(&[("Super", 5), ("Performance", 10)]), Some(15));
        assert_eq!(count(&[]), None);
        assert_eq!(fast_cores_in("hw.perflevel0.physicalcpu: 8\nhw.perflevel1.physicalcpu: 2\n"), Some(8));
    }
}
