//! `outernet queue`: what a node's store holds, and the operator's say in it.

use std::{
    ffi::OsString,
    io::{self, Read, Write},
    os::unix::ffi::OsStrExt,
    path::PathBuf,
    sync::Arc,
    time::{Duration, UNIX_EPOCH},
};

use bytesize::ByteSize;
use serde_json::json;

use super::{Failure, home_option::HomeOption, output};
use crate::{
    engine::{after, is_refusal_by_application},
    network::Limits,
    protocol::{CallOutput, FarSummary, MessageKind, Timestamp, from_postcard},
    store::{Entry, FileSystem, Operator, Os, Selection, State},
    text::{counted, printable, quoted},
};

const ALL: &str = "all";

#[derive(clap::Args)]
#[command(group = clap::ArgGroup::new("which").args(["node", "node_flag"]))]
#[command(group = clap::ArgGroup::new("action").args(["json", "retry", "drop", "save"]))]
pub(super) struct Queue {
    /// The network file [default: the home's node]
    #[arg(value_name = "FILE", requires = "which")]
    file: Option<PathBuf>,
    /// A node with a store on this machine, running or not
    #[arg(value_name = "NODE", default_value = "", hide_default_value = true)]
    node: String,
    /// The same as NODE
    #[arg(long = "node", value_name = "NAME", requires = "file")]
    node_flag: Option<String>,
    #[command(flatten)]
    home: HomeOption,
    /// Print one JSON object for each message and report
    #[arg(long)]
    json: bool,
    /// Try the message with this id again, or `all`
    #[arg(long, value_name = "ID")]
    retry: Option<OsString>,
    /// Remove the message or report with this id, or `all`, the waiting ones too
    #[arg(long, value_name = "ID")]
    drop: Option<OsString>,
    /// Write the message with this id to standard output, or the two outputs of an answer
    #[arg(long, value_name = "ID")]
    save: Option<OsString>,
    /// Retry even what the destination may have had and forgotten
    #[arg(long, requires = "retry", conflicts_with_all = ["json", "drop", "save"])]
    force: bool,
}

impl Queue {
    pub(super) fn run(mut self) -> Result<(), Failure> {
        let network = self.home.network_or(self.file.as_ref())?;
        if let Some(named) = self.node_flag.take() {
            self.node = named;
        } else if self.file.is_none() {
            self.node = self.home.required()?.membership()?.name.to_string();
        }
        let spec = network.node(&self.node)?;
        let no_store = || {
            Failure::BadInput(format!("{} has no `store` in {}", spec.name, network.source.name()))
        };
        let folder = spec.store.clone().ok_or_else(no_store)?;
        let store = Operator::open(Arc::new(Os), folder, &spec.name);
        let store = store.map_err(|error| Failure::BadInput(error.to_string()))?;
        match (&self.retry, &self.drop, &self.save) {
            (Some(id), ..) => self.retry(&store, select(id), &network.limits),
            (_, Some(id), _) if id == ALL => self.remove_all(&store),
            (_, Some(id), _) => self.remove(&store, Some(id.as_bytes())),
            (.., Some(id)) => self.save(&store, id.as_bytes()),
            _ => self.list(&store),
        }
    }

    fn list(&self, store: &Operator) -> Result<(), Failure> {
        let (mut counts, now) = ([0; 4], Os.now());
        store.visit(None, |page| {
            page.iter().for_each(|entry| counts[entry.state as usize] += 1);
            let line = |entry| if self.json { to_json(entry) } else { in_words(entry, now) };
            output::result(page.iter().map(line).collect::<String>())
        })?;
        let [waiting, undeliverable, reports, _] = counts;
        if !self.json {
            for part in store.parts()? {
                let size = ByteSize(part.size);
                output::result(format!(
                    "{:13}  {size} of a message that is not whole yet\n",
                    "part"
                ))?;
            }
            output::result(format!(
                "{}: {waiting} waiting, {undeliverable} undeliverable, {}{}\n",
                self.node,
                counted(reports, "report"),
                store.far_summary()?.map(far_in_words).unwrap_or_default()
            ))?;
        }
        for damage in store.damages()? {
            if self.json {
                output::note(format_args!("{}: {damage}", self.node));
            } else {
                output::result(format!("{}: {damage}\n", self.node))?;
            }
        }
        Ok(store.check()?)
    }

    fn retry(
        &self,
        store: &Operator,
        selection: Selection<'_>,
        limits: &Limits,
    ) -> Result<(), Failure> {
        let (now, mut retried, mut risky, mut reports) = (Os.now(), 0, 0, 0);
        let mut answers = 0;
        store.visit(selection, |page| {
            let mut moved = Vec::new();
            for entry in page {
                let safe_until =
                    entry.safe_until(limits).filter(|_| !self.force).unwrap_or(Timestamp::MAX);
                match entry.state {
                    State::Report => reports += 1,
                    State::Answer => answers += 1,
                    State::Undeliverable if safe_until <= now => risky += 1,
                    State::Undeliverable => {
                        moved.push((entry, after(now, limits.hold).min(safe_until)))
                    }
                    State::Waiting => retried += 1,
                }
            }
            retried += moved.len();
            store.retry(&moved).map_err(Failure::from)
        })?;
        match (selection, retried + risky) {
            (Some(id), 0) if answers > 0 => Err(Failure::Negative(format!(
                "the call {} has been answered; `--save` writes its output",
                quoted(id)
            ))),
            (Some(id), 0) if reports > 0 => Err(Failure::Negative(format!(
                "{} is only a report here; retry it at the node that its verdict names",
                quoted(id)
            ))),
            (Some(id), 0) => Err(self.not_found(id)),
            _ => output::result(format!("{} will be tried again\n", counted(retried, "message"))),
        }?;
        match risky {
            0 => Ok(()),
            _ => Err(Failure::Negative(format!(
                "left {} that may have arrived longer ago than `remember`, and so could be delivered twice; add --force to retry anyway",
                counted(risky, "message")
            ))),
        }
    }

    /// A message may have the id `all`. Then it alone goes, since a drop cannot be undone.
    fn remove_all(&self, store: &Operator) -> Result<(), Failure> {
        let (mut has_namesake, mut others) = (false, 0);
        store.visit(None, |page| {
            let namesakes = page.iter().filter(|entry| entry.id == ALL.as_bytes()).count();
            has_namesake |= namesakes > 0;
            others += page.len() - namesakes;
            Ok::<_, Failure>(())
        })?;
        if !has_namesake || others == 0 {
            self.remove(store, None)?;
            let parts = store.parts()?;
            if !parts.is_empty() {
                store.remove_parts(&parts)?;
                output::result(format!("dropped {}\n", counted(parts.len(), "part")))?;
            }
            return Ok(());
        }
        self.remove(store, Some(ALL.as_bytes()))?;
        Err(Failure::Negative(format!(
            "only what has the id `all` was dropped; run this again to drop the other {others}"
        )))
    }

    fn remove(&self, store: &Operator, selection: Selection<'_>) -> Result<(), Failure> {
        let mut count = 0;
        store.visit(selection, |page| {
            count += page.len();
            store.remove(page)
        })?;
        match (selection, count) {
            (Some(id), 0) => Err(self.not_found(id)),
            _ => output::result(format!("dropped {count}\n")),
        }
    }

    fn save(&self, store: &Operator, id: &[u8]) -> Result<(), Failure> {
        let mut found: Option<Entry> = None;
        let mut answer = None;
        store.visit(Some(id), |page| {
            // An answer can overtake the receipt for its call.
            if let Some(entry) = page.iter().rfind(|entry| entry.state == State::Answer) {
                answer = Some(entry.clone());
                return Ok(());
            }
            let mut messages = page.iter().filter(|entry| entry.state != State::Report);
            match messages
                .all(|entry| found.get_or_insert_with(|| entry.clone()).hash == entry.hash)
            {
                true => Ok(()),
                false => Err(Failure::Negative(format!(
                    "several different messages have the id {}",
                    quoted(id)
                ))),
            }
        })?;
        if let Some(answer) = answer {
            return save_answer(store, &answer);
        }
        let found = found.ok_or_else(|| self.not_found(id))?;
        if found.key.kind == MessageKind::Call {
            let state = word(found.state);
            return Err(Failure::Negative(format!(
                "the call {} has no answer, and is {state}",
                quoted(id)
            )));
        }
        let mut body = store.body(&found)?;
        let mut piece = vec![0; 256 * 1024];
        while let length @ 1.. = body.read(&mut piece)? {
            output::result(&piece[..length])?;
        }
        Ok(())
    }

    fn not_found(&self, id: &[u8]) -> Failure {
        Failure::Negative(format!("{} holds no message with the id {}", self.node, quoted(id)))
    }
}

fn save_answer(store: &Operator, answer: &Entry) -> Result<(), Failure> {
    let mut body = Vec::new();
    store.body(answer)?.read_to_end(&mut body)?;
    let unreadable = || Failure::Negative("the answer cannot be read".into());
    let CallOutput { stdout, stderr, is_cut, .. } = from_postcard(&body).ok_or_else(unreadable)?;
    output::result(stdout)?;
    io::stderr().write_all(&stderr)?;
    if is_cut {
        output::note("the program wrote more than the 1 MiB that an answer keeps");
    }
    Ok(())
}

/// What follows the counts of a store that deals with envelopes or calls.
fn far_in_words(FarSummary { carried, confirmed, answers }: FarSummary) -> String {
    let answers = counted(answers as usize, "answer");
    format!(", {answers}; {carried} with a relay, {confirmed} confirmed so far")
}

fn select(id: &OsString) -> Selection<'_> {
    Some(id.as_bytes()).filter(|id| *id != ALL.as_bytes())
}

fn word(state: State) -> &'static str {
    match state {
        State::Waiting => "waiting",
        State::Undeliverable => "undeliverable",
        State::Report => "report",
        State::Answer => "answer",
    }
}

fn in_words(entry: &Entry, now: Timestamp) -> String {
    let Entry { state, key, id, name, size, since, verdict, may_have_arrived, .. } = entry;
    let age = humantime::format_duration(Duration::from_secs(
        (now.saturating_sub(*since) / 1000).max(0) as u64,
    ));
    let size = if matches!(state, State::Report | State::Answer) {
        String::new()
    } else {
        format!("{} ", ByteSize(*size))
    };
    let name =
        name.as_ref().map(|name| format!(", named {}", printable(name, 4096))).unwrap_or_default();
    let (id, to) = (printable(id, 4096), printable(key.destination.as_bytes(), 400));
    let what = match key.kind {
        _ if *state == State::Answer => "",
        MessageKind::Call => ", a call",
        MessageKind::Answer => ", the answer to a call",
        MessageKind::Envelope => ", an envelope",
        _ => "",
    };
    let when = if *state == State::Answer { "answered" } else { "queued" };
    let mut line = format!(
        "{:13}  {id}  {size}from {} to {to}{what}{name}, {when} {age} ago\n",
        word(*state),
        key.origin
    );
    if let Some(carrier) = &entry.carrier {
        let carrier = printable(carrier.as_bytes(), 100);
        line += &format!("{:15}{carrier} carries it, and {} has yet to confirm it\n", "", key.end);
        return line;
    }
    let verdict = verdict.as_ref().map(|verdict| printable(verdict.as_bytes(), 600));
    line += &match (state, verdict, may_have_arrived) {
        (_, None, _) => return line,
        (State::Waiting, Some(why), _) => format!("{:15}last try: {why}\n", ""),
        (State::Answer, Some(status), _) => format!("{:15}{status}\n", ""),
        (_, Some(why), true) => format!("{:15}{why}; it may have arrived\n", ""),
        (_, Some(why), false) if is_refusal_by_application(&why) => {
            format!("{:15}{why}; it arrived, and was not accepted\n", "")
        }
        (_, Some(why), false) => format!("{:15}{why}; it was not delivered\n", ""),
    };
    line
}

fn to_json(entry: &Entry) -> String {
    // RFC 3339 ends with the year 9999.
    let time = |time: Timestamp| {
        let since_1970 = Duration::from_millis(time.clamp(0, 253_402_300_799_000) as u64);
        humantime::format_rfc3339_seconds(UNIX_EPOCH + since_1970).to_string()
    };
    let mut object = json!({
        "id": String::from_utf8_lossy(&entry.id),
        "state": word(entry.state),
        "name": entry.name.as_deref().map(String::from_utf8_lossy),
        "origin": entry.key.origin.to_string(),
        "destination": entry.key.destination,
        "size": (entry.state != State::Report).then_some(entry.size),
        "queued": time(entry.since),
        "expires": (entry.state == State::Waiting).then(|| time(entry.expires)),
        "verdict": entry.verdict,
        "may_have_arrived": entry.may_have_arrived,
    });
    if let Some(carrier) = &entry.carrier {
        object["carrier"] = carrier.as_str().into();
    }
    if let Some(status) = entry.status {
        object["status"] = status.into();
    }
    output::json_line(&object)
}
