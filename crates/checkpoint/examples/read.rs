//! Times reading and converting one rank's slices: `read MODEL [RANKS]`. A second run finds the files in memory.

use pyrosome_checkpoint::{Checkpoint, Layout};
use std::error::Error;
use std::time::Instant;

fn main() -> Result<(), Box<dyn Error>> {
    let mut arguments = std::env::args().skip(1);
    let path = arguments.next().ok_or("usage: read MODEL [RANKS]")?;
    let ranks: u8 = arguments.next().map_or(Ok(1), |ranks| ranks.parse())?;
    let start = Instant::now();
    let checkpoint = Checkpoint::open(path.as_ref(), None)?;
    let (model, opened, mut bytes) = (checkpoint.model(), start.elapsed(), 0);
    for (weight, slice) in Layout::tensor(model, &vec![1; ranks.into()]).slices(model, 0).ok_or("no such rank")? {
        checkpoint.read(weight, &slice, |piece| bytes += std::hint::black_box(piece).len())?;
    }
    let (gigabytes, seconds) = (bytes as f64 / 1e9, (start.elapsed() - opened).as_secs_f64());
    println!("headers in {opened:.1?}, then {gigabytes:.2} GB at {:.2} GB/s", gigabytes / seconds);
    Ok(())
}
