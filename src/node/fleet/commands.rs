//! `invite`, `remove` and `apply`, between the command and the owner's process.
//!
//! They have a socket of their own, so that whoever may use port 0 cannot change the fleet.

use std::{collections::BTreeMap, io, sync::Arc, time::Duration};

use serde::{Deserialize, Serialize};
use tokio::{
    net::{UnixListener, UnixStream},
    task::JoinSet,
    time::{Instant, sleep, timeout},
};

use super::{
    accept,
    ledger::{Ledger, Standing},
    owner::{Change, Office},
    talk::{LARGE, hear, in_time, say},
};
use crate::{
    fleet::{Home, InviteRequest, Plan, Token},
    network::Groups,
    protocol::Name,
    text::{FileError, describe},
};

/// For an owner that is only just starting, and then for its relays.
const FOR_THE_START: Duration = Duration::from_secs(5);

/// For the members to answer.
const FOR_THE_MEMBERS: Duration = Duration::from_secs(20);

const MOST_AT_ONCE: usize = 64;

#[derive(Serialize, Deserialize)]
pub(crate) struct Request {
    pub(crate) command: Command,
    pub(crate) is_forced: bool,
}

#[derive(Serialize, Deserialize)]
pub(crate) enum Command {
    Invite(InviteRequest),
    Remove(Name),
    Apply { is_dry_run: bool },
}

impl Command {
    pub(super) fn is_dry_run(&self) -> bool {
        matches!(self, Self::Apply { is_dry_run: true })
    }
}

/// Why nothing was changed.
#[derive(Debug, Serialize, Deserialize, thiserror::Error)]
pub(crate) enum Denial {
    #[error("{0}")]
    BadInput(String),
    #[error("{0}")]
    Refused(String),
}

impl From<FileError> for Denial {
    fn from(error: FileError) -> Self {
        Self::BadInput(error.to_string())
    }
}

#[derive(Default, Serialize, Deserialize)]
pub(crate) struct Outcome {
    pub(crate) tokens: Vec<(Name, String)>,
    /// In words, each with the members that it is for.
    pub(crate) changes: Vec<String>,
    /// The members that had something to hear, by what came of that.
    pub(crate) applied: Vec<Name>,
    pub(crate) refused: BTreeMap<Name, String>,
    pub(crate) off: Vec<Name>,
    /// Those of `off` whose view no relay has taken.
    pub(crate) uncarried: Vec<Name>,
    pub(crate) groups: Groups,
}

/// A command that the owner has carried out, and that members have yet to hear of.
pub(super) struct Done {
    before: Arc<Plan>,
    pub(super) tokens: Vec<Token>,
    pub(super) changes: Vec<String>,
}

impl Done {
    pub(super) fn after(before: Arc<Plan>) -> Self {
        Self { before, tokens: Vec::new(), changes: Vec::new() }
    }
}

/// Has the owner that runs in `home` carry out `request`.
pub(crate) async fn ask_owner(home: &Home, request: &Request) -> Result<Outcome, Denial> {
    let deadline = Instant::now() + FOR_THE_START;
    let mut stream = loop {
        match UnixStream::connect(home.control()).await {
            Ok(stream) => break stream,
            Err(_) if Instant::now() < deadline => sleep(Duration::from_millis(20)).await,
            Err(error) => {
                return Err(Denial::Refused(format!(
                    "the owner is not running in {} ({}); start it with `outernet up`",
                    home.shown(),
                    describe(&error)
                )));
            }
        }
    };
    let answer = in_time(async {
        say(&mut stream, request).await?;
        hear(&mut stream, LARGE).await
    });
    answer.await.unwrap_or_else(|error| {
        let why = format!(
            "no answer from the owner ({}); it is safe to run this again",
            describe(&error)
        );
        Err(Denial::Refused(why))
    })
}

impl Office {
    /// Never ends.
    pub(super) async fn take_commands(self: Arc<Self>, listener: UnixListener) {
        let mut serving = JoinSet::new();
        loop {
            tokio::select! {
                mut stream = accept(&listener), if serving.len() < MOST_AT_ONCE => {
                    let office = self.clone();
                    serving.spawn(in_time(async move {
                        let outcome = office.carry_out(hear(&mut stream, LARGE).await?).await?;
                        say(&mut stream, &outcome).await
                    }));
                }
                Some(_) = serving.join_next() => {}
            }
        }
    }

    async fn carry_out(&self, request: Request) -> io::Result<Result<Outcome, Denial>> {
        let mut ledgers = self.ledger.subscribe();
        let has_merged = async { ledgers.wait_for(|ledger| ledger.has_merged).await.is_ok() };
        let is_dry_run = request.command.is_dry_run();
        if !request.is_forced && !is_dry_run && timeout(FOR_THE_START, has_merged).await.is_err() {
            let why = self.why_not_signing();
            return Ok(Err(Denial::Refused(format!(
                "{why}, and none has answered\nIf this home is no backup, or every relay is lost, give --force."
            ))));
        }
        let is_apply = matches!(request.command, Command::Apply { .. });
        // A token is news only to the relays.
        let is_awaited = !matches!(&request.command, Command::Invite(invite) if !invite.replaces);
        let Done { before, tokens, changes } =
            match self.change(|done| Change::Command { request, done }).await? {
                Ok(done) => done,
                Err(denial) => return Ok(Err(denial)),
            };
        let tokens = tokens.iter().map(|token| (token.name.clone(), token.to_string())).collect();
        let mut outcome = Outcome { tokens, changes, ..Outcome::default() };
        if !is_awaited {
            self.await_relays(&self.plan(), None).await;
        } else if !is_dry_run {
            let plan = self.plan();
            let is_concerned = |name: &&Name| {
                plan.digest(name) != before.digest(name)
                    || (is_apply && self.ledger.borrow().standing(&plan, name) != Standing::Applied)
            };
            let concerned: Vec<_> = plan.others().filter(is_concerned).collect();
            let deadline = Instant::now() + FOR_THE_MEMBERS;
            self.await_members(&concerned, &mut outcome).await;
            outcome.uncarried = self.await_carriers(&outcome.off, deadline).await;
        }
        Ok(Ok(outcome))
    }

    async fn await_members(&self, names: &[&Name], outcome: &mut Outcome) {
        self.ledger.send_modify(Ledger::expect_news);
        self.retry.notify_waiters();
        let mut ledgers = self.ledger.subscribe();
        let all_known = async {
            loop {
                let plan = self.plan();
                let is_pending =
                    |name: &&Name| self.ledger.borrow().standing(&plan, name) == Standing::Pending;
                if !names.iter().any(is_pending) {
                    return;
                }
                _ = ledgers.changed().await;
            }
        };
        _ = timeout(FOR_THE_MEMBERS, all_known).await;
        let plan = self.plan();
        let ledger = self.ledger.borrow();
        for &name in names {
            match ledger.standing(&plan, name) {
                Standing::Applied => outcome.applied.push(name.clone()),
                Standing::Refused(why) => _ = outcome.refused.insert(name.clone(), why.into()),
                Standing::Off(_) | Standing::Pending => outcome.off.push(name.clone()),
            }
        }
        outcome.groups = plan.network.groups.clone();
    }
}
