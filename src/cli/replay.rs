//! `outernet replay`: a batch file in, its transcript or a diff out.

use std::{
    fs,
    io::{self, IsTerminal},
    path::{Path, PathBuf},
    sync::Arc,
};

use bytesize::ByteSize;
use tokio::runtime::Builder;
use tracing::level_filters::LevelFilter;

use super::{
    Failure, block_on,
    early_output::EarlyOutput,
    log::{self, LogFormat},
    output::{self, Progress},
};
use crate::{
    Batch, Network, ReplayError,
    lab::recording::{Recording, Replayed},
    replay::{Comparison, Format, Mode, Place, Playback, compare},
    text::{Source, counted, describe, for_terminal},
    view::Sequence,
};

const STANDARD_INPUT: &str = "-";

#[derive(clap::Args)]
pub(super) struct Replay {
    /// A batch file, or with --network a recording [default: standard input]
    file: Option<PathBuf>,
    /// Compare the transcript with this file (- for standard input), and print a diff in its place
    #[arg(long, value_name = "FILE")]
    expect: Option<PathBuf>,
    /// Use the same engine with no sockets
    #[arg(long)]
    offline: bool,
    /// The file's format [default: found from its content]
    #[arg(long, value_enum)]
    format: Option<Format>,
    /// Play a recording of `up --record` again, on this network file
    #[arg(long, value_name = "FILE", conflicts_with_all = ["expect", "offline", "format"])]
    network: Option<PathBuf>,
    /// Also draw the transcript as a sequence diagram
    #[arg(long, value_name = "OUT.svg")]
    diagram: Option<PathBuf>,
}

impl Replay {
    pub(super) fn run(self) -> Result<(), Failure> {
        self.protect_inputs()?;
        let file = self.file.as_deref().unwrap_or(Path::new(STANDARD_INPUT));
        if let Some(network) = &self.network {
            return self.replay_recording(file, network);
        }
        let expect = self.expect.as_deref();
        if is_standard_input(file) && expect.is_some_and(is_standard_input) {
            let why =
                "the batch file and --expect cannot both be standard input; name a file for one";
            return Err(Failure::BadInput(why.into()));
        }
        let expected = expect
            .map(|path| read(path, "the expected transcript", Batch::LARGEST_FILE * 4_u64))
            .transpose()?;
        let source = read_batch(file)?;
        if source.bytes().starts_with(b"{\"") {
            return Err(source
                .error(0, "this looks like a recording; name its network with --network FILE")
                .into());
        }
        let batch = Arc::new(Batch::new(source, self.format)?);
        let _log = log::start(LogFormat::Text, LevelFilter::ERROR, false);

        let progress = Progress::new(Some(batch.size() as u64));
        let early = EarlyOutput::default();
        let is_only_written =
            expected.is_none() && self.diagram.is_none() && !io::stdout().is_terminal();
        // Sockets could fail after the file is checked. The other formats have shorter transcripts,
        // and no core to spare for the check.
        if self.offline && is_only_written && batch.format() == Format::Outernet {
            early.start(&batch);
        }
        let on_progress = |offset, transcript: &mut _| {
            progress.reached(offset as u64);
            early.take(transcript);
        };
        let mut playback = Playback::new(&on_progress);
        playback.diagram = self.diagram.is_some().then(Sequence::default);
        let mode = if self.offline { Mode::Offline } else { Mode::Sockets };
        // With only one node at work, a second thread would only add wake-ups.
        let runtime = match (batch.format(), mode) {
            (Format::Mta, Mode::Sockets) => Builder::new_multi_thread(),
            _ => Builder::new_current_thread(),
        };
        block_on(runtime, async {
            batch.play(mode, &mut playback).await.map_err(|error| match error {
                ReplayError::File(error) => error.into(),
                error => Failure::negative(error),
            })
        })?;
        let Playback { mut transcript, note, diagram, .. } = playback;
        drop(progress);
        let written = early.finish(&mut transcript);

        self.draw(diagram)?;
        note.into_iter().for_each(|note| output::note(format_args!("note: {note}")));
        written?;
        match expected {
            Some(expected) => {
                report(compare(batch.format(), &expected, &transcript), &batch, expected.name())
            }
            None if io::stdout().is_terminal() => output::result(for_terminal(&transcript)),
            None => output::result(transcript),
        }
    }

    fn draw(&self, diagram: Option<Sequence>) -> Result<(), Failure> {
        let Some((path, diagram)) = self.diagram.as_ref().zip(diagram) else { return Ok(()) };
        fs::write(path, diagram.svg()).map_err(|error| {
            Failure::BadInput(format!(
                "{}: cannot be written: {}",
                path.display(),
                describe(&error)
            ))
        })
    }

    fn replay_recording(&self, file: &Path, network: &Path) -> Result<(), Failure> {
        let recording = Recording::read(read(file, "a recording", Batch::LARGEST_FILE)?)?;
        let (network, _log) =
            (Network::load(network)?, log::start(LogFormat::Text, LevelFilter::ERROR, false));
        let replay = async {
            recording.replay(network).await.map_err(|error| Failure::negative(describe(&error)))
        };
        let Replayed { replies, difference, notes, diagram } =
            block_on(Builder::new_current_thread(), replay)?;
        self.draw(Some(diagram))?;
        notes.iter().for_each(|note| output::note(format_args!("note: {note}")));
        match difference {
            Some(difference) => Err(Failure::Negative(difference)),
            None if recording.is_empty() => {
                Err(Failure::negative(format_args!("{} has recorded nothing", recording.name())))
            }
            None if replies == 0 => {
                output::result(format!("{} has no reply to compare\n", recording.name()))
            }
            None => output::result(format!(
                "the replay matches {}, in {}\n",
                recording.name(),
                counted(replies, "reply line")
            )),
        }
    }

    fn protect_inputs(&self) -> Result<(), Failure> {
        let Some(output) = self.diagram.as_ref().and_then(|path| path.canonicalize().ok()) else {
            return Ok(());
        };
        match self
            .file
            .iter()
            .chain(&self.expect)
            .chain(&self.network)
            .find(|input| input.canonicalize().is_ok_and(|input| input == output))
        {
            Some(input) => {
                Err(Failure::BadInput(format!("--diagram would overwrite {}", input.display())))
            }
            None => Ok(()),
        }
    }
}

fn is_standard_input(path: &Path) -> bool {
    path == Path::new(STANDARD_INPUT)
}

pub(super) fn read_batch(path: &Path) -> Result<Source, Failure> {
    let source = read(path, "a batch file", Batch::LARGEST_FILE)?;
    // Every batch file starts with a number.
    let text = source.bytes().trim_ascii_start();
    let is_table = |line: &[u8]| line.starts_with(b"[nodes") || line.starts_with(b"nodes.");
    if !text.first().is_some_and(u8::is_ascii_digit)
        && text.split(|&byte| byte == b'\n').any(is_table)
    {
        return Err(Failure::BadInput(format!(
            "{} is a network file, and this needs a batch file; `outernet up` runs a network, and `replay RECORDING --network` plays one again",
            source.name()
        )));
    }
    Ok(source)
}

fn read(path: &Path, what: &str, limit: ByteSize) -> Result<Source, Failure> {
    if !is_standard_input(path) {
        return Ok(Source::open(path, limit)?);
    }
    if io::stdin().is_terminal() {
        output::note(format_args!("note: reading {what} from the keyboard; end it with Ctrl-D"));
    }
    Ok(Source::read("standard input", io::stdin(), limit)?)
}

fn report(comparison: Comparison, batch: &Batch, expected: &str) -> Result<(), Failure> {
    match comparison {
        Comparison::Same => {}
        Comparison::SameButForLastMark => {
            output::note(format_args!(
                "note: {expected} lacks the last #-1, as the statement's sample does"
            ));
        }
        Comparison::Differs(offset, diff) => {
            output::result(if output::takes_colour(&io::stdout()) {
                coloured(&diff)
            } else {
                diff
            })?;
            let place = match batch.place_of(offset) {
                Some(Place { case, line }) => format!("first in case {case}, at input line {line}"),
                None => "which goes on after the last case".into(),
            };
            return Err(Failure::negative(format_args!(
                "the transcript differs from {expected}, {place}"
            )));
        }
    }
    output::result(format!("the transcript matches {expected}\n"))
}

fn coloured(diff: &str) -> String {
    let paint = |line: &str| match line.as_bytes().first() {
        Some(b'-') => format!("\x1b[31m{line}\x1b[0m\n"),
        Some(b'+') => format!("\x1b[32m{line}\x1b[0m\n"),
        _ => format!("{line}\n"),
    };
    diff.lines().map(paint).collect()
}
