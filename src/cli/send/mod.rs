//! `outernet send`: files, folders or lines as messages, and what became of each.

mod input;
mod off_thread;
mod one_by_one;
mod pipelined;
mod report;

use std::{ffi::OsString, path::PathBuf, time::Duration};

pub(super) use input::{is_stdin, keep_stdin, open_message};

use super::{
    Failure,
    many::{ManyOptions, Members, check_rereadable, named},
    node_options::NodeOptions,
    output,
};
use crate::{protocol::Name, text::parse_duration};

#[derive(clap::Args, Clone)]
pub(super) struct Send {
    #[command(flatten)]
    node: NodeOptions,
    /// Try again and resume, until there has been no progress for this long, such as 10m
    #[arg(long, value_name = "TIME", value_parser = parse_duration)]
    retry: Option<Duration>,
    /// Succeed once a store on the way has the message
    #[arg(long)]
    queue: bool,
    /// Your own id, so that running the command again delivers nothing twice
    #[arg(long, value_name = "KEY")]
    id: Option<OsString>,
    /// Send each file under a folder, named from the folder's own name down
    #[arg(short, long, conflicts_with = "lines")]
    recursive: bool,
    /// Send each line as a message, as it comes
    #[arg(long)]
    lines: bool,
    /// Print one JSON object for each message
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    many: ManyOptions,
    /// A name, an X.400 address, an IPv4 address, or @GROUP
    #[arg(value_name = "DEST")]
    destination: String,
    /// One message each; `-` is standard input [default: standard input]
    #[arg(value_name = "FILE", default_value = "-", hide_default_value = true)]
    files: Vec<PathBuf>,
    /// The one of a group that this is for.
    #[arg(skip)]
    member: Option<Name>,
}

impl Send {
    pub(super) async fn run(mut self) -> Result<(), Failure> {
        self.node.find_node()?;
        let Some(members) = Members::of(&self.destination, &self.node).await? else {
            return self.send_to_one().await;
        };
        self.files.iter().try_for_each(|file| check_rereadable(file))?;
        // A mistyped name is told once, and not for each member.
        input::measure(&self.files, self.recursive)?;
        if self.files.iter().any(|file| is_stdin(file)) {
            keep_stdin().await?;
        }
        let options = self.many.clone();
        let send = async move |name: &Name, destination| {
            let sent = Self { member: Some(name.clone()), destination, ..self.clone() }
                .send_to_one()
                .await;
            if let Some(message) = sent.as_ref().err().and_then(Failure::message) {
                output::note(named(Some(name), &format!("error: {message}")));
            }
            sent.is_ok()
        };
        members.each(&options, send).await
    }

    fn note(&self, text: impl ToString) {
        output::note(named(self.member.as_ref(), &text.to_string()));
    }

    async fn send_to_one(self) -> Result<(), Failure> {
        match self.retry.is_some()
            || self.queue
            || self.id.is_some()
            || self.recursive
            || self.lines
        {
            true => self.pipelined().await,
            false => self.one_by_one().await,
        }
    }
}
