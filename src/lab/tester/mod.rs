//! Tests somebody else's program or server against the engine: named rules from a statement, and
//! then random cases. The first failure is shrunk to the few commands that show it.

mod diagnosis;
mod events;
mod launched;
mod mta;
mod neighbours;
mod outernet;
mod place;
mod portal;
mod program;
mod scenes;
mod server;
mod stage;

use std::{io, iter, time::Duration};

use fastrand::Rng;
use tokio::time::Instant;

pub(crate) use self::{place::Place, program::test_program, server::test_server};

/// Shrinking stops at either, with the smallest case so far.
const MOST_SHRINK_RUNS: usize = 1000;
const LONGEST_SHRINK: Duration = Duration::from_secs(15);

/// Each step of shrinking a hang waits, so that stops sooner.
const LONGEST_SHRINK_OF_A_HANG: Duration = Duration::from_millis(1500);

/// If so many rules hang before any has passed, the others are not tried.
const HOPELESS: usize = 3;

#[derive(Clone, Copy)]
pub(crate) struct Settings {
    pub(crate) seed: u64,
    /// The number of random cases.
    pub(crate) cases: usize,
    /// For one run of a program, or one command to a server.
    pub(crate) timeout: Duration,
    /// It goes on after a failure.
    pub(crate) tries_all: bool,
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

    fn heading(self) -> &'static str {
        match self {
            Self::WrongOutput => "even the simplest case gets a wrong output",
            Self::Hang => "it hangs",
            Self::Crash => "it crashes, or closes a connection",
            Self::Flood => "it floods its output",
        }
    }
}

/// A case that has failed.
pub(crate) struct Counterexample {
    pub(crate) symptom: Symptom,
    /// A cause that has nothing to do with the rule.
    slip: Option<String>,
    /// What went wrong, in a sentence.
    pub(crate) detail: String,
    pub(crate) sent: Vec<u8>,
    pub(crate) expected: Vec<u8>,
    pub(crate) got: Vec<u8>,
    /// The end of a program's standard error.
    pub(crate) stderr: Vec<u8>,
}

impl Counterexample {
    fn new(symptom: Symptom, detail: String) -> Self {
        let [sent, expected, got, stderr] = Default::default();
        Self { symptom, slip: None, detail, sent, expected, got, stderr }
    }

    /// What went wrong, unless the name of its rule says that best.
    pub(crate) fn heading(&self) -> Option<&str> {
        self.slip.as_deref()
    }
}

pub(crate) enum Verdict {
    Passed,
    /// The rule is optional.
    Warned(Counterexample),
    Failed(Counterexample),
    NotTried,
}

/// What has become of one rule, or with none of all the random cases.
pub(crate) struct Trial {
    pub(crate) rule: Option<&'static str>,
    pub(crate) verdict: Verdict,
}

/// How far a subject has come.
#[derive(Default)]
pub(crate) struct Outcome {
    pub(crate) trials: Vec<Trial>,
    /// Those that have passed.
    pub(crate) random_cases: usize,
}

impl Outcome {
    pub(crate) fn is_ok(&self) -> bool {
        self.failures().next().is_none()
    }

    pub(crate) fn failures(&self) -> impl Iterator<Item = (Option<&'static str>, &Counterexample)> {
        self.trials.iter().filter_map(|trial| match &trial.verdict {
            Verdict::Failed(found) => Some((trial.rule, found)),
            _ => None,
        })
    }

    pub(crate) fn passed(&self) -> impl Iterator<Item = &'static str> {
        self.trials
            .iter()
            .filter(|trial| matches!(trial.verdict, Verdict::Passed))
            .filter_map(|trial| trial.rule)
    }

    /// The rules that count towards a score.
    pub(crate) fn required(&self) -> impl Iterator<Item = &'static str> {
        self.trials
            .iter()
            .filter(|trial| !matches!(trial.verdict, Verdict::Warned(_)))
            .filter_map(|trial| trial.rule)
    }

    fn hangs(&self) -> usize {
        self.failures().filter(|(_, found)| found.symptom == Symptom::Hang).count()
    }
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

    /// Its failure is only a warning.
    fn is_optional(&self) -> bool {
        false
    }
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

/// `tried` is told of each rule.
async fn test<S: Subject>(
    subject: &mut S,
    settings: Settings,
    mut tried: impl FnMut(&Trial),
) -> io::Result<Outcome> {
    let mut session = Session { settings, outcome: Outcome::default(), slowest: Duration::ZERO };
    let rules = subject.rules().into_iter().map(|(rule, case)| (Some(rule), Some(case)));
    for (rule, case) in rules.chain([(None, None)]) {
        let outcome = &session.outcome;
        let verdict = match case {
            _ if outcome.hangs() >= HOPELESS && outcome.passed().next().is_none() => {
                Verdict::NotTried
            }
            Some(case) => session.judge(subject, case).await?,
            // They would only find the same again.
            None if !outcome.is_ok() => Verdict::NotTried,
            None => session.judge_random_cases(subject).await?,
        };
        let trial = Trial { rule, verdict };
        tried(&trial);
        session.outcome.trials.push(trial);
        if !session.outcome.is_ok() && !settings.tries_all {
            break;
        }
    }
    Ok(session.outcome)
}

/// One subject's way through the cases.
struct Session {
    settings: Settings,
    outcome: Outcome,
    /// Of the cases that have passed.
    slowest: Duration,
}

impl Session {
    async fn judge<S: Subject>(&mut self, subject: &mut S, case: S::Case) -> io::Result<Verdict> {
        // Far longer than a sound run takes, for one that is likely to hang.
        let brief = (5 * self.slowest + Duration::from_millis(500)).min(self.settings.timeout);
        let is_brief = case.is_optional() || self.outcome.hangs() > 0;
        let timeout =
            if is_brief { (2 * brief).min(self.settings.timeout) } else { self.settings.timeout };
        let start = Instant::now();
        let Some(mut found) = subject.run(&case, timeout).await? else {
            self.slowest = self.slowest.max(start.elapsed());
            return Ok(Verdict::Passed);
        };
        if case.is_optional() {
            return Ok(Verdict::Warned(found));
        }
        let is_general =
            self.outcome.passed().next().is_none() || found.symptom != Symptom::WrongOutput;
        let can_shrink = case.smaller().next().is_some();
        // A hang is worth shrinking only if each try is short, and no more hangs are to come.
        let is_quick = brief < LONGEST_SHRINK_OF_A_HANG && !self.settings.tries_all;
        if self.outcome.is_ok() && (found.symptom != Symptom::Hang || is_quick) {
            found = shrink(subject, case, found, [brief, timeout]).await;
        }
        // Shrinking may have left nothing of what the rule is about.
        if is_general && can_shrink {
            found.slip.get_or_insert_with(|| found.symptom.heading().into());
        }
        Ok(Verdict::Failed(found))
    }

    async fn judge_random_cases<S: Subject>(&mut self, subject: &mut S) -> io::Result<Verdict> {
        let mut random = Rng::with_seed(self.settings.seed);
        while self.outcome.random_cases < self.settings.cases {
            let case = subject.random(&mut random);
            if let failed @ Verdict::Failed(_) = self.judge(subject, case).await? {
                return Ok(failed);
            }
            self.outcome.random_cases += 1;
        }
        Ok(Verdict::Passed)
    }
}

/// Takes the first smaller case that fails in the same way, again and again.
async fn shrink<S: Subject>(
    subject: &mut S,
    mut case: S::Case,
    first: Counterexample,
    [brief, full]: [Duration; 2],
) -> Counterexample {
    let (longest, full) = match first.symptom {
        Symptom::Hang => (LONGEST_SHRINK_OF_A_HANG, full.min(2 * brief)),
        _ => (LONGEST_SHRINK, full),
    };
    let (deadline, mut runs, mut has_shrunk) = (Instant::now() + longest, 0, false);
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
    // What is shown has failed with more time to run in.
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
