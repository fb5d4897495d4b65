//! The sampling that a model's makers ask for in its files.

use std::ops::RangeInclusive;

use serde::{Deserialize, Serialize};

/// What a model's files or a request set. Each is a number within its range.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct SamplingFields {
    pub temperature: Option<f32>,
    /// 0 is off.
    pub top_k: Option<usize>,
    pub top_p: Option<f32>,
    pub min_p: Option<f32>,
    pub presence_penalty: Option<f32>,
    pub frequency_penalty: Option<f32>,
    pub repetition_penalty: Option<f32>,
    /// How many tokens the penalties look back. `usize::MAX` is all.
    pub penalty_window: Option<usize>,
}

// No range holds a NaN.
impl Eq for SamplingFields {}

impl SamplingFields {
    pub const TEMPERATURES: RangeInclusive<f32> = 0.0..=100.0;
    pub const PROBABILITIES: RangeInclusive<f32> = 0.0..=1.0;
    pub const ADDED_PENALTIES: RangeInclusive<f32> = -2.0..=2.0;
    pub const REPETITION_PENALTIES: RangeInclusive<f32> = 0.01..=100.0;

    /// `number` looks a value up by its name in transformers, or else in GGUF. One out of range is left out.
    pub(crate) fn read(number: impl Fn(&str) -> Option<f64>) -> Self {
        let first = |names: &[&str]| names.iter().find_map(|name| number(name));
        let within = |names: &[&str], range: RangeInclusive<f32>| {
            first(names).map(|value| value as f32).filter(|value| range.contains(value))
        };
        Self {
            temperature: within(&["temperature", "temp"], Self::TEMPERATURES),
            top_k: number("top_k").map(|count| count as usize),
            top_p: within(&["top_p"], Self::PROBABILITIES),
            min_p: within(&["min_p"], Self::PROBABILITIES),
            presence_penalty: within(&["presence_penalty"], Self::ADDED_PENALTIES),
            frequency_penalty: within(&["frequency_penalty"], Self::ADDED_PENALTIES),
            repetition_penalty: within(&["repetition_penalty", "penalty_repeat"], Self::REPETITION_PENALTIES),
            penalty_window: number("penalty_last_n").map(|count| if count < 0.0 { usize::MAX } else { count as usize }),
        }
    }
}
