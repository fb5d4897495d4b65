//! A GPU's paths, on a simulated one. `scripts/test-vulkan` runs them on a real back end.

use super::*;
use std::ops::Range;

type SeatOf = fn(usize) -> Seat;

fn gpu(lacks: &'static [&'static str], ram_expert_layers: Range<usize>) -> Seat {
    Seat::new(Device::simulated_gpu(lacks).unwrap(), ram_expert_layers)
}

#[test]
fn ranks_on_gpus_match_with_experts_anywhere_and_beside_cpus() {
    let seatings: [(&str, SeatOf); 3] = [
        ("all on the GPU", |_| gpu(&[], 0..0)),
        ("some experts in RAM", |rank| gpu(&[], 0..rank + 1)),
        ("beside a CPU", |rank| if rank == 0 { gpu(&[], 0..0) } else { Seat::open(None, 1).unwrap() }),
    ];
    let all_splits = [SPLITS[0], SPLITS[1], ("expert", Layout::expert)];
    for (model, splits) in [("llama-9x3", &all_splits[..2]), ("granite", &all_splits)] {
        let expected = reference(model);
        for (seating, seat) in seatings {
            for &(split, divide) in splits {
                let error = Trial { seat, ..Trial::new(tiny(model), None, divide, &[1, 1]) }.error(&expected);
                assert!(error < TOLERANCE, "{model}, {seating}, {split}: {error}");
            }
        }
    }
}

#[test]
fn operations_that_a_gpu_lacks_give_the_same_numbers() {
    let lacking: [SeatOf; 2] = [
        |_| gpu(&["FLASH_ATTN_EXT", "ARGSORT", "GLU"], 0..0),
        |_| gpu(&["SET_ROWS", "ROPE", "GET_ROWS", "MUL_MAT_ID", "ADD"], 0..0),
    ];
    for seat in lacking {
        let trial = Trial { seat, ..Trial::new(tiny("granite"), None, Layout::tensor, &[1]) };
        assert!(trial.error(&reference("granite")) < TOLERANCE);
    }
}
