//! What became of a transfer, in words or as JSON.

use serde_json::json;

use super::Job;
use crate::{
    cli::{many::named, output},
    folder::{Change, Report},
    protocol::Name,
};

/// The far end of one transfer.
#[derive(Clone)]
pub(super) struct Far {
    /// If the command is for a group.
    pub(super) member: Option<Name>,
    pub(super) destination: String,
}

pub(super) enum Outcome {
    Done(Report),
    /// As one message. The report has only what this side knows.
    Packed {
        is_queued: bool,
        report: Report,
    },
    Failed(String),
}

impl Job {
    pub(super) fn show_change(&self, far: &Far, change: Change) {
        let (word, path) = match change {
            Change::Update(path) => ("update", path),
            Change::Delete(path) => ("delete", path),
        };
        // The summary meets the same failure, and tells of it.
        _ = output::result(match self.flags.json {
            true => output::json_line(
                &json!({ "destination": far.destination, "change": word, "path": path }),
            ),
            false => named(far.member.as_ref(), &format!("{word} {path}\n")),
        });
    }

    /// Tells whether it was a success.
    pub(super) fn show(&self, far: &Far, outcome: &Outcome) -> bool {
        let (status, report, error) = match outcome {
            Outcome::Done(report) => ("done", Some(report), None),
            Outcome::Packed { is_queued, report } => {
                (if *is_queued { "queued" } else { "done" }, Some(report), None)
            }
            Outcome::Failed(why) => ("failed", None, Some(why)),
        };
        let is_ok = report.is_some_and(|report| report.failures == 0);
        let notes = report.map_or(&[][..], |report| &report.notes);
        let (destination, member) = (&far.destination, far.member.as_ref());
        if self.flags.json {
            let counts = if let Outcome::Done(report) = outcome { Some(report) } else { None };
            let object = json!({
                "destination": destination,
                "ok": is_ok,
                "status": status,
                "changed": counts.map(|counts| counts.changed),
                "deleted": counts.map(|counts| counts.deleted),
                "unchanged": counts.map(|counts| counts.unchanged),
                "bytes": report.map(|report| report.bytes),
                "failures": report.map(|report| report.failures),
                "notes": notes,
                "error": error,
            });
            return output::result(output::json_line(&object)).is_ok() && is_ok;
        }
        notes.iter().for_each(|note| output::note(named(member, note)));
        let line = match outcome {
            Outcome::Done(Report { changed, deleted, .. }) if self.flags.dry_run => {
                format!("{changed} would change, and {deleted} would be deleted")
            }
            Outcome::Done(report) => report.to_string(),
            Outcome::Packed { is_queued: true, .. } => "queued, until it can be reached".into(),
            Outcome::Packed { .. } => "delivered whole".into(),
            Outcome::Failed(why) => {
                output::note(format_args!("error: {destination}: {why}"));
                return false;
            }
        };
        output::result(format!("{destination}: {line}\n")).is_ok() && is_ok
    }
}
