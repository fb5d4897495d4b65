//! How long this process's threads have run, and how long they have waited for a core.

use std::time::Duration;

/// Summed over the threads.
#[derive(Clone, Copy, Default)]
pub(crate) struct ThreadTimes {
    pub running: Duration,
    pub waiting: Duration,
    /// Summed over the machine's cores, if the system says.
    pub idle: Option<Duration>,
}

impl ThreadTimes {
    pub(crate) fn since(self, earlier: Self) -> Option<Self> {
        let (running, waiting) =
            (self.running.checked_sub(earlier.running)?, self.waiting.checked_sub(earlier.waiting)?);
        Some(Self { running, waiting, idle: self.idle.zip(earlier.idle).map(|(now, then)| now.saturating_sub(then)) })
    }
}

#[cfg(not(target_vendor = "apple"))]
pub(crate) fn read() -> Option<ThreadTimes> {
    let idle = || {
        let seconds = std::fs::read_to_string("/proc/uptime").ok()?.split_whitespace().nth(1)?.parse().ok()?;
        Duration::try_from_secs_f64(seconds).ok()
    };
    let mut sums = ThreadTimes { idle: idle(), ..ThreadTimes::default() };
    for thread in std::fs::read_dir("/proc/self/task").ok()? {
        let text = std::fs::read_to_string(thread.ok()?.path().join("schedstat")).ok()?;
        let mut times = text.split_whitespace().map_while(|word| word.parse().ok()).map(Duration::from_nanos);
        sums = ThreadTimes { running: sums.running + times.next()?, waiting: sums.waiting + times.next()?, ..sums };
    }
    Some(sums)
}

#[cfg(target_vendor = "apple")]
pub(crate) fn read() -> Option<ThreadTimes> {
    unsafe extern "C" {
        fn mach_timebase_info(fraction: *mut [u32; 2]) -> libc::c_int;
    }
    let mut tick = [1, 1];
    // SAFETY: zeros are valid numbers, and each call fills the structure that it is asked for.
    let usage = unsafe {
        let mut usage: libc::rusage_info_v4 = std::mem::zeroed();
        let status = libc::proc_pid_rusage(libc::getpid(), libc::RUSAGE_INFO_V4, (&raw mut usage).cast());
        (status == 0 && mach_timebase_info(&mut tick) == 0).then_some(usage)?
    };
    let time = |ticks: u64| (Duration::from_nanos(ticks) * tick[0]).checked_div(tick[1]);
    let running = time(usage.ri_user_time + usage.ri_system_time)?;
    // A thread that runs also counts as runnable.
    Some(ThreadTimes { running, waiting: time(usage.ri_runnable_time)?.saturating_sub(running), idle: None })
}
