//! Steps that run in two halves, as large ones do over a slow link.

use super::families::FAMILIES;
use super::gpu::model;
use super::predictors::{PREDICTING, error_of_guesses};
use super::*;

fn overlapping(mut trial: Trial) -> Trial {
    (trial.transport, trial.config.overlaps_sums) = (Transport::Tcp, true);
    trial
}

/// The worst error, and how many messages the leader has sent. Two prompts of unequal lengths share the first step, and
/// the longer one goes on in the next.
fn run(trial: &Trial, Logits { tokens, logits }: &Logits) -> (f32, u64) {
    trial.run(|mut engine| {
        let [short, long, longer] = [0, 4, 6].map(|index| &logits[index]);
        let prompt =
            |sequence, start, end: usize| Feed::new(sequence, start, tokens[start..=end].to_vec(), Want::Logits);
        let mut outputs = step(&mut engine, vec![prompt(1, 0, short.0), prompt(2, 0, long.0)]);
        outputs.extend(step(&mut engine, vec![prompt(2, long.0 + 1, longer.0)]));
        let errors = outputs.iter().zip([short, long, longer]).map(|(output, row)| relative_error(output, &row.1));
        (errors.fold(0.0, f32::max), engine.rank.group.traffic().messages)
    })
}

#[test]
fn every_family_matches_transformers_with_twice_the_sums() {
    for (index, name) in FAMILIES.into_iter().enumerate() {
        let (ranks, expected) = (2 + index % 2, reference(name));
        let whole = Trial { mixed_kernels: index % 3 == 0, ..model(name, Layout::tensor, &vec![1; ranks]) };
        let (_, messages) = run(&whole, &expected);
        let (error, of_halves) = run(&overlapping(whole), &expected);
        assert!(error < TOLERANCE && of_halves > messages, "{name}: {error}, {of_halves} and {messages} messages");
    }
}

#[test]
fn a_predictor_guesses_as_it_does_after_whole_steps() {
    for name in PREDICTING {
        let trial = overlapping(model(name, Layout::tensor, &[1, 1]));
        let error = error_of_guesses(&trial, &reference(&format!("{name}-predicted")));
        assert!(error < TOLERANCE, "{name}: {error}");
    }
}
