//! A contest solution: a batch file on standard input, and its transcript on standard output.

use std::{ffi::OsString, io, marker::PhantomData, process::Stdio, time::Duration};

use fastrand::Rng;
use rustix::process::{Pid, Signal, kill_process_group};
use tokio::{
    io::{AsyncRead, AsyncReadExt, AsyncWriteExt},
    process::Command,
    time::timeout,
};

use super::{
    Counterexample, Outcome, Settings, Shrink, Subject, Symptom, mta, outernet, portal, removals,
    replacements, test,
};
use crate::{
    Batch,
    app::ended_in_words,
    replay::{Format, Place, first_difference, line_start},
    text::Source,
};

/// Output beyond the right transcript's size by this much is a flood.
const FLOOD: usize = 1 << 20;
/// So much of the end of standard error is kept.
const STDERR: usize = 2000;

/// One case of a batch format.
pub(super) trait Scenario: Shrink {
    const FORMAT: Format;

    /// Each is a whole file.
    fn rules() -> Vec<(&'static str, Vec<Self>)>;
    fn random(random: &mut Rng) -> Self;
    fn write_file(cases: &[Self]) -> String;
}

impl<S: Scenario> Shrink for Vec<S> {
    fn smaller(&self) -> impl Iterator<Item = Self> {
        removals(self, 1).chain(replacements(self, S::smaller))
    }
}

/// `passed` is told of each rule that holds. The error says that `command` cannot be started.
pub(crate) async fn test_program(
    format: Format,
    command: &[OsString],
    settings: Settings,
    passed: impl FnMut(&str),
) -> io::Result<Outcome> {
    match format {
        Format::Outernet => {
            test(&mut Program::<outernet::Case>(command, PhantomData), settings, passed).await
        }
        Format::Mta => {
            test(&mut Program::<mta::Case>(command, PhantomData), settings, passed).await
        }
        Format::Portal => {
            test(&mut Program::<portal::Case>(command, PhantomData), settings, passed).await
        }
    }
}

struct Program<'a, S>(&'a [OsString], PhantomData<S>);

/// Dropping it kills a program with all that it has started.
struct Group(Option<Pid>);

impl Drop for Group {
    fn drop(&mut self) {
        self.0.inspect(|&group| _ = kill_process_group(group, Signal::KILL));
    }
}

impl<S: Scenario> Subject for Program<'_, S> {
    type Case = Vec<S>;

    fn rules(&self) -> Vec<(&'static str, Vec<S>)> {
        S::rules()
    }

    fn random(&self, random: &mut Rng) -> Vec<S> {
        (0..random.usize(1..=3)).map(|_| S::random(random)).collect()
    }

    async fn run(&mut self, cases: &Vec<S>, limit: Duration) -> io::Result<Option<Counterexample>> {
        let sent = S::write_file(cases).into_bytes();
        let batch = Source::new("the case", sent.clone())
            .and_then(|source| Batch::new(source, Some(S::FORMAT)));
        let batch = batch.map_err(io::Error::other)?;
        let expected = batch.replay_offline().map_err(io::Error::other)?;
        let (mut got, mut stderr) = (Vec::new(), Vec::new());
        let ran =
            timeout(limit, self.execute(&sent, expected.len() + FLOOD, &mut got, &mut stderr))
                .await;
        let hang =
            || Some((Symptom::Hang, format!("the program was still running after {limit:.1?}")));
        let wrong = || {
            let line = first_difference(S::FORMAT, &got, &expected)?;
            let place = batch.place_of(line_start(&expected, line));
            let cause =
                place.map(|Place { line, .. }| format!(", which comes of input line {line}"));
            Some((
                Symptom::WrongOutput,
                format!(
                    "the output differs first in its line {}{}",
                    line + 1,
                    cause.unwrap_or_default()
                ),
            ))
        };
        let failure = match ran {
            Ok(ended) => ended?.or_else(wrong),
            Err(_) => hang(),
        };
        Ok(failure.map(|(symptom, detail)| Counterexample {
            symptom,
            detail,
            sent,
            expected,
            got,
            stderr,
        }))
    }
}

impl<S> Program<'_, S> {
    /// `None` if it has exited with 0.
    async fn execute(
        &self,
        input: &[u8],
        most: usize,
        output: &mut Vec<u8>,
        errors: &mut Vec<u8>,
    ) -> io::Result<Option<(Symptom, String)>> {
        let (program, arguments) = self.0.split_first().ok_or(io::ErrorKind::NotFound)?;
        let mut command = Command::new(program);
        command
            .args(arguments)
            .process_group(0)
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .stderr(Stdio::piped());
        let mut child = command.spawn()?;
        let group = Group(child.id().and_then(|id| Pid::from_raw(id.try_into().ok()?)));
        let pipes = (child.stdin.take(), child.stdout.take(), child.stderr.take());
        let (Some(mut stdin), Some(stdout), Some(stderr)) = pipes else {
            unreachable!("all three are piped")
        };
        let feeding = async move {
            // A program need not read its input to the end.
            _ = stdin.write_all(input).await;
            Ok(())
        };
        let reading = async {
            _ = stdout.take(most as u64 + 1).read_to_end(output).await;
            if output.len() > most { Err("standard output") } else { Ok(()) }
        };
        let running = async {
            let status = child.wait().await;
            // What it has left behind would hold the pipes open.
            drop(group);
            Ok(status)
        };
        let status = match tokio::try_join!(running, feeding, reading, keep_end(stderr, errors)) {
            Ok((status, ..)) => status?,
            Err(stream) => {
                return Ok(Some((
                    Symptom::Flood,
                    format!("the program wrote far too much to {stream}"),
                )));
            }
        };
        Ok((!status.success())
            .then(|| (Symptom::Crash, format!("the program {}", ended_in_words(status)))))
    }
}

async fn keep_end(
    mut stream: impl AsyncRead + Unpin,
    end: &mut Vec<u8>,
) -> Result<(), &'static str> {
    let (mut buffer, mut total) = (vec![0; 64 * 1024], 0);
    while let Ok(length @ 1..) = stream.read(&mut buffer).await {
        end.extend_from_slice(&buffer[..length]);
        end.drain(..end.len().saturating_sub(STDERR));
        total += length;
        // A program may well trace every step of a large case there.
        if total > 64 * FLOOD {
            return Err("standard error");
        }
    }
    Ok(())
}
