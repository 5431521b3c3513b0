//! A command for each member of a group, several at a time.

use std::{collections::BTreeSet, path::Path, rc::Rc};

use tokio::task::{JoinSet, LocalSet};

use super::{Failure, node_options::NodeOptions, output};
use crate::{
    fleet::listed,
    network::Groups,
    protocol::Name,
    text::{counted, quoted, some_of},
};

#[derive(clap::Args, Clone)]
pub(super) struct ManyOptions {
    /// For a group: how many members to work on at a time
    #[arg(long, value_name = "N", default_value_t = 32, value_parser = clap::value_parser!(u16).range(1..=256))]
    parallel: u16,
}

/// The members of the group that a destination names.
pub(super) struct Members {
    names: Vec<Name>,
    /// Empty, or `/APP`.
    application: String,
}

impl Members {
    /// `None` unless `destination` is `@GROUP` or `@GROUP/APP`. The node knows who is in it.
    pub(super) async fn of(destination: &str, node: &NodeOptions) -> Result<Option<Self>, Failure> {
        let Some(rest) = destination.strip_prefix('@') else { return Ok(None) };
        let (group, application) = rest.split_at(rest.find('/').unwrap_or(rest.len()));
        let asked = node.client().report("").await;
        let (_, mut report) = asked.map_err(|error| Failure::Negative(node.explain(&error)))?;
        let (own, shown) = (&report.name, quoted(group));
        match report.groups.remove(group) {
            Some(names) if !names.is_empty() => {
                Ok(Some(Self { names, application: application.into() }))
            }
            Some(_) => Err(Failure::Negative(format!("the group {shown} has no members"))),
            None if report.groups.is_empty() => {
                Err(Failure::Negative(format!("{own} knows of no group")))
            }
            None => Err(Failure::Negative(format!(
                "{own} knows no group {shown}; its groups are {}",
                some_of(report.groups.keys())
            ))),
        }
    }

    /// Gives `work` each member with its destination. It says what went wrong by itself, and tells
    /// whether it has succeeded.
    pub(super) async fn each(
        self,
        options: &ManyOptions,
        work: impl AsyncFn(&Name, String) -> bool + 'static,
    ) -> Result<(), Failure> {
        let (work, total) = (Rc::new(work), self.names.len());
        let mut failed: BTreeSet<_> = self.names.iter().cloned().collect();
        let run = async {
            let (mut waiting, mut running) = (self.names.into_iter(), JoinSet::new());
            loop {
                for name in waiting.by_ref().take(usize::from(options.parallel) - running.len()) {
                    let (work, destination) = (work.clone(), format!("{name}{}", self.application));
                    running
                        .spawn_local(async move { work(&name, destination).await.then_some(name) });
                }
                match running.join_next().await {
                    Some(Ok(Some(name))) => _ = failed.remove(&name),
                    Some(_) => {}
                    None => break,
                }
            }
        };
        LocalSet::new().run_until(run).await;
        let count = format!("{} of {} succeeded", total - failed.len(), counted(total, "node"));
        if failed.is_empty() {
            output::note(count);
            return Ok(());
        }
        output::note(format_args!("{count}; these failed: {}", listed(&failed, &Groups::new())));
        Err(Failure::Reported)
    }
}

/// Each member must get the same bytes, and a pipe gives them only once.
pub(super) fn check_rereadable(file: &Path) -> Result<(), Failure> {
    if file.metadata().is_ok_and(|details| !details.is_file() && !details.is_dir()) {
        return Err(Failure::BadInput(format!(
            "{} can be read only once; for a group or a queue, give it as standard input",
            quoted(file.as_os_str().as_encoded_bytes())
        )));
    }
    Ok(())
}

/// `text` with the name of its `member`, if it has one, before each line.
pub(super) fn named(member: Option<&Name>, text: &str) -> String {
    let Some(member) = member else { return text.into() };
    text.split_inclusive('\n').map(|line| format!("{member}: {line}")).collect()
}
