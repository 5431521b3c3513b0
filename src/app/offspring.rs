//! A program and all the processes that it has started, and how to signal them.

use std::{collections::HashSet, fs, path::Path, process};

use rustix::process::{Pid, Signal, kill_process, kill_process_group, test_kill_process_group};

/// The process group of a program that leads its own session. Where `/proc` tells, it is also the
/// rest of that session, such as what runs under `timeout`, and every descendant of those.
pub(super) struct Offspring {
    leader: Pid,
    /// Those found so far. One that has left the session cannot be found again once it is an orphan.
    known: HashSet<Identity>,
}

/// A process id with its start time, since ids are used again.
type Identity = (Pid, u64);

struct Process {
    identity: Identity,
    parent: i32,
    group: i32,
    session: i32,
}

impl Offspring {
    pub(super) fn of(leader: Pid) -> Self {
        Self { leader, known: HashSet::new() }
    }

    /// Sends `signal` once to each, and tells whether there was any. This blocks.
    pub(super) fn signal(&mut self, signal: Signal) -> bool {
        // They are looked for first, while the parents still live.
        let found = self.find();
        let has_group = kill_process_group(self.leader, signal).is_ok();
        let Some(found) = found else { return has_group };
        for process in found.iter().filter(|process| process.group != self.leader.as_raw_pid()) {
            // It may have ended just now.
            _ = kill_process(process.identity.0, signal);
        }
        !found.is_empty()
    }

    /// This blocks.
    pub(super) fn any_runs(&mut self) -> bool {
        match self.find() {
            Some(found) => !found.is_empty(),
            None => test_kill_process_group(self.leader).is_ok(),
        }
    }

    fn find(&mut self) -> Option<Vec<Process>> {
        let (mut others, mut found) = (running_processes()?, Vec::new());
        let mut parents = HashSet::new();
        loop {
            let before = found.len();
            found.extend(others.extract_if(.., |process| {
                process.session == self.leader.as_raw_pid()
                    || parents.contains(&process.parent)
                    || self.known.contains(&process.identity)
            }));
            if found.len() == before {
                self.known = found.iter().map(|process| process.identity).collect();
                return Some(found);
            }
            parents.extend(found[before..].iter().map(|process| process.identity.0.as_raw_pid()));
        }
    }
}

/// `None` without a `/proc`, or with that of another PID namespace, whose ids mean nothing here.
fn running_processes() -> Option<Vec<Process>> {
    if fs::read_link("/proc/self").ok()? != Path::new(&process::id().to_string()) {
        return None;
    }
    let processes = fs::read_dir("/proc").ok()?.flatten().filter_map(|entry| {
        let id = Pid::from_raw(entry.file_name().to_str()?.parse().ok()?)?;
        parse_stat(id, &fs::read(entry.path().join("stat")).ok()?)
    });
    Some(processes.collect())
}

/// `None` for a zombie. The fields follow a name in brackets, which may have any bytes.
fn parse_stat(id: Pid, stat: &[u8]) -> Option<Process> {
    let fields = str::from_utf8(stat.rsplit(|&byte| byte == b')').next()?).ok()?;
    let fields: Vec<_> = fields.split_ascii_whitespace().collect();
    let [state, parent, group, session, .., start] = *fields.get(..20)? else { return None };
    (state != "Z").then_some(Process {
        identity: (id, start.parse().ok()?),
        parent: parent.parse().ok()?,
        group: group.parse().ok()?,
        session: session.parse().ok()?,
    })
}
