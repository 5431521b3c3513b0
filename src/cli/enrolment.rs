//! `outernet invite`, `remove` and `apply`: the changes that the running owner makes to its fleet.

use std::time::Duration;

use serde_json::json;

use super::{Failure, home_option::HomeOption, output};
use crate::{
    fleet::{InviteRequest, listed},
    node::fleet::{Command, Denial, Outcome, Request, ask_owner},
    protocol::Name,
    routing::short_name,
    text::{counted, parse_duration, printable},
};

#[derive(clap::Args)]
pub(super) struct Invite {
    #[command(flatten)]
    home: HomeOption,
    /// The name for each machine
    #[arg(value_name = "NAME", required = true, value_parser = short_name)]
    names: Vec<Name>,
    /// Its group; may be repeated [default: the only group, for a name that the file lacks]
    #[arg(long = "group", value_name = "GROUP", value_parser = short_name)]
    groups: Vec<Name>,
    /// How long the tokens can be used
    #[arg(long, value_name = "TIME", default_value = "1day", value_parser = parse_duration)]
    expires: Duration,
    /// Invite a member again, and end its old key
    #[arg(long)]
    replace: bool,
    /// Print one JSON object for each name
    #[arg(long)]
    json: bool,
    /// Go on even if no relay has answered since the owner started
    #[arg(long)]
    force: bool,
}

#[derive(clap::Args)]
pub(super) struct Remove {
    #[command(flatten)]
    home: HomeOption,
    /// A member, or a name that is invited
    #[arg(value_parser = short_name)]
    name: Name,
    /// Go on even if a member is left with no relay, or no relay has answered since the owner started
    #[arg(long)]
    force: bool,
}

#[derive(clap::Args)]
pub(super) struct Apply {
    #[command(flatten)]
    home: HomeOption,
    /// Only check the file, and say what would change
    #[arg(long)]
    dry_run: bool,
    /// Go on even if a member loses every relay that it knows, or no relay has answered since the owner started
    #[arg(long)]
    force: bool,
}

impl Invite {
    pub(super) async fn run(self) -> Result<(), Failure> {
        let Self { names, groups, expires, replace: replaces, .. } = self;
        let request = InviteRequest { names, groups, lifetime: expires, replaces };
        let outcome = ask(&self.home, Command::Invite(request), self.force).await?;
        let line = |(name, token): &(Name, String)| {
            if self.json {
                return output::json_line(&json!({ "name": name.as_str(), "token": token }));
            }
            format!("# on {name}\nouternet join {token}\n")
        };
        output::result(outcome.tokens.iter().map(line).collect::<String>())?;
        if !outcome.off.is_empty() {
            output::note(format_args!(
                "yet to hear that the old key has ended: {}",
                listed(&outcome.off, &outcome.groups)
            ));
        }
        if !self.json {
            output::note(format_args!(
                "Each token works once, within {}, so keep it secret. `{}` shows who has joined.",
                humantime::format_duration(expires),
                self.home.command("status")
            ));
        }
        Ok(())
    }
}

impl Remove {
    pub(super) async fn run(self) -> Result<(), Failure> {
        let outcome = ask(&self.home, Command::Remove(self.name.clone()), self.force).await?;
        // A node that cannot use its view still drops the key.
        let rest = match outcome.off.is_empty() {
            true => "Every node that knew of it has heard.".into(),
            false => format!(
                "These have yet to hear, and will when they are back: {}",
                listed(&outcome.off, &outcome.groups)
            ),
        };
        output::result(format!("{} is removed. {rest}\n", self.name))
    }
}

impl Apply {
    pub(super) async fn run(self) -> Result<(), Failure> {
        let Outcome { changes, applied, refused, off, uncarried, groups, .. } =
            ask(&self.home, Command::Apply { is_dry_run: self.dry_run }, self.force).await?;
        let mut text: String =
            changes.iter().map(|change| printable(change.as_bytes(), 8192) + "\n").collect();
        if changes.is_empty() {
            text += "Nothing changes for any member.\n";
        }
        if self.dry_run {
            text += &format!("Nothing was applied. To do that: {}\n", self.home.command("apply"));
        }
        if !applied.is_empty() {
            text += &format!("applied by {}\n", listed(&applied, &groups));
        }
        if !off.is_empty() {
            text +=
                &format!("off, and will get it when they are back: {}\n", listed(&off, &groups));
        }
        if !uncarried.is_empty() {
            let names = listed(&uncarried, &groups);
            text += &format!("no relay carries it yet, so leave this node running for: {names}\n");
        }
        let mut reasons: Vec<_> = refused.values().collect();
        reasons.sort();
        reasons.dedup();
        for reason in reasons {
            let names = refused.iter().filter(|(_, why)| *why == reason).map(|(name, _)| name);
            text += &format!(
                "refused by {}: {}\n",
                listed(names, &groups),
                printable(reason.as_bytes(), 400)
            );
        }
        output::result(text)?;
        if refused.is_empty() {
            return Ok(());
        }
        Err(Failure::Negative(format!(
            "{} refused the change, and the last view stays there; mend that, and apply again",
            counted(refused.len(), "node")
        )))
    }
}

async fn ask(home: &HomeOption, command: Command, is_forced: bool) -> Result<Outcome, Failure> {
    let home = home.required()?;
    let membership = home.membership()?;
    if !membership.is_owner() {
        return Err(Failure::BadInput(format!(
            "{} is the home of {}, which is not the owner; run this on the owner's machine",
            home.shown(),
            membership.name
        )));
    }
    ask_owner(&home, &Request { command, is_forced }).await.map_err(|denial| match denial {
        Denial::BadInput(why) => Failure::BadInput(why),
        Denial::Refused(why) => Failure::Negative(why),
    })
}
