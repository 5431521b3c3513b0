//! `outernet test`: somebody else's program or server, against the engine.

use std::{
    ffi::OsString,
    fs, io,
    path::{Path, PathBuf},
    time::Duration,
};

use serde_json::json;

use super::{Failure, output, signals::Signals, test_report as report};
use crate::{
    Network,
    lab::tester::{Outcome, Place, Settings, Trial, test_program, test_server},
    replay::Format,
    text::{describe, parse_duration},
};

#[derive(clap::Args)]
#[command(
    override_usage = "outernet test [OPTIONS] -- <PROGRAM>...\n       outernet test [OPTIONS] <FILE> --node <NAME> [-- <PROGRAM>...]"
)]
pub(super) struct Test {
    /// A network file, for testing a server
    #[arg(required_unless_present = "program", conflicts_with = "format")]
    file: Option<PathBuf>,
    /// The node of the file whose place the server takes
    #[arg(long, value_name = "NAME", requires = "file")]
    node: Option<String>,
    /// The problem that the program solves [default: outernet]
    #[arg(long, value_enum)]
    format: Option<Format>,
    /// Fixes the random cases
    #[arg(long, value_name = "N", default_value_t = 1)]
    seed: u64,
    /// The number of random cases
    #[arg(long, value_name = "N", default_value_t = 100)]
    cases: usize,
    /// The longest wait for one run of a program, or for one command of a server
    #[arg(long, value_name = "TIME", default_value = "5s", value_parser = parse_duration)]
    timeout: Duration,
    /// Go on after a failure, and give a score
    #[arg(long)]
    all: bool,
    /// Print one JSON object
    #[arg(long)]
    json: bool,
    /// Also write the result of each rule to this file, as JUnit's XML
    #[arg(long, value_name = "FILE")]
    junit: Option<PathBuf>,
    /// Only print the node's table, as a server gets it on standard input
    #[arg(long, requires = "node", conflicts_with_all = ["program", "json", "junit", "all"])]
    table: bool,
    /// A contest solution, or with FILE a server to start, and its arguments
    #[arg(last = true, value_name = "PROGRAM")]
    program: Vec<OsString>,
}

impl Test {
    pub(super) async fn run(self) -> Result<(), Failure> {
        if let Some(file) = self.file.as_ref().filter(|_| self.table) {
            return output::result(self.place(file)?.table());
        }
        // A program that hangs is in a group of its own, and must not outlive this.
        let signals = Signals::catch()?;
        let outcome = tokio::select! {
            outcome = self.test() => outcome,
            () = signals.stop() => Err(Failure::negative("stopped before the end")),
        };
        let found = outcome.as_ref().map_err(|failure| failure.message().unwrap_or_default());
        match (found, self.json) {
            (Ok(outcome), false) => output::result(report::in_words(outcome, self.seed, self.all)),
            (Ok(outcome), true) => {
                output::result(output::json_line(&report::to_json(outcome, self.seed)))
            }
            (Err(why), true) => {
                output::result(output::json_line(&json!({ "ok": false, "error": why })))
            }
            (Err(_), false) => Ok(()),
        }?;
        if let Some(path) = &self.junit {
            fs::write(path, report::to_junit(found)).map_err(|error| {
                Failure::BadInput(format!(
                    "{}: cannot be written: {}",
                    path.display(),
                    describe(&error)
                ))
            })?;
        }
        if outcome?.is_ok() { Ok(()) } else { Err(Failure::Reported) }
    }

    fn place(&self, file: &Path) -> Result<Place, Failure> {
        let advice = "to test a program, put `--` before it; to test a server, add --node NAME";
        let node = self.node.as_ref().ok_or_else(|| Failure::BadInput(advice.into()))?;
        let network = Network::load(file)?;
        Ok(Place::of(&network, network.node(node)?)?)
    }

    async fn test(&self) -> Result<Outcome, Failure> {
        let timeout = self.timeout.min(Duration::from_secs(24 * 3600));
        let settings =
            Settings { seed: self.seed, cases: self.cases, timeout, tries_all: self.all };
        let tried = |trial: &Trial| {
            if !self.json {
                _ = output::result(report::line(trial));
            }
        };
        let outcome = match &self.file {
            Some(file) => test_server(self.place(file)?, &self.program, settings, tried).await,
            None => {
                test_program(
                    self.format.unwrap_or(Format::Outernet),
                    &self.program,
                    settings,
                    tried,
                )
                .await
            }
        };
        outcome.map_err(|error| match self.program.first() {
            Some(program) if error.kind() != io::ErrorKind::Other => {
                Failure::BadInput(format!("cannot run {}: {}", program.display(), describe(&error)))
            }
            _ => error.into(),
        })
    }
}
