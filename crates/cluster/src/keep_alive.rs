//! How long an unpinned instance stays loaded after its last request.

use serde::{Deserialize, Serialize};
use std::str::FromStr;
use std::time::Duration;

/// Anything longer is for ever, which spares all who add it to a clock an overflow.
const LONGEST_S: f64 = 100.0 * 365.0 * 86_400.0;

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum KeepAlive {
    For(Duration),
    /// It still gives way to a model that needs its memory.
    Forever,
}

impl KeepAlive {
    /// A negative time is for ever, as in Ollama.
    pub fn from_seconds(seconds: f64) -> Self {
        if (0.0..=LONGEST_S).contains(&seconds) { Self::For(Duration::from_secs_f64(seconds)) } else { Self::Forever }
    }

    pub fn duration(self) -> Option<Duration> {
        if let Self::For(duration) = self { Some(duration) } else { None }
    }
}

fn seconds_in(unit: &str) -> Option<f64> {
    Some(match unit {
        "ns" => 1e-9,
        "us" | "\u{b5}s" | "\u{3bc}s" => 1e-6,
        "ms" => 1e-3,
        "s" | "sec" | "secs" | "second" | "seconds" => 1.0,
        "m" | "min" | "mins" | "minute" | "minutes" => 60.0,
        "h" | "hr" | "hrs" | "hour" | "hours" => 3600.0,
        "d" | "day" | "days" => 86_400.0,
        _ => return None,
    })
}

/// Of one or more numbers, each with its unit.
fn seconds_of(mut text: &str) -> Option<f64> {
    let mut seconds = 0.0;
    loop {
        let (number, rest) = text.split_at(text.find(char::is_alphabetic)?);
        let (unit, rest) = rest.split_at(rest.find(|letter: char| !letter.is_alphabetic()).unwrap_or(rest.len()));
        seconds += number.trim().parse::<f64>().ok().filter(|number| *number >= 0.0)? * seconds_in(unit)?;
        text = rest;
        if text.is_empty() {
            return Some(seconds);
        }
    }
}

/// Go's durations, which Ollama's clients send, and the same in words. A bare number is seconds.
impl FromStr for KeepAlive {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let text = text.trim().to_lowercase();
        let (sign, time) = text.strip_prefix('-').map_or((1.0, text.as_str()), |time| (-1.0, time));
        let bare = time.parse().ok().filter(|seconds: &f64| seconds.is_finite() && *seconds >= 0.0);
        match bare.or_else(|| seconds_of(time)) {
            Some(seconds) => Ok(Self::from_seconds(sign * seconds + 0.0)),
            None if text == "forever" => Ok(Self::Forever),
            None => Err("give a time such as 90s, 30m or 1h30m, or forever"),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_time_reads_the_same_however_it_is_spelt() {
        for text in ["90m", "1h30m", "1.5h", " 1 H 30 Min ", "90 minutes", "5400", "5400s", "5400000ms", "0.0625d"] {
            assert_eq!(text.parse(), Ok(KeepAlive::For(Duration::from_secs(5400))), "{text}");
        }
        for text in ["0", "0s", "-0", "0m0s"] {
            assert_eq!(text.parse(), Ok(KeepAlive::For(Duration::ZERO)), "{text}");
        }
        for text in ["-1", "-1m", "Forever", "1e300", "99999999999h"] {
            assert_eq!(text.parse(), Ok(KeepAlive::Forever), "{text}");
        }
        for text in ["", "m", "1h30", "1,5h", "1h-30m", "--1", "5 parsecs", "nan", "inf", "1:30", "never"] {
            assert!(text.parse::<KeepAlive>().is_err(), "{text}");
        }
    }
}
