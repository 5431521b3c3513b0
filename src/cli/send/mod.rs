//! `outernet send`: files, folders or lines as messages, and what became of each.

mod input;
mod off_thread;
mod one_by_one;
mod pipelined;
mod report;

use std::{ffi::OsString, path::PathBuf};

pub(super) use input::open_message;

use super::{Failure, node_options::NodeOptions};

#[derive(clap::Args)]
pub(super) struct Send {
    #[command(flatten)]
    node: NodeOptions,
    /// Try again and resume, until there has been no progress for this long, such as 10m
    #[arg(long, value_name = "TIME")]
    retry: Option<humantime::Duration>,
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
    /// A name, an X.400 address or an IPv4 address
    #[arg(value_name = "DEST")]
    destination: String,
    /// One message each; `-` is standard input [default: standard input]
    #[arg(value_name = "FILE", default_value = "-", hide_default_value = true)]
    files: Vec<PathBuf>,
}

impl Send {
    pub(super) async fn run(self) -> Result<(), Failure> {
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
