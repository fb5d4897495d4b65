//! Tells a model from the stand-in that `scripts/setup-peers` writes where the hub refuses it.

use std::io::Write;
use std::path::Path;

/// For a check that needs the model's own weights or tokenizer. Skipping it shows even where output is captured.
pub fn is_trained(checkpoint: &Path) -> bool {
    let is_stand_in = checkpoint.join("STAND-IN").exists();
    if is_stand_in {
        let (thread, model) = (std::thread::current(), checkpoint.display());
        let test = thread.name().unwrap_or("a test");
        let _ = writeln!(std::io::stderr(), "skipped in {test}: what needs the real {model}");
    }
    !is_stand_in
}
