//! Alone in its process, since it counts what the process holds.
#![cfg(target_os = "linux")]

mod common;

use std::sync::Mutex;
use std::time::Duration;
use std::{fs, thread};

use common::moe::{Layer, decode, encode};
use common::table::Table;
use common::{random, run_with, transports};
use pyrosome_comm::Group;
use pyrosome_comm::ep::fp8::{self, Scale};
use pyrosome_comm::ep::{self, Element, Layout, Placement, Routing, Rows, RowsMut, Sum, Weights};

const TOKENS: usize = 4096;
const HIDDEN: usize = 7168;
const TOP_K: usize = 8;
const EXPERTS: usize = 16;
const SLOTS: usize = EXPERTS * TOKENS;

fn descriptors_and_segments() -> (usize, usize) {
    let maps = fs::read_to_string("/proc/self/maps").unwrap();
    (fs::read_dir("/proc/self/fd").unwrap().count(), maps.lines().filter(|line| line.contains("/dev/shm/")).count())
}

#[test]
fn nothing_is_left_behind() {
    let before = descriptors_and_segments();
    groups_come_and_go_in_any_order();
    assert_eq!(descriptors_and_segments(), before);

    let ranks = [0, 1].map(|rank| Mutex::new(FullSize::new(rank)));
    for (transport, is_fp8) in transports().into_iter().flat_map(|transport| [(transport, false), (transport, true)]) {
        run_with(
            2,
            |config| config.transport = Some(transport),
            |mut group| {
                let mut rank = ranks[group.rank()].lock().unwrap();
                rank.round_trip(&mut group, Layout::Tokens, is_fp8);
                rank.round_trip(&mut group, Layout::Slots { max_tokens: TOKENS }, is_fp8);
            },
        );
        assert_eq!(descriptors_and_segments(), before);
    }
}

fn groups_come_and_go_in_any_order() {
    let table = Table { rows: vec![vec![4; 3]], row_bytes: 16 };
    for round in 0..200 {
        run_with(
            3,
            |config| config.transport = Some(transports()[round % 2]),
            |mut group| {
                let mut delays = random(round * 3 + group.rank()).map(|draw| Duration::from_micros(draw % 2000));
                let mut values = [1.0; 100];
                thread::sleep(delays.next().unwrap());
                let engram = table.create(&mut group);
                assert_eq!(table.fetch(&engram, &mut group, &[0, 5, 11]).unwrap(), table.expected(0, &[0, 5, 11]));
                group.all().all_reduce(&mut values).unwrap();
                assert_eq!(values, [3.0; 100]);
                Layer::in_every_layout(&[2, 0, 5])[round % 3].verify(&mut group, &[]);
                thread::sleep(delays.next().unwrap());
                if (round + group.rank()) % 2 == 0 {
                    drop(group);
                }
            },
        );
    }
}

/// One rank's memory for DeepEP's own test shape, kept from round to round because fresh pages are slow.
struct FullSize {
    input: Vec<u8>,
    doubled: Vec<u8>,
    received: Vec<u8>,
    codes: Vec<u8>,
    output: Vec<u8>,
}

impl FullSize {
    fn new(rank: usize) -> Self {
        // FP8 holds these exactly under any scale that is a power of two. The period is prime, so rows differ.
        let values: Vec<_> = random(rank).take(10_007).map(|bits| (bits % 15 + 1) as f32).collect();
        let tiled = |values: &[f32]| {
            let mut bytes = encode(Element::Bf16, values).repeat(TOKENS * HIDDEN / values.len() + 1);
            bytes.truncate(2 * TOKENS * HIDDEN);
            bytes
        };
        let doubled = tiled(&Vec::from_iter(values.iter().map(|value| 2.0 * value)));
        let (received, codes) = (vec![0; 2 * SLOTS * HIDDEN], vec![0; SLOTS * HIDDEN]);
        Self { input: tiled(&values), output: doubled.clone(), doubled, received, codes }
    }

    /// The experts change nothing, and every token has four on each rank.
    fn round_trip(&mut self, group: &mut Group, layout: Layout, is_fp8: bool) {
        let experts: Vec<_> = (0..TOKENS * TOP_K).map(|pair| ((pair / TOP_K + 2 * pair) % EXPERTS) as i32).collect();
        let placement = &Placement::even(EXPERTS, 2).unwrap();
        let routing = Routing { placement, experts: &experts, weights: None, top_k: TOP_K, layout };
        let handle = if is_fp8 {
            let (scale, scale_bytes) = (Scale::Ue8m0, Scale::Ue8m0.row_bytes(HIDDEN));
            let (data, mut scales) = (&mut self.output[..TOKENS * HIDDEN], vec![0; TOKENS * scale_bytes]);
            fp8::quantize(&self.input, Element::Bf16, HIDDEN, scale, data, &mut scales).unwrap();
            let dispatch =
                ep::dispatch(group, &routing, Rows { data, row_bytes: HIDDEN, scales: &scales, scale_bytes });
            let mut scales = vec![0; SLOTS * scale_bytes];
            let out = RowsMut { scales: &mut scales, ..RowsMut::plain(&mut self.codes) };
            let handle = dispatch.unwrap().receive(group, out).unwrap();
            let filled: Vec<_> = match layout {
                Layout::Tokens => (0..handle.rows()).collect(),
                _ => handle.slot_rows().iter().filter_map(|&row| row.try_into().ok()).collect(),
            };
            for row in filled {
                let (codes, scales) =
                    (&self.codes[row * HIDDEN..][..HIDDEN], &scales[row * scale_bytes..][..scale_bytes]);
                let out = &mut self.received[2 * row * HIDDEN..][..2 * HIDDEN];
                fp8::dequantize(codes, scales, scale, HIDDEN, Element::Bf16, out).unwrap();
            }
            handle
        } else {
            let dispatch = ep::dispatch(group, &routing, Rows::plain(&self.input, 2 * HIDDEN)).unwrap();
            dispatch.receive(group, RowsMut::plain(&mut self.received)).unwrap()
        };
        let quarters = vec![0.25; experts.len()];
        let weights = if layout == Layout::Tokens { Weights::None } else { Weights::Given(&quarters) };
        self.output.fill(0);
        let combine = ep::combine(group, &handle, Sum { weights, ..Sum::new(Element::Bf16, HIDDEN) }, &self.received);
        combine.unwrap().receive(group, &[], &mut self.output).unwrap();
        assert!(self.output == self.doubled, "{layout:?} starts with {:?}", decode(Element::Bf16, &self.output[..16]));
        // So that the next round cannot pass on this one's rows.
        self.received.chunks_mut(2 * HIDDEN).filter(|row| row[1] != 0).for_each(|row| row[1] = 0);
    }
}
