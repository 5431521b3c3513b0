//! Tests somebody else's program or server against the engine: named rules from a statement, and
//! then random cases. The first failure is shrunk to the few commands that show it.

mod events;
mod mta;
mod outernet;
mod portal;
mod program;
mod server;

use std::{io, iter, time::Duration};

use fastrand::Rng;
use tokio::time::Instant;

pub(crate) use self::{program::test_program, server::Server};

/// Shrinking stops at either, with the smallest case so far.
const MOST_SHRINK_RUNS: usize = 1000;
const LONGEST_SHRINK: Duration = Duration::from_secs(15);

#[derive(Clone, Copy)]
pub(crate) struct Settings {
    pub(crate) seed: u64,
    /// The number of random cases.
    pub(crate) cases: usize,
    /// For one run of a program, or one command to a server.
    pub(crate) timeout: Duration,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Symptom {
    WrongOutput,
    Hang,
    Crash,
    Flood,
}

impl Symptom {
    pub(crate) fn name(self) -> &'static str {
        match self {
            Self::WrongOutput => "wrong output",
            Self::Hang => "hang",
            Self::Crash => "crash",
            Self::Flood => "flood",
        }
    }
}

/// A case that has failed.
pub(crate) struct Counterexample {
    pub(crate) symptom: Symptom,
    /// What went wrong, in a sentence.
    pub(crate) detail: String,
    pub(crate) sent: Vec<u8>,
    pub(crate) expected: Vec<u8>,
    pub(crate) got: Vec<u8>,
    /// The end of a program's standard error.
    pub(crate) stderr: Vec<u8>,
}

/// How far a subject has come.
#[derive(Default)]
pub(crate) struct Outcome {
    pub(crate) rules: Vec<&'static str>,
    pub(crate) random_cases: usize,
    /// With the name of its rule, unless it was a random case.
    pub(crate) failure: Option<(Option<&'static str>, Counterexample)>,
}

/// What is being tested.
trait Subject {
    type Case: Shrink;

    fn rules(&self) -> Vec<(&'static str, Self::Case)>;
    fn random(&self, random: &mut Rng) -> Self::Case;
    /// The error says that the subject cannot be tested at all.
    async fn run(
        &mut self,
        case: &Self::Case,
        timeout: Duration,
    ) -> io::Result<Option<Counterexample>>;
}

trait Shrink: Clone {
    /// Cases that are a step simpler, the greatest steps first. Each is sound input.
    fn smaller(&self) -> impl Iterator<Item = Self>;
}

/// `items` with one run of them left out: halves first and single ones last. At least `least` stay.
fn removals<T: Clone>(items: &[T], least: usize) -> impl Iterator<Item = Vec<T>> {
    let lengths =
        iter::successors(Some(items.len()), |&length| (length > 1).then(|| length.div_ceil(2)));
    let runs = lengths.filter(|&length| length > 0).flat_map(move |length| {
        (0..items.len()).step_by(length).map(move |start| start..items.len().min(start + length))
    });
    runs.filter(move |run| items.len() - run.len() >= least)
        .map(|run| [&items[..run.start], &items[run.end..]].concat())
}

/// `items` with one of them replaced by each of its `variants`.
fn replacements<'a, T: Clone, I: Iterator<Item = T>>(
    items: &'a [T],
    variants: impl Fn(&'a T) -> I,
) -> impl Iterator<Item = Vec<T>> {
    items.iter().enumerate().flat_map(move |(at, item)| {
        variants(item).map(move |variant| [&items[..at], &[variant], &items[at + 1..]].concat())
    })
}

fn pick<T: Clone>(items: &[T], random: &mut Rng) -> T {
    items[random.usize(..items.len())].clone()
}

/// `passed` is told of each rule that holds.
async fn test<S: Subject>(
    subject: &mut S,
    settings: Settings,
    mut passed: impl FnMut(&str),
) -> io::Result<Outcome> {
    let (mut random, mut rules) = (Rng::with_seed(settings.seed), subject.rules().into_iter());
    let (mut outcome, mut slowest) = (Outcome::default(), None::<Duration>);
    loop {
        let (rule, case) = match rules.next() {
            Some((rule, case)) => (Some(rule), case),
            None if outcome.random_cases < settings.cases => (None, subject.random(&mut random)),
            None => return Ok(outcome),
        };
        let start = Instant::now();
        if let Some(first) = subject.run(&case, settings.timeout).await? {
            // Each step of shrinking a hang waits, so it waits only far longer than a sound run took.
            let brief = slowest
                .map_or(settings.timeout, |slowest| 5 * slowest + Duration::from_millis(250));
            outcome.failure = Some((
                rule,
                shrink(subject, case, first, [brief.min(settings.timeout), settings.timeout]).await,
            ));
            return Ok(outcome);
        }
        slowest = slowest.max(Some(start.elapsed()));
        match rule {
            Some(rule) => {
                passed(rule);
                outcome.rules.push(rule);
            }
            None => outcome.random_cases += 1,
        }
    }
}

/// Takes the first smaller case that fails in the same way, again and again.
async fn shrink<S: Subject>(
    subject: &mut S,
    mut case: S::Case,
    first: Counterexample,
    [brief, full]: [Duration; 2],
) -> Counterexample {
    let (deadline, mut runs, mut has_shrunk) = (Instant::now() + LONGEST_SHRINK, 0, false);
    let fails = async |subject: &mut S, case: &S::Case, timeout| {
        subject
            .run(case, timeout)
            .await
            .ok()
            .flatten()
            .filter(|found| found.symptom == first.symptom)
    };
    'shrinking: loop {
        let larger = case.clone();
        for smaller in larger.smaller() {
            runs += 1;
            if runs > MOST_SHRINK_RUNS || Instant::now() > deadline {
                break 'shrinking;
            }
            if fails(subject, &smaller, brief).await.is_some() {
                (case, has_shrunk) = (smaller, true);
                continue 'shrinking;
            }
        }
        break;
    }
    // What is shown has failed with the whole time to run in.
    let smallest = if has_shrunk { fails(subject, &case, full).await } else { None };
    smallest.unwrap_or(first)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn removals_go_from_halves_to_single_items_and_leave_enough() {
        let left: Vec<_> =
            removals(b"abc", 1).map(|left| String::from_utf8(left).unwrap()).collect();
        assert_eq!(left, ["c", "ab", "bc", "ac", "ab"]);
        assert_eq!(removals(b"a", 0).count(), 1);
        assert_eq!(removals(b"", 0).count() + removals(b"a", 1).count(), 0);
    }
}
