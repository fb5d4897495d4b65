use crate::args::LogsArgs;
use anyhow::Result;

pub async fn main(args: LogsArgs) -> Result<()> {
    let log = args.node.client()?.logs(args.name.as_deref()).await?;
    if args.json {
        return super::print(serde_json::to_string_pretty(&log)?);
    }
    log["lines"].as_array().into_iter().flatten().filter_map(|line| line.as_str()).try_for_each(super::print)
}
