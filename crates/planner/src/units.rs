//! Quantities as people write them.

/// No machine has less, so a smaller number without a unit was meant in some larger one.
const LEAST_BARE_BYTES: f64 = (16 << 20) as f64;
const LEAST_BARE_BYTES_PER_S: f64 = 1e7;
const LEAST_BARE_FLOPS: f64 = 1e8;

const PREFIXES: [&str; 6] = ["", "k", "m", "g", "t", "p"];

/// A byte count as people read it.
pub fn size(bytes: u64) -> String {
    let step = (bytes.max(1).ilog2() / 10).min(4);
    let unit = ["B", "KiB", "MiB", "GiB", "TiB"][step as usize];
    format!("{:.*} {unit}", usize::from(step > 0), bytes as f64 / (1u64 << (10 * step)) as f64)
}

/// A number that is not negative, and its unit without spaces.
fn quantity(text: &str) -> Option<(f64, String)> {
    let text: String = text.trim().chars().filter(|&letter| letter != '_').collect();
    let numeric = text.find(|letter: char| !letter.is_ascii_digit() && !"+-.eE".contains(letter));
    let (number, unit) = text.split_at(numeric.unwrap_or(text.len()));
    let number = number.parse().ok().filter(|number: &f64| number.is_finite() && *number >= 0.0)?;
    Some((number, unit.split_whitespace().collect()))
}

/// `number` times the power of `base` that `prefix` names, if that is at least 1.
fn scaled(number: f64, prefix: &str, base: f64) -> Option<f64> {
    let power = PREFIXES.iter().position(|&known| known == prefix)?;
    Some(number * base.powi(power as i32)).filter(|value| value.is_finite() && *value >= 1.0)
}

fn lacks_unit(text: &str, least: f64) -> bool {
    quantity(text).is_some_and(|(number, unit)| unit.is_empty() && number > 0.0 && number < least)
}

fn without<'a>(unit: &'a str, suffixes: &[&str]) -> &'a str {
    suffixes.iter().find_map(|suffix| unit.strip_suffix(suffix)).unwrap_or(unit)
}

/// Memory is sold in powers of two, so `8G`, `8GB` and `8 GiB` are the same.
pub fn parse_size(text: &str) -> Result<u64, &'static str> {
    if lacks_unit(text, LEAST_BARE_BYTES) {
        return Err("add its unit, as in 8G or 512MB");
    }
    let bytes = quantity(text)
        .and_then(|(number, unit)| scaled(number, without(&unit.to_lowercase(), &["ib", "b", "i"]), 1024.0));
    bytes.map(|bytes| bytes as u64).ok_or("give a size such as 8G, 8 GiB or 512MB")
}

/// Bytes per second. Rates are sold in powers of ten, and networks in bits: `10Gbit/s`, `10gbps` or `10Gb/s`.
pub(crate) fn parse_bandwidth(text: &str) -> Result<f64, &'static str> {
    if lacks_unit(text, LEAST_BARE_BYTES_PER_S) {
        return Err("add its unit, as in 800GB/s or 10Gbit/s");
    }
    let rate = |(number, unit): (f64, String)| {
        let lower = unit.to_lowercase();
        let amount = without(&lower, &["/sec", "/s", "ps"]);
        let spelt_as_bits =
            unit.strip_prefix(char::is_uppercase).is_some_and(|rest| rest.starts_with('b') || rest.starts_with("ib"));
        let bits = amount.contains("bit")
            || (!amount.contains("byte") && spelt_as_bits)
            || (lower.ends_with("bps") && !unit.ends_with("Bps"));
        let prefix = without(amount, &["bytes", "byte", "bits", "bit", "b"]);
        let value = match prefix.strip_suffix('i') {
            Some(prefix) => scaled(number, prefix, 1024.0),
            None => scaled(number, prefix, 1000.0),
        };
        value.map(|value| if bits { value / 8.0 } else { value })
    };
    quantity(text).and_then(rate).ok_or("give a rate such as 800GB/s or 10Gbit/s")
}

/// `10G` is bits to those who buy networks, and bytes everywhere else.
pub(crate) fn parse_link_bandwidth(text: &str) -> Result<f64, &'static str> {
    let rate = parse_bandwidth(text)?;
    let is_vague = quantity(text).is_some_and(|(_, unit)| !unit.is_empty() && !unit.contains(['b', 'B']));
    if is_vague { Err("say whether it counts bits or bytes, as in 10Gbit/s or 8GB/s") } else { Ok(rate) }
}

pub(crate) fn parse_flops(text: &str) -> Result<f64, &'static str> {
    if lacks_unit(text, LEAST_BARE_FLOPS) {
        return Err("add its unit, as in 26TFLOP/s or 500 GFLOPS");
    }
    let rate = |(number, unit): (f64, String)| {
        scaled(number, without(without(&unit.to_lowercase(), &["/sec", "/s"]), &["flops", "flop"]), 1000.0)
    };
    quantity(text).and_then(rate).ok_or("give a rate such as 26TFLOP/s or 500 GFLOPS")
}

/// A bare number is refused: nobody would guess its unit alike.
pub(crate) fn parse_seconds(text: &str) -> Result<f64, &'static str> {
    let seconds = |(number, unit): (f64, String)| match without(&unit.to_lowercase(), &["ec"]) {
        "s" => Some(number),
        "ms" => Some(number / 1e3),
        "us" | "\u{b5}s" | "\u{3bc}s" => Some(number / 1e6),
        "ns" => Some(number / 1e9),
        _ => None,
    };
    quantity(text).and_then(seconds).ok_or("give a time with its unit, such as 5us or 0.3 ms")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn sizes_read_the_same_however_they_are_spelt() {
        for text in ["8G", "8GB", "8 GiB", " 8gib ", "8Gi", "8192 MB", "8589934592", "8_589_934_592 B", "8\u{a0}GB"] {
            assert_eq!(parse_size(text), Ok(8 << 30), "{text}");
        }
        assert_eq!(parse_size("0.5g"), Ok(1 << 29));
        for text in ["", "G", "-1G", "0", "8 parsecs", "1,5G", "nan", "inf", "1e999", "1 2G"] {
            assert!(parse_size(text).is_err(), "{text}");
        }
    }

    #[test]
    fn rates_and_times_do_too() {
        for text in
            ["8GB/s", "8 gb/s", "8GB/S", "8 GBps", "8e9", "8000 MB / s", "64Gbit/s", "64 gbps", "64Gb/s", "64GBIT/S"]
        {
            assert_eq!(parse_bandwidth(text), Ok(8e9), "{text}");
        }
        assert_eq!(parse_bandwidth("1 GiB/s"), Ok(f64::from(1 << 30)));
        for text in ["26TFLOP/s", "26 tflops", "26T", "26000 GFLOPS/s", "2.6e13", "0.026 PFLOPs"] {
            assert_eq!(parse_flops(text), Ok(26e12), "{text}");
        }
        for text in ["5us", "5 \u{b5}s", "5\u{3bc}s", "5US", "0.005ms", "5000 ns", "5e-6s", "5 usec"] {
            assert_eq!(parse_seconds(text), Ok(5e-6), "{text}");
        }
        assert!(parse_seconds("5").is_err() && parse_seconds("-1ms").is_err() && parse_seconds("5GB").is_err());
        assert!(parse_bandwidth("0GB/s").is_err() && parse_bandwidth("5us").is_err() && parse_flops("5GB/s").is_err());
    }
}
