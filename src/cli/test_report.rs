//! What `outernet test` has found: in words, as JSON, and as JUnit's XML.

use serde_json::{Value, json};

use crate::{
    lab::tester::{Counterexample, Outcome, Trial, Verdict},
    text::{counted, for_terminal},
    view::Escaped,
};

const RANDOM: &str = "random cases";

/// The line of one rule, as soon as it has been tried.
pub(super) fn line(Trial { rule, verdict }: &Trial) -> String {
    match (rule, verdict) {
        (Some(rule), Verdict::Passed) => format!("ok      {rule}\n"),
        (Some(rule), Verdict::Warned(found)) => format!("warning {rule}: {}\n", found.detail),
        (_, Verdict::NotTried) => format!("skipped {}\n", rule.unwrap_or(RANDOM)),
        _ => String::new(),
    }
}

/// Each failure at length, and then the sum.
pub(super) fn in_words(outcome: &Outcome, seed: u64, has_score: bool) -> String {
    let mut text = String::new();
    for (rule, found) in outcome.failures() {
        let random = format!("random case {} of seed {seed}", outcome.random_cases + 1);
        let case = rule.unwrap_or(&random);
        text += &match found.heading() {
            Some(heading) if has_score => format!("FAILED  {case}: {heading}\n"),
            Some(heading) => format!("FAILED  {heading}\n"),
            None => format!("FAILED  {case}\n"),
        };
        text += &format!("\n{}{}", details(found), if has_score { "\n" } else { "" });
    }
    let (passed, cases) = (outcome.passed().count(), counted(outcome.random_cases, "random case"));
    if outcome.is_ok() {
        text += &format!("passed {} and {cases}, with seed {seed}\n", counted(passed, "rule"));
    } else if has_score {
        let rules = counted(outcome.required().count(), "rule");
        text += &format!("passed {passed} of {rules} and {cases}, with seed {seed}\n");
    }
    text
}

fn details(found: &Counterexample) -> String {
    let Counterexample { symptom, detail, sent, expected, got, stderr, .. } = found;
    let mut text = format!("{}: {detail}\n", symptom.name());
    if !sent.is_empty() {
        text += &(block("sent, after shrinking", sent)
            + &block("expected", expected)
            + &block("got", got));
    }
    if !stderr.is_empty() {
        text += &block("its standard error", stderr);
    }
    text
}

pub(super) fn to_json(outcome: &Outcome, seed: u64) -> Value {
    const LONGEST: usize = 1 << 20;
    let text =
        |bytes: &[u8]| String::from_utf8_lossy(&bytes[..bytes.len().min(LONGEST)]).into_owned();
    let failure = outcome.failures().next().map(|(rule, found)| {
        json!({
            "rule": rule,
            "heading": found.heading().or(rule),
            "kind": found.symptom.name(),
            "detail": found.detail,
            "sent": text(&found.sent),
            "expected": text(&found.expected),
            "got": text(&found.got),
            "stderr": text(&found.stderr),
        })
    });
    let score = outcome.trials.iter().map(|Trial { rule, verdict }| {
        let (result, detail) = match verdict {
            Verdict::Passed => ("passed", None),
            Verdict::Warned(found) => ("warning", Some(&found.detail)),
            Verdict::Failed(found) => ("failed", Some(&found.detail)),
            Verdict::NotTried => ("skipped", None),
        };
        json!({ "rule": rule, "result": result, "detail": detail })
    });
    json!({
        "ok": outcome.is_ok(),
        "seed": seed,
        "rules": outcome.passed().collect::<Vec<_>>(),
        "random_cases": outcome.random_cases,
        "failure": failure,
        "score": score.collect::<Vec<_>>(),
    })
}

/// The error says why there was no test.
pub(super) fn to_junit(outcome: Result<&Outcome, &str>) -> String {
    let escaped = |text: &str| {
        text.lines().map(|line| Escaped(line).to_string()).collect::<Vec<_>>().join("&#10;")
    };
    let case = |name: &str, inside: String| {
        format!(
            "  <testcase classname=\"outernet\" name=\"{}\">{inside}</testcase>\n",
            escaped(name)
        )
    };
    let of_trial = |Trial { rule, verdict }: &Trial| {
        let inside = match verdict {
            Verdict::Passed => String::new(),
            Verdict::Warned(found) => {
                format!("<system-out>warning: {}</system-out>", escaped(&found.detail))
            }
            Verdict::Failed(found) => {
                let (message, text) = (escaped(&found.detail), escaped(&details(found)));
                format!("<failure message=\"{message}\">{text}</failure>")
            }
            Verdict::NotTried => "<skipped/>".into(),
        };
        case(rule.unwrap_or(RANDOM), inside)
    };
    let (cases, failures, errors): (Vec<_>, _, _) = match outcome {
        Ok(outcome) => {
            (outcome.trials.iter().map(of_trial).collect(), outcome.failures().count(), 0)
        }
        Err(why) => (
            vec![case("the test can be run", format!("<error message=\"{}\"/>", escaped(why)))],
            0,
            1,
        ),
    };
    format!(
        "<?xml version=\"1.0\" encoding=\"UTF-8\"?>\n\
         <testsuite name=\"outernet\" tests=\"{}\" failures=\"{failures}\" errors=\"{errors}\">\n{}</testsuite>\n",
        cases.len(),
        cases.concat()
    )
}

/// The start of `text`, set in under its `title`.
fn block(title: &str, text: &[u8]) -> String {
    const MOST_LINES: usize = 40;
    const LONGEST_LINE: usize = 200;
    let lines = || {
        text.split_inclusive(|&byte| byte == b'\n')
            .map(|line| line.strip_suffix(b"\n").unwrap_or(line))
    };
    let shown = |line: &[u8]| {
        let cut = if line.len() > LONGEST_LINE { "…" } else { "" };
        format!("    {}{cut}\n", for_terminal(&line[..line.len().min(LONGEST_LINE)]))
    };
    let rest = match lines().count() {
        0 => "    (nothing)\n".into(),
        1..=MOST_LINES => String::new(),
        count => format!("    (and {})\n", counted(count - MOST_LINES, "more line")),
    };
    format!("\n{title}:\n{}{rest}", lines().take(MOST_LINES).map(shown).collect::<String>())
}
