use super::*;

const PROBABILITIES: [f32; 5] = [0.1, 0.4, 0.05, 0.3, 0.15];

fn logits() -> Vec<f32> {
    PROBABILITIES.iter().map(|probability| probability.ln() + 3.0).collect()
}

fn pick(tokens: &[u32], prompt_length: usize, sampling: &Sampling, logits: &[f32]) -> u32 {
    let request = Request { prompt_length, ..Request::new(tokens.to_vec(), 9, Vec::new(), sampling.clone()) };
    let output = match sampling.want() {
        Want::Top(count) => Output::Top(top(logits, 0, count)),
        _ => Output::Logits(logits.to_vec()),
    };
    sample(&request, output, None).unwrap().0
}

/// Draws over many seeds and positions, and compares with weights that need not sum to one.
fn assert_distribution(sampling: Sampling, weights: [f32; 5]) {
    let (draws, mut counts) = (20_000, [0u32; 5]);
    for draw in 0..draws {
        let tokens = vec![0; 1 + draw % 20];
        counts[pick(&tokens, tokens.len(), &Sampling { seed: draw as u64 / 20, ..sampling.clone() }, &logits())
            as usize] += 1;
    }
    for (count, weight) in counts.into_iter().zip(weights) {
        let (share, expected) = (count as f32 / draws as f32, weight / weights.iter().sum::<f32>());
        assert!((share - expected).abs() < 0.015 && (count == 0) == (weight == 0.0), "{sampling:?}: {counts:?}");
    }
}

#[test]
fn each_control_gives_its_distribution() {
    let plain = Sampling::default;
    assert_distribution(plain(), PROBABILITIES);
    assert_distribution(Sampling { temperature: 0.5, ..plain() }, PROBABILITIES.map(|p| p * p));
    assert_distribution(Sampling { temperature: 0.0, ..plain() }, [0.0, 1.0, 0.0, 0.0, 0.0]);
    assert_distribution(Sampling { temperature: 1e-40, ..plain() }, [0.0, 1.0, 0.0, 0.0, 0.0]);
    assert_distribution(Sampling { top_k: 3, ..plain() }, [0.0, 0.4, 0.0, 0.3, 0.15]);
    assert_distribution(Sampling { top_k: usize::MAX, ..plain() }, PROBABILITIES);
    assert_distribution(Sampling { top_p: 0.69, ..plain() }, [0.0, 0.4, 0.0, 0.3, 0.0]);
    assert_distribution(Sampling { top_p: 0.71, ..plain() }, [0.0, 0.4, 0.0, 0.3, 0.15]);
    assert_distribution(Sampling { top_p: 0.0, ..plain() }, [0.0, 1.0, 0.0, 0.0, 0.0]);
    assert_distribution(Sampling { min_p: 0.2, ..plain() }, [0.1, 0.4, 0.0, 0.3, 0.15]);
    assert_distribution(Sampling { min_p: 1.0, ..plain() }, [0.0, 1.0, 0.0, 0.0, 0.0]);
    // Top-p works on what top-k left: 0.4 of 0.7 already passes a half.
    assert_distribution(Sampling { top_k: 2, top_p: 0.5, ..plain() }, [0.0, 1.0, 0.0, 0.0, 0.0]);
}

#[test]
fn penalties_count_the_right_tokens() {
    let penalized = |sampling: Sampling| {
        let mut logits = [2.0, -2.0, 1.0, 4.0];
        penalize(
            &mut logits,
            &Request { prompt_length: 2, ..Request::new(vec![0, 1, 3, 3, 1], 9, Vec::new(), sampling) },
        );
        logits
    };
    assert_eq!(penalized(Sampling { presence_penalty: 0.5, ..Sampling::default() }), [2.0, -2.5, 1.0, 3.5]);
    assert_eq!(penalized(Sampling { frequency_penalty: 0.5, ..Sampling::default() }), [2.0, -2.5, 1.0, 3.0]);
    assert_eq!(penalized(Sampling { repetition_penalty: 2.0, ..Sampling::default() }), [1.0, -4.0, 1.0, 2.0]);
    let greedy = Sampling { temperature: 0.0, presence_penalty: 1.0, ..Sampling::default() };
    assert_eq!((pick(&[1], 1, &greedy, &logits()), pick(&[0, 1], 1, &greedy, &logits())), (1, 3));
}

#[test]
fn shortlists_equal_a_full_sort_and_draw_the_same_token_as_whole_logits() {
    for seed in 0..200 {
        // Few distinct values, so that there are ties.
        let logits: Vec<f32> = (0..500).map(|token| (mix(seed * 1000 + token) % 90) as f32 / 10.0).collect();
        let count = 1 + seed as usize % 40;
        let mut sorted: Vec<Candidate> = (0..).zip(logits.clone()).collect();
        sorted.sort_by(best_first);
        assert_eq!(top(&logits, 0, count), sorted[..count]);
        let sampling = Sampling { top_k: count, top_p: 0.9, seed, ..Sampling::default() };
        let whole = Sampling { logprobs: Some(0), ..sampling.clone() };
        assert_eq!(pick(&[1], 1, &sampling, &logits), pick(&[1], 1, &whole, &logits));
    }
}

#[test]
fn a_bias_shifts_its_token_and_a_mask_overrules_it() {
    let biased = |logit_bias| Sampling { logit_bias, ..Sampling::default() };
    assert_distribution(biased(vec![(1, -100.0), (2, 4f32.ln())]), [0.1, 0.0, 0.2, 0.3, 0.15]);
    assert_distribution(Sampling { temperature: 0.0, ..biased(vec![(2, f32::MAX); 2]) }, [0.0, 0.0, 1.0, 0.0, 0.0]);
    let mask = Mask::from_slice(&[false, false, true, false, false]);
    for (temperature, top_k) in [(0.0, 0), (1.0, 0), (2.0, 3)] {
        let sampling = Sampling { temperature, top_k, top_p: 0.9, ..biased(vec![(1, 100.0), (2, -100.0)]) };
        let request = Request::new(vec![0], 1, Vec::new(), sampling);
        assert_eq!(sample(&request, Output::Logits(logits()), Some(&mask)), Ok((2, None)));
    }
}

#[test]
fn skipping_hopeless_tokens_changes_no_draw() {
    for seed in 0..200 {
        let scores: Vec<Candidate> = (0..500).map(|token| (token, -((token % 97) as f32) / 16.0)).collect();
        let noisy = |&(token, score): &Candidate| (token, score + noise(mix(mix(mix(seed) ^ 3) ^ u64::from(token))));
        let expected = scores.iter().map(noisy).min_by(best_first).unwrap().0;
        assert_eq!(draw(scores, &Sampling { seed, ..Sampling::default() }, 3), Ok(expected));
    }
}

#[test]
fn logprobs_are_those_of_the_model() {
    let sampling = Sampling { temperature: 0.0, presence_penalty: 2.0, logprobs: Some(2), ..Sampling::default() };
    let request = Request { prompt_length: 1, ..Request::new(vec![0, 1], 9, Vec::new(), sampling) };
    let (token, Some(Logprobs { chosen, top })) = sample(&request, Output::Logits(logits()), None).unwrap() else {
        panic!()
    };
    assert_eq!((token, top[0].0, top[1].0, top.len()), (3, 1, 3, 2));
    assert!((chosen - 0.3f32.ln()).abs() < 1e-5 && (top[0].1 - 0.4f32.ln()).abs() < 1e-5);
}

#[test]
fn logits_that_are_not_numbers_are_a_failure() {
    let request = Request::new(vec![0], 1, Vec::new(), Sampling::default());
    for output in [Output::Logits(vec![1.0, f32::NAN]), Output::Top(top(&[f32::NAN; 9], 0, 1)), Output::Top(Vec::new())]
    {
        assert_eq!(sample(&request, output, None), Err(Failure::NotFinite));
    }
}
