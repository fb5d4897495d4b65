//! Gives up threads while other programs use the cores.
//!
//! ggml's threads spin until all have ended an operation. So while one waits for a core, the others burn theirs, and
//! two threads on two busy cores are several times slower than one.

use crate::thread_times::{self, ThreadTimes};
use std::time::{Duration, Instant};

/// Each thread must have wanted a core for so long before the times are judged.
const WINDOW: Duration = Duration::from_millis(100);
/// Reading the times costs more with each thread, so many threads read them less often.
const PERIOD_PER_THREAD: Duration = Duration::from_millis(10);
/// Threads go once this many cores are lacking. A core that is shared with one busy program lacks a half.
const LACKING_CORES: f64 = 0.4;
/// An idle core may be one that this process cannot use, so it must be tried. Each try that fails doubles the wait for the next.
const FIRST_RETRY: Duration = Duration::from_millis(500);
const LAST_RETRY: Duration = Duration::from_secs(16);

pub(crate) struct Contention {
    most: usize,
    threads: usize,
    /// `None` until they are read for this number of threads.
    since: Option<ThreadTimes>,
    next_look: Instant,
    next_try: Instant,
    retry: Duration,
}

impl Contention {
    pub(crate) fn new(most: usize) -> Self {
        let now = Instant::now();
        Self { most, threads: most, since: None, next_look: now, next_try: now, retry: FIRST_RETRY }
    }

    /// How many threads should compute the next graph.
    pub(crate) fn threads(&mut self) -> usize {
        let now = Instant::now();
        if self.most > 1 && now >= self.next_look {
            self.next_look = now + PERIOD_PER_THREAD * self.most as u32;
            thread_times::read().into_iter().for_each(|times| self.note(times, now));
        }
        self.threads
    }

    fn note(&mut self, times: ThreadTimes, now: Instant) {
        // The sums fall when a thread ends.
        let Some(ThreadTimes { running, waiting, idle }) = self.since.and_then(|since| times.since(since)) else {
            self.since = Some(times);
            return;
        };
        if running + waiting < WINDOW * self.threads as u32 {
            return;
        }
        let cores = self.threads as f64 * running.div_duration_f64(running + waiting);
        let earlier = self.threads;
        if self.threads as f64 - cores >= LACKING_CORES {
            self.threads = (cores as usize).max(1);
            (self.next_try, self.retry) = (now + self.retry, LAST_RETRY.min(2 * self.retry));
        } else if self.threads == self.most {
            self.retry = FIRST_RETRY;
        } else if now >= self.next_try
            && idle.is_none_or(|idle| idle >= (running + waiting) / (2 * self.threads as u32))
        {
            self.threads = self.most;
        }
        self.since = (self.threads == earlier).then_some(times);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The threads in each tenth of a second, while so many cores are to be had.
    fn simulate(most: usize, cores: impl Fn(u32) -> f64, tenths: u32) -> Vec<usize> {
        let (mut contention, mut times, start) = (Contention::new(most), ThreadTimes::default(), Instant::now());
        let tenth = |index: u32| {
            let wanted = WINDOW * contention.threads as u32;
            let running = wanted.min(WINDOW.mul_f64(cores(index)));
            times =
                ThreadTimes { running: times.running + running, waiting: times.waiting + wanted - running, idle: None };
            contention.note(times, start + WINDOW * index);
            contention.threads
        };
        (0..tenths).map(tenth).collect()
    }

    #[test]
    fn it_keeps_as_many_threads_as_get_a_core_and_seldom_tries_more() {
        for (most, cores, kept) in [(2, 1.0, 1), (2, 0.5, 1), (2, 1.5, 1), (2, 1.8, 2), (16, 15.5, 15), (16, 4.0, 4)] {
            let threads = simulate(most, |_| cores, 1000);
            assert!(threads.iter().filter(|&&threads| threads == kept).count() >= 970, "{cores} of {most}");
        }
    }

    #[test]
    fn it_takes_the_cores_back_soon_after_a_short_contention_and_in_time_after_a_long_one() {
        for (crowded, latest) in [(3, 10), (600, 765)] {
            let threads = simulate(8, |tenth| if tenth < crowded { 3.0 } else { 8.0 }, 1000);
            assert!(threads[2] == 3 && threads[latest..].iter().all(|&threads| threads == 8), "{threads:?}");
        }
    }

    #[test]
    fn it_tries_no_more_threads_while_no_core_is_idle() {
        let (mut contention, start) = (Contention { threads: 1, ..Contention::new(2) }, Instant::now());
        for tenth in 0..100u32 {
            let idle = Some(WINDOW * tenth.saturating_sub(98));
            contention
                .note(ThreadTimes { running: WINDOW * tenth, waiting: Duration::ZERO, idle }, start + WINDOW * tenth);
            assert_eq!(contention.threads, if tenth < 99 { 1 } else { 2 });
        }
    }

    #[test]
    fn a_device_with_more_threads_than_cores_gives_them_up_and_computes_the_same() {
        let threads = crate::cpu::MAX_THREADS.min(4 * std::thread::available_parallelism().unwrap().get());
        let device = crate::Device::cpu(threads).unwrap();
        let field = device.field(crate::Kind::F32, [64, 64, 1]).unwrap();
        let builder = crate::Builder::new(&device);
        builder.store(builder.node(&field).scale(2.0), builder.node(&field));
        let segment = builder.cut();
        let (graph, start) = (builder.finish(), Instant::now());
        while device.cpu.as_ref().unwrap().threads() > threads / 2 {
            assert!(start.elapsed() < Duration::from_secs(60), "it keeps its threads");
            field.host(&device).fill(1f32);
            graph.run(&device, segment).unwrap();
            assert!(field.host::<f32>(&device).iter().all(|&value| value == 2.0));
        }
    }
}
