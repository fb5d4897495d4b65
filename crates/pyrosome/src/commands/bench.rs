use crate::args::BenchArgs;
use crate::private::with_instance;
use anyhow::{Result, ensure};
use pyrosome_api::{BenchRequest, BenchResult};
use serde_json::json;

pub async fn main(args: BenchArgs) -> Result<()> {
    if args.target.model.trim().eq_ignore_ascii_case("comm") {
        return super::bench_comm::main(args).await;
    }
    ensure!(args.tokens.is_none(), "--tokens is for `bench comm`; a model takes --prompt-tokens and --max-tokens");
    ensure!(args.target.placement.options().draft.is_none(), "`bench` never speculates; time --draft with `run`");
    with_instance(&args.target, async |client, instance| {
        let mut request = BenchRequest::default();
        (request.model, request.prompt_tokens, request.decode_tokens) =
            (instance.model.clone(), args.prompt_tokens.unwrap_or(128), args.max_tokens.unwrap_or(32));
        (request.depth, request.streams) = (args.depth.unwrap_or(0), args.streams);
        let mut runs: Vec<BenchResult> = Vec::new();
        for _ in 0..=args.repeats.unwrap_or(5) {
            runs.push(client.post("v1/cluster/bench", &request).await?);
        }
        // The first run only warms up.
        let runs = &runs[1..];
        let prefill = Spread::of(runs.iter().map(|run| run.prefill_tokens_per_s));
        let decode = Spread::of(runs.iter().map(|run| run.decode_tokens_per_s));
        let (prompt_tokens, decode_tokens) = (request.prompt_tokens, request.decode_tokens);
        let streams = args.streams.unwrap_or(1);
        super::print(if args.json {
            serde_json::to_string_pretty(&json!({
                "prefill_tokens_per_s": prefill.median, "decode_tokens_per_s": decode.median,
                "prompt_tokens": prompt_tokens, "decode_tokens": decode_tokens, "streams": streams,
                "runs": runs, "instance": instance,
            }))?
        } else {
            let instance = super::status::describe(&instance);
            let each = if streams > 1 { format!("{streams} x ") } else { String::new() };
            format!(
                "{instance}\nprefill of {each}{prompt_tokens}: {prefill}\ndecode of {each}{decode_tokens}: {decode}"
            )
        })
    })
    .await
}

struct Spread {
    least: f64,
    median: f64,
    most: f64,
}

impl Spread {
    /// There must be at least one speed.
    fn of(speeds: impl Iterator<Item = f64>) -> Self {
        let mut speeds: Vec<f64> = speeds.collect();
        speeds.sort_by(f64::total_cmp);
        let last = speeds.len() - 1;
        Self { least: speeds[0], median: speeds[last / 2].midpoint(speeds[last.div_ceil(2)]), most: speeds[last] }
    }
}

impl std::fmt::Display for Spread {
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(formatter, "{:.1} tokens/s ({:.1} to {:.1})", self.median, self.least, self.most)
    }
}
