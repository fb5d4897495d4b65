//! Seeded damage to sound inputs, for the tests of parsers. `scripts/fuzz` runs them for longer.

const EDGES: [u64; 10] = [0, 1, 3, 31, 255, 65_537, (1 << 31) - 1, u32::MAX as u64, 1 << 62, u64::MAX];

pub struct Fuzzer(u64);

fn setting(name: &str) -> u64 {
    std::env::var(name).map_or(1, |text| text.parse().unwrap())
}

impl Fuzzer {
    fn below(&mut self, bound: usize) -> usize {
        self.0 = self.0.wrapping_mul(6364136223846793005).wrapping_add(1442695040888963407);
        (self.0 >> 33) as usize % bound.max(1)
    }

    /// Changes one place among the first `reach` bytes.
    fn damage(&mut self, bytes: &mut Vec<u8>, reach: usize) {
        let (at, edge) = (self.below(reach.min(bytes.len())), EDGES[self.below(EDGES.len())]);
        let until = |count: usize| at..(at + count).min(bytes.len());
        let (range, with) = match self.below(8) {
            0 => (until(1), vec![self.below(256) as u8]),
            1 => (until(1), vec![bytes.get(at).map_or(0, |byte| byte ^ 1 << self.below(8))]),
            2 => (until(4), edge.to_le_bytes()[..4].to_vec()),
            3 => (until(1 + self.below(12)), Vec::new()),
            4 => (
                until(0),
                bytes.iter().skip(self.below(reach.min(bytes.len()))).take(self.below(30)).copied().collect(),
            ),
            // A varint.
            5 => (until(1), [vec![0xFF; self.below(10)], vec![1]].concat()),
            // A number in text, with another digit or another size.
            kind => {
                let start = (at..bytes.len()).find(|&index| bytes[index].is_ascii_digit()).unwrap_or(at);
                let digits = bytes[start..].iter().take_while(|byte| byte.is_ascii_digit()).count();
                let (count, number) = if kind == 6 { (digits, edge) } else { (digits.min(1), self.below(10) as u64) };
                (start..start + count, number.to_string().into())
            }
        };
        bytes.splice(range, with);
    }

    /// Gives `accepts` damaged copies of `sound`, `rounds` times `FUZZ_EFFORT` of them. Returns the part that it took.
    pub fn run(sound: &[u8], reach: usize, rounds: u64, mut accepts: impl FnMut(&[u8]) -> bool) -> f64 {
        let (mut fuzzer, rounds) =
            (Self(setting("FUZZ_SEED") ^ (sound.len() as u64) << 20), rounds * setting("FUZZ_EFFORT"));
        let accepted = (0..rounds).filter(|round| {
            let mut bytes = sound.to_vec();
            (0..=fuzzer.below(3)).for_each(|_| fuzzer.damage(&mut bytes, reach));
            std::panic::catch_unwind(std::panic::AssertUnwindSafe(|| accepts(&bytes))).unwrap_or_else(|_| {
                let same = bytes.iter().zip(sound).take_while(|(a, b)| a == b).count();
                let near = &bytes[same.saturating_sub(40)..bytes.len().min(same + 80)];
                panic!("round {round} differs from byte {same} on: {}", near.escape_ascii())
            })
        });
        accepted.count() as f64 / rounds as f64
    }
}
