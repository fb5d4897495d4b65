use super::*;

const PROBABILITIES: [f32; 5] = [0.1, 0.4, 0.05, 0.3, 0.15];

fn logits() -> Vec<f32> {
    PROBABILITIES.iter().map(|probability| probability.ln() + 3.0).collect()
}

/// What two ranks would make of their halves of the logits.
fn output(request: &Request, logits: &[f32], has_mask: bool) -> Output {
    let (low, high) = logits.split_at(logits.len() / 2);
    match request.sampling.want(logits.len(), has_mask) {
        Want::Top(count) => Output::Top(top(logits, 0, count)),
        Want::Shortlist(params) => {
            let mut list = Shortlist::of(low, 0, &params, request.tokens.len());
            list.merge(Shortlist::of(high, low.len() as u32, &params, request.tokens.len()));
            Output::Shortlist(list)
        }
        _ => Output::Logits(logits.to_vec()),
    }
}

fn from_row(request: &Request, logits: &[f32], mask: Option<&Mask>) -> (u32, Option<Logprobs>) {
    let Ok(Draw::Token(token, logprobs)) = sample(request, logits.len(), Output::Logits(logits.to_vec()), mask) else {
        panic!()
    };
    (token, logprobs)
}

fn pick(tokens: &[u32], prompt_length: usize, sampling: &Sampling, logits: &[f32]) -> u32 {
    let request = Request { prompt_length, ..Request::new(tokens.to_vec(), 9, Vec::new(), sampling.clone()) };
    match sample(&request, logits.len(), output(&request, logits, false), None).unwrap() {
        Draw::Token(token, _) => token,
        Draw::NeedsLogits(_) => from_row(&request, logits, None).0,
    }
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
        let request = Request { prompt_length: 2, ..Request::new(vec![0, 1, 3, 3, 1], 9, Vec::new(), sampling) };
        Edits::new(&request, None).apply_to_row(&mut logits);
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
        assert_eq!(from_row(&request, &logits(), Some(&mask)), (2, None));
    }
}

#[test]
fn skipping_hopeless_tokens_changes_no_draw() {
    for seed in 0..200 {
        let scores: Vec<Candidate> = (0..500).map(|token| (token, -((token % 97) as f32) / 16.0)).collect();
        let key = NoiseKey::new(seed, 50_000);
        let noise = Noise::new(key, 3);
        let noisy = |&(token, score): &Candidate| (token, noise.add(token, score, f32::NEG_INFINITY).unwrap());
        let expected = scores.iter().map(noisy).min_by(best_first).unwrap().0;
        assert_eq!(draw(scores, &Sampling::default(), key, 3), Ok(expected));
    }
}

#[test]
fn logprobs_are_those_of_the_model() {
    let sampling = Sampling { temperature: 0.0, presence_penalty: 2.0, logprobs: Some(2), ..Sampling::default() };
    let request = Request { prompt_length: 1, ..Request::new(vec![0, 1], 9, Vec::new(), sampling) };
    let (token, Some(Logprobs { chosen, top })) = from_row(&request, &logits(), None) else { panic!() };
    assert_eq!((token, top[0].0, top[1].0, top.len()), (3, 1, 3, 2));
    assert!((chosen - 0.3f32.ln()).abs() < 1e-5 && (top[0].1 - 0.4f32.ln()).abs() < 1e-5);
}

#[test]
fn logits_that_are_not_numbers_are_a_failure() {
    let request = Request::new(vec![0], 1, Vec::new(), Sampling::default());
    let mut one_bad = vec![1.0; 1000];
    one_bad[700] = f32::NAN;
    let outputs =
        [Output::Logits(vec![1.0, f32::NAN]), Output::Top(top(&[f32::NAN; 9], 0, 1)), Output::Top(Vec::new())];
    for output in outputs.into_iter().chain([output(&request, &one_bad, false)]) {
        assert_eq!(sample(&request, 1000, output, None), Err(Failure::NotFinite));
    }
}

/// Logits that fall as a power of their rank, as a model's do, and are shuffled.
fn long_tailed(seed: u64, count: usize, steepness: f32) -> Vec<f32> {
    let rank = |token: usize| (token * 7919 + seed as usize) % count;
    (0..count).map(|token| 9.0 - steepness * (1.0 + rank(token) as f32).ln()).collect()
}

#[test]
fn a_shortlist_draws_the_token_that_the_row_would_or_says_that_it_cannot() {
    let (mut settled, mut unsettled) = (0, 0);
    for seed in 0..1500 {
        let choose = |salt: u64, values: &[f32]| values[mix(seed * 16 + salt) as usize % values.len()];
        let logits = long_tailed(seed, 3000, choose(0, &[0.1, 0.9, 1.5, 2.5]));
        let likely = |count| top(&logits, 0, 400).into_iter().map(|(token, _)| token).step_by(3).take(count);
        let sampling = Sampling {
            temperature: choose(1, &[0.0, 0.3, 0.7, 1.0, 1.0, 1.6]),
            top_k: choose(2, &[0.0, 0.0, 0.0, 5.0, 100.0, 900.0]) as usize,
            top_p: choose(3, &[1.0, 1.0, 0.95, 0.8, 0.3]),
            min_p: choose(4, &[0.0, 0.0, 0.05, 0.0001]),
            presence_penalty: choose(5, &[0.0, 0.0, 0.0, 1.5, -1.5]),
            repetition_penalty: choose(6, &[1.0, 1.0, 1.0, 1.3, 0.8]),
            logit_bias: (0..choose(7, &[0.0, 0.0, 3.0, 90.0]) as u32)
                .map(|at| (at * 31, choose(8, &[-4.0, 6.0])))
                .collect(),
            logprobs: (seed % 3 == 0).then_some(4),
            seed,
            ..Sampling::default()
        };
        let request = Request {
            prompt_length: 2,
            ..Request::new(likely(3 + seed as usize % 130).collect(), 999, Vec::new(), sampling)
        };
        let every = choose(9, &[0.0, 0.0, 0.0, 2.0, 500.0]) as usize;
        let mask = (every > 0).then(|| Mask::from_slice(&Vec::from_iter((0..3000).map(|token| token % every == 1))));
        let (token, logprobs) = from_row(&request, &logits, mask.as_ref());
        match sample(&request, 3000, output(&request, &logits, mask.is_some()), mask.as_ref()).unwrap() {
            Draw::NeedsLogits(_) => unsettled += 1,
            Draw::Token(found, reported) => {
                assert_eq!((found, reported.is_some()), (token, logprobs.is_some()), "{:?}", request.sampling);
                for (found, expected) in reported.iter().zip(&logprobs) {
                    let is_same = |(a, b): (&Candidate, &Candidate)| a.0 == b.0 && (a.1 - b.1).abs() < 1e-5;
                    assert!(
                        (found.chosen - expected.chosen).abs() < 1e-5
                            && found.top.len() == 4
                            && found.top.iter().zip(&expected.top).all(is_same)
                    );
                }
                settled += 1;
            }
        }
    }
    assert!(settled > 1000 && unsettled > 100, "{settled} and {unsettled} prove too little");
}

/// A third of the mass lies outside the best tokens, so the luckiest ones must get it right.
#[test]
fn shortlists_of_a_large_vocabulary_give_the_softmax_and_seldom_need_the_row() {
    let (logits, draws) = (long_tailed(0, 8000, 0.77), 3000);
    let by_rank = top(&logits, 0, logits.len());
    let bin = |token: u32| (by_rank.iter().position(|&(ranked, _)| ranked == token).unwrap() + 1).ilog2() as usize;
    let (mut counts, mut expected, mut unsettled) = ([0.0; 13], [0.0; 13], 0);
    for seed in 0..draws {
        let request = Request::new(vec![0], 1, Vec::new(), Sampling { temperature: 0.7, seed, ..Sampling::default() });
        match sample(&request, logits.len(), output(&request, &logits, false), None).unwrap() {
            Draw::Token(token, _) => counts[bin(token)] += 1.0,
            Draw::NeedsLogits(_) => unsettled += 1,
        }
    }
    let mass = |logit: f32| f64::from(logit / 0.7).exp();
    let total: f64 = logits.iter().map(|&logit| mass(logit)).sum();
    by_rank
        .iter()
        .zip(1usize..)
        .for_each(|(&(_, logit), rank)| expected[rank.ilog2() as usize] += draws as f64 * mass(logit) / total);
    let chi_squared: f64 =
        counts.iter().zip(expected).map(|(count, expected)| (count - expected).powi(2) / expected).sum();
    // With 12 degrees of freedom, chance passes 32.9 once in a thousand.
    assert!(
        chi_squared < 32.9 && unsettled == 0 && expected[8..].iter().sum::<f64>() > 600.0,
        "{chi_squared}, {unsettled}: {counts:?}"
    );
}
