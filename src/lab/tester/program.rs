//! A contest solution: a batch file on standard input, and its transcript on standard output.

use std::{ffi::OsString, io, marker::PhantomData, process::Stdio, time::Duration};

use fastrand::Rng;
use rustix::process::{Pid, Signal, kill_process_group};
use tokio::{
    io::{AsyncRead, AsyncReadExt, AsyncWriteExt},
    process::{Child, Command},
    time::timeout,
};

use super::{
    Counterexample, Outcome, Settings, Shrink, Subject, Symptom, Trial, Verdict,
    diagnosis::{place_of_difference, slip},
    mta, outernet, portal, removals, replacements, test,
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
pub(super) const STDERR: usize = 2000;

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

/// `tried` is told of each rule. The error says that `command` cannot be started.
pub(crate) async fn test_program(
    format: Format,
    command: &[OsString],
    settings: Settings,
    tried: impl FnMut(&Trial),
) -> io::Result<Outcome> {
    let mut outcome = test_as(format, command, settings, tried).await?;
    if let Some(Trial { verdict: Verdict::Failed(found), .. }) = outcome.trials.first_mut()
        && (found.got.is_empty() || slip(&found.expected, &found.got).is_none())
        && let Some(other) = other_format(format, command, settings.timeout).await
    {
        found.slip = Some(format!("the program solves another problem; add --format {other}"));
    }
    Ok(outcome)
}

async fn test_as(
    format: Format,
    command: &[OsString],
    settings: Settings,
    tried: impl FnMut(&Trial),
) -> io::Result<Outcome> {
    match format {
        Format::Outernet => {
            test(&mut Program::<outernet::Case>(command, PhantomData), settings, tried).await
        }
        Format::Mta => test(&mut Program::<mta::Case>(command, PhantomData), settings, tried).await,
        Format::Portal => {
            test(&mut Program::<portal::Case>(command, PhantomData), settings, tried).await
        }
    }
}

/// The name of a format but the `tested` one, whose first rule the program passes.
async fn other_format(
    tested: Format,
    command: &[OsString],
    timeout: Duration,
) -> Option<&'static str> {
    async fn passes<S: Scenario>(tested: Format, command: &[OsString], wait: Duration) -> bool {
        let mut program = Program::<S>(command, PhantomData);
        S::FORMAT != tested && matches!(program.run(&S::rules()[0].1, wait).await, Ok(None))
    }
    let wait = timeout.min(Duration::from_secs(1));
    let passed = tokio::join!(
        passes::<outernet::Case>(tested, command, wait),
        passes::<mta::Case>(tested, command, wait),
        passes::<portal::Case>(tested, command, wait),
    );
    let names = <[bool; 3]>::from(passed).into_iter().zip(["outernet", "mta", "portal"]);
    names.filter(|(has_passed, _)| *has_passed).map(|(_, name)| name).next()
}

struct Program<'a, S>(&'a [OsString], PhantomData<S>);

/// Starts `command` in a group of its own, with all three streams piped.
pub(super) fn spawn(command: &[OsString]) -> io::Result<(Child, Group)> {
    let (program, arguments) = command.split_first().ok_or(io::ErrorKind::NotFound)?;
    let child = Command::new(program)
        .args(arguments)
        .process_group(0)
        .stdin(Stdio::piped())
        .stdout(Stdio::piped())
        .stderr(Stdio::piped())
        .spawn()?;
    let group = Group(child.id().and_then(|id| Pid::from_raw(id.try_into().ok()?)));
    Ok((child, group))
}

/// Dropping it kills a program with all that it has started.
pub(super) struct Group(Option<Pid>);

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
            let [right, wrong] = [&expected, &got]
                .map(|text| text.split(|&byte| byte == b'\n').nth(line).unwrap_or_default());
            let place =
                (right.len() > 60).then(|| format!(", {}", place_of_difference(right, wrong)));
            let [cause, place] = [cause, place].map(Option::unwrap_or_default);
            Some((
                Symptom::WrongOutput,
                format!("the output differs first in its line {}{cause}{place}", line + 1),
            ))
        };
        let failure = match ran {
            Ok(ended) => ended?.or_else(wrong),
            Err(_) => hang(),
        };
        Ok(failure.map(|(symptom, detail)| Counterexample {
            slip: slip(&expected, &got).filter(|_| symptom == Symptom::WrongOutput).map(Into::into),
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
        let (mut child, group) = spawn(self.0)?;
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
