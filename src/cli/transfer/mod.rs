//! `outernet push` and `outernet pull`: making a folder like another, at one node or many.

mod live;
mod pull;
mod push;
mod report;

use std::{
    ffi::OsStr,
    io,
    os::unix::ffi::OsStrExt,
    path::Path,
    sync::{Arc, atomic::AtomicU64},
};

use self::report::{Far, Outcome};
pub(super) use self::{pull::Pull, push::Push};
use super::{
    Failure,
    many::{ManyOptions, Members},
    node_options::NodeOptions,
};
use crate::{
    ClientError,
    folder::{Local, Options, OwnFiles, Request},
    protocol::Name,
    text::{describe, quoted},
};

#[derive(clap::Args)]
struct Flags {
    #[command(flatten)]
    node: NodeOptions,
    /// Delete what the source does not have
    #[arg(long)]
    delete: bool,
    /// Delete even if the source is empty
    #[arg(long, requires = "delete")]
    force: bool,
    /// Neither copy nor delete what matches this pattern, written as in .gitignore
    #[arg(long, value_name = "PATTERN")]
    exclude: Vec<String>,
    /// Compare contents, and not only sizes and times
    #[arg(long)]
    checksum: bool,
    /// List what would change, and change nothing
    #[arg(long)]
    dry_run: bool,
    /// Print one JSON object for each node, and for each change of a dry run
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    many: ManyOptions,
}

/// What the transfers of one command share.
struct Job {
    flags: Flags,
    /// `NODE/APP` or `@GROUP/APP`.
    destination: String,
    request: Request,
    own: OwnFiles,
    /// The bytes of contents so far.
    progress: AtomicU64,
}

impl Job {
    /// `remote` is a destination, and then perhaps a path inside its folder.
    async fn new(mut flags: Flags, remote: &OsStr) -> Result<Self, Failure> {
        flags.node.find_node()?;
        let mut parts = remote.as_bytes().splitn(3, |&byte| byte == b'/');
        let [node, application, path] = [(); 3].map(|()| parts.next().unwrap_or_default());
        let destination =
            if application.is_empty() { node.into() } else { [node, application].join(&b'/') };
        let destination = String::from_utf8(destination).map_err(|_| {
            Failure::BadInput(format!("{} is no destination", quoted(remote.as_bytes())))
        })?;
        let options = Options {
            deletes: flags.delete,
            is_forced: flags.force,
            compares_contents: flags.checksum,
            is_dry_run: flags.dry_run,
            excluded: flags.exclude.clone(),
        };
        let request = Request::new(path, options).map_err(Failure::BadInput)?;
        let mut own = flags.node.client().own_files().await.map_err(|error| {
            let advice = if matches!(error, ClientError::Refused(_)) {
                "; the node that this talks to may be too old"
            } else {
                ""
            };
            Failure::Negative(flags.node.explain(&error) + advice)
        })?;
        own.home = own.home.or_else(|| flags.node.home_path());
        Ok(Self { flags, destination, request, own, progress: AtomicU64::new(0) })
    }

    /// Gives `transfer` the one node, or each member of the group.
    async fn for_each(
        self: &Arc<Self>,
        transfer: impl AsyncFn(&Arc<Self>, &Far) -> Outcome + 'static,
    ) -> Result<(), Failure> {
        let job = self.clone();
        let run = async move |far: Far| job.show(&far, &transfer(&job, &far).await);
        let Some(members) = Members::of(&self.destination, &self.flags.node).await? else {
            let is_ok = run(Far { member: None, destination: self.destination.clone() }).await;
            return if is_ok { Ok(()) } else { Err(Failure::Reported) };
        };
        let run = async move |name: &Name, destination| {
            run(Far { member: Some(name.clone()), destination }).await
        };
        members.each(&self.flags.many, run).await
    }

    fn local<'a>(&'a self, path: &'a Path) -> Local<'a> {
        let Self { request, own, progress, flags, .. } = self;
        Local { path, own, request, progress, patience: flags.node.client().timeout() / 2 }
    }
}

fn bad_input(error: io::Error) -> Failure {
    Failure::BadInput(describe(&error))
}
