//! The `pyrosome` command.

mod args;
mod client;
mod commands;
mod config;
mod environment;
mod private;
mod progress;
mod stderr;
mod table;
mod terminal;
mod units;

use args::{Cli, Command};
use clap::Parser;
use commands::{bench, check, doctor, files, instances, key, logs, plan, ps, run, serve, service, status};
use pyrosome_cluster::{answer_cases, list_gpus, measure_device, time_engine};
use std::io::Write;
use std::process::ExitCode;

fn main() -> ExitCode {
    pyrosome_probe::restore_own_name();
    let code = run_command();
    let _ = stderr::Stderr.flush();
    code
}

fn run_command() -> ExitCode {
    let result = match Cli::parse().command {
        Command::Runner => {
            pyrosome_probe::end_with_parent();
            return pyrosome_engine::runner::main();
        }
        Command::Tokenizer { model } => pyrosome_vocab::serve_worker(&model).map_err(Into::into),
        Command::Template => {
            pyrosome_probe::return_freed_memory();
            pyrosome_chat::serve_worker().map_err(Into::into)
        }
        Command::Image => {
            pyrosome_probe::return_freed_memory();
            pyrosome_images::serve_worker().map_err(Into::into)
        }
        Command::Measure { threads, memory, gpu } => {
            measure_device(threads, memory, gpu.as_deref()).map_err(anyhow::Error::msg).and_then(commands::print)
        }
        Command::ListGpus => commands::print(list_gpus()),
        Command::AnswerCases { gpu, cases } => {
            pyrosome_probe::end_with_parent();
            answer_cases(&cases, gpu.as_deref()).map_err(Into::into)
        }
        Command::TimeEngine { gpu, model, engine } => {
            pyrosome_probe::end_with_parent();
            time_engine(&model, &engine, gpu.as_deref()).map_err(anyhow::Error::msg).and_then(commands::print)
        }
        Command::Key(args) => key::main(args),
        Command::Serve(args) => config::complete(&args).and_then(|config| block_on(serve::main(config))),
        Command::Service(args) => block_on(service::main(args)),
        Command::Completions { shell } => commands::print_completions(shell),
        Command::Run(args) => block_on(run::main(args)),
        Command::Bench(args) => block_on(bench::main(args)),
        Command::Status(args) => block_on(status::main(args)),
        Command::Plan(args) => block_on(plan::main(args)),
        Command::Doctor(args) => block_on(doctor::main(args)),
        Command::Check(args) => block_on(check::main(args)),
        Command::Logs(args) => block_on(logs::main(args)),
        Command::Load(args) => block_on(instances::load(args)),
        Command::Pull(args) => block_on(files::pull(args)),
        Command::Models(args) => block_on(files::models(args)),
        Command::List(args) => block_on(commands::list::main(args)),
        Command::Search(args) => block_on(commands::search::main(args)),
        Command::Show(args) => block_on(commands::show::main(args)),
        Command::Rm(args) => block_on(files::remove(args)),
        Command::Ps(args) => block_on(ps::main(args)),
        Command::Unload(args) | Command::Stop(args) => block_on(instances::unload(args)),
    };
    let Err(error) = result else { return ExitCode::SUCCESS };
    // A reader such as `head` has seen enough.
    if error.downcast_ref::<std::io::Error>().is_some_and(|error| error.kind() == std::io::ErrorKind::BrokenPipe) {
        return ExitCode::SUCCESS;
    }
    commands::note(format!("error: {error:#}"));
    ExitCode::FAILURE
}

/// One thread is enough to pass tokens on, and leaves the cores to the runners.
fn block_on(command: impl Future<Output = anyhow::Result<()>>) -> anyhow::Result<()> {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    let result = runtime.block_on(command);
    // Reading the terminal cannot be interrupted, so this does not wait for it.
    runtime.shutdown_timeout(std::time::Duration::from_millis(200));
    result
}
