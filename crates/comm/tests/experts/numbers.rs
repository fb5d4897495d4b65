//! The casts and sums against their definitions.

use pyrosome_comm::Group;
use pyrosome_comm::ep::fp8::{self, Scale};
use pyrosome_comm::ep::{self, Element, Layout, Placement, Routing, Rows, RowsMut, Sum, Weights};

use crate::common::moe::{decode, encode};
use crate::common::{floats, random};

/// The magnitude of an E4M3 code, from the format's definition.
fn magnitude(code: u8) -> f64 {
    let (exponent, fraction) = (i32::from(code >> 3 & 15), f64::from(code & 7) / 8.0);
    if exponent == 0 { fraction * 2_f64.powi(-6) } else { (1.0 + fraction) * 2_f64.powi(exponent - 7) }
}

/// The nearest finite code by search, the even one of two.
fn nearest(value: f32) -> u8 {
    let distance = |code: u8| ((magnitude(code) - f64::from(value.abs())).abs(), code & 1);
    let code = (0..0x7f).min_by(|&a, &b| distance(a).partial_cmp(&distance(b)).unwrap()).unwrap();
    code | u8::from(value.is_sign_negative()) << 7
}

fn quantize(values: &[f32], element: Element, hidden: usize, scale: Scale) -> (Vec<u8>, Vec<u8>) {
    let (mut data, mut scales) =
        (vec![0xaa; values.len()], vec![0xaa; values.len() / hidden * scale.row_bytes(hidden)]);
    fp8::quantize(&encode(element, values), element, hidden, scale, &mut data, &mut scales).unwrap();
    (data, scales)
}

#[test]
fn every_bf16_in_range_and_both_neighbours_of_every_tie_get_the_nearest_code() {
    let bf16 = (0..=u16::MAX).map(|bits| half::bf16::from_bits(bits).to_f32()).filter(|value| value.abs() <= 448.0);
    let ties = (0..0x7e).map(|code| ((magnitude(code) + magnitude(code + 1)) / 2.0) as f32);
    let near_ties = ties.flat_map(|tie| [tie.next_down(), tie.next_up()]);
    for (element, values) in [(Element::Bf16, bf16.collect::<Vec<_>>()), (Element::F32, near_ties.collect())] {
        // The 448 beside each value makes its scale 1.
        let rows: Vec<_> = values.iter().flat_map(|&value| [value, 448.0]).collect();
        let (codes, _) = quantize(&rows, element, 2, Scale::Exact);
        values
            .iter()
            .zip(codes.chunks(2))
            .for_each(|(&value, codes)| assert_eq!(codes, [nearest(value), 0x7e], "{value}"));
    }
}

#[test]
fn every_code_is_read_back_as_its_value() {
    for element in [Element::F32, Element::Bf16] {
        let mut out = vec![0; 256 * element.bytes()];
        fp8::dequantize(&Vec::from_iter(0..=255), &[128, 126, 0, 0], Scale::Ue8m0, 256, element, &mut out).unwrap();
        for (code, value) in (0..=255).zip(decode(element, &out)) {
            let expected = magnitude(code) as f32 * if code < 128 { 2.0 } else { -0.5 };
            assert!(if code & 0x7f == 0x7f { value.is_nan() } else { value == expected }, "{code}: {value}");
        }
    }
}

#[test]
fn each_group_has_the_scale_that_deepep_gives_it() {
    for hidden in [1, 96, 128, 300, 2880] {
        let mut values = floats(hidden, 3 * hidden);
        values[..hidden].fill(0.0);
        let [exact, power, exponent] =
            [Scale::Exact, Scale::PowerOfTwo, Scale::Ue8m0].map(|scale| quantize(&values, Element::F32, hidden, scale));
        assert_eq!(power.0, exponent.0);
        let groups = values.chunks(hidden).flat_map(|row| row.chunks(128));
        let exponents = exponent.1.chunks(Scale::Ue8m0.row_bytes(hidden)).flat_map(|row| &row[..hidden.div_ceil(128)]);
        let mut codes = exact.0.iter().zip(&power.0);
        for (index, (group, &exponent)) in groups.zip(exponents).enumerate() {
            let largest = group.iter().fold(1e-4_f32, |largest, value| largest.max(value.abs()));
            let raised = f64::from(largest / 448.0).log2().ceil().exp2() as f32;
            assert_eq!(
                [&exact, &power].map(|(_, scales)| decode(Element::F32, scales)[index]),
                [largest / 448.0, raised]
            );
            assert_eq!(2_f32.powi(i32::from(exponent) - 127), raised);
            for (value, codes) in group.iter().zip(&mut codes) {
                assert_eq!(codes, (&nearest(value * (448.0 / largest)), &nearest(value / raised)));
            }
        }
    }
}

#[test]
fn a_value_that_is_not_finite_spoils_only_itself() {
    let (codes, scales) =
        quantize(&[f32::NAN, f32::INFINITY, f32::NEG_INFINITY, 896.0, -2.0], Element::Bf16, 5, Scale::Exact);
    assert_eq!((&codes[3..], decode(Element::F32, &scales)), (&[0x7e, 0xb8][..], vec![2.0]));
    assert!(codes[..3].iter().all(|code| code & 0x7f == 0x7f));
    assert!(fp8::quantize(&[0; 6], Element::F32, 1, Scale::Exact, &mut [0], &mut [0; 4]).is_err());
    assert!(fp8::quantize(&[0; 4], Element::F32, 1, Scale::Exact, &mut [0], &mut [0; 3]).is_err());
    assert!(fp8::dequantize(&[], &[], Scale::Exact, 0, Element::F32, &mut []).is_err());
}

#[test]
fn sums_have_the_bits_of_plain_f32_arithmetic_at_every_length() {
    let (group, placement) = (&mut Group::solo(), &Placement::even(4, 1).unwrap());
    let routing = Routing {
        placement,
        experts: &[0, 1, 2, 3],
        weights: None,
        top_k: 4,
        layout: Layout::Expanded { alignment: 1 },
    };
    let handle = ep::dispatch(group, &routing, Rows::plain(&[0], 1))
        .unwrap()
        .receive(group, RowsMut::plain(&mut [0; 4]))
        .unwrap();
    for (hidden, element) in (1..200).flat_map(|hidden| [(hidden, Element::F32), (hidden, Element::Bf16)]) {
        let mut values = floats(hidden, 4 * hidden);
        for (bits, special) in random(hidden).zip([f32::NAN, f32::INFINITY, f32::MAX, 1e-40]) {
            values[bits as usize % (3 * hidden)] = special;
        }
        values[3 * hidden..].fill(f32::NAN);
        // At an odd address.
        let rows = [&[0][..], &encode(element, &values)].concat();
        let (values, weights) = (decode(element, &rows[1..]), [0.3, 1.0, -1.7, 0.0]);
        let sum = Sum { weights: Weights::Given(&weights), ..Sum::new(element, hidden) };
        let mut out = vec![0; hidden * element.bytes()];
        ep::combine(group, &handle, sum, &rows[1..]).unwrap().receive(group, &[], &mut out).unwrap();

        let plain = |column| (0..3).fold(0.0, |sum, row| sum + weights[row] * values[row * hidden + column]);
        let expected = decode(element, &encode(element, &Vec::from_iter((0..hidden).map(plain))));
        for (found, expected) in decode(element, &out).into_iter().zip(expected) {
            assert!(found == expected || found.is_nan() && expected.is_nan(), "{found}, not {expected}");
        }
    }
}
