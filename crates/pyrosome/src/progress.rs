//! Downloads as they are shown on standard error: a line for each node.

use crate::commands::note;
use anyhow::Result;
use indicatif::{ProgressBar, ProgressStyle};
use pyrosome_cluster::{DownloadState, DownloadStatus};
use std::collections::BTreeMap;
use std::time::Duration;

const INTERVAL: Duration = Duration::from_millis(250);
const BAR_CELLS: u64 = 20;

/// Waits for `work`, and shows what `downloads` lists of the model meanwhile. It fails if that does.
pub async fn show<T>(
    doing: &str,
    model: &str,
    work: impl Future<Output = Result<T>>,
    downloads: impl AsyncFn() -> Result<Vec<DownloadStatus>>,
) -> Result<T> {
    let bar = ProgressBar::no_length().with_style(ProgressStyle::with_template("{spinner} {msg}")?);
    let watch = async {
        let mut logged = BTreeMap::new();
        loop {
            tokio::time::sleep(INTERVAL).await;
            let mut downloads = downloads().await?;
            downloads.retain(|one| one.model.eq_ignore_ascii_case(model) && one.state != DownloadState::Failed);
            let rows: String = downloads.iter().map(|one| format!("\n  {} {}: {one}", cells(one), one.node)).collect();
            bar.set_message(format!("{doing} {model}{rows}"));
            bar.tick();
            // Without a terminal there is no bar, so a line marks every tenth.
            for one in downloads.iter().filter(|one| bar.is_hidden() && one.done_bytes > 0) {
                let tenths = (10 * one.done_bytes).checked_div(one.total_bytes);
                if logged.insert((one.node.clone(), one.state, one.shard), tenths) != Some(tenths) {
                    let verb = if one.state == DownloadState::Checking { "Checking" } else { "Downloading" };
                    note(format!("{verb} {model}: {one} (on {})", one.node));
                }
            }
        }
    };
    let result = tokio::select! {
        biased;
        result = work => result,
        lost = watch => lost,
    };
    bar.finish_and_clear();
    result
}

fn cells(download: &DownloadStatus) -> String {
    let done = (BAR_CELLS * download.done_bytes).checked_div(download.total_bytes).unwrap_or(0);
    (0..BAR_CELLS).map(|cell| if cell < done { '█' } else { '░' }).collect()
}
