//! The node of a home, and the tasks that keep it in step with its fleet.
//!
//! The `owner` makes each change and records it. Its `courier` brings views to members, and its
//! `door` takes their calls and those of joining machines. A `member` runs the views that it gets.
//! A machine that has no link yet reaches the owner as the `guest` of a relay, which is how it can `join`.

mod carried_views;
mod commands;
mod courier;
mod door;
mod former;
mod guest;
mod join;
mod ledger;
mod member;
mod owner;
mod restore;
mod talk;
mod tasks;

use std::{
    fs::{self, Permissions},
    io,
    os::unix::fs::PermissionsExt,
    path::Path,
    sync::Arc,
    time::Duration,
};

use tokio::{
    net::{UnixListener, UnixStream},
    sync::mpsc,
    task::{JoinSet, spawn_blocking},
    time::sleep,
};

pub(crate) use self::{
    commands::{Command, Denial, Outcome, Request, ask_owner},
    join::{JoinError, join},
};
use self::{member::Member, owner::Owner};
use super::{
    Daemon, Node, StartError, attach,
    reception::{Reception, Visitor},
};
use crate::{
    fleet::{Home, HomeLock},
    identity::SecretKey,
    network::Network,
    protocol::{Name, Port, Report},
    telemetry::Telemetry,
    text::{FileError, describe},
    transport::LocalStream,
};

/// So many visitors are served at a time, and as many more may wait.
const MOST_VISITORS: usize = 512;

/// Does a node's part in its fleet, for as long as it is run.
pub(crate) struct Steward {
    role: Role,
    _local_port: JoinSet<()>,
}

enum Role {
    Owner(Box<Owner>),
    Member(Box<Member>),
}

impl Steward {
    /// Starts the node of `home`.
    pub(crate) async fn start(
        home: Home,
        _: &HomeLock,
        telemetry: Option<Arc<Telemetry>>,
    ) -> Result<(Daemon, Self), StartError> {
        let (membership, key) =
            on_disk(&home, |home| Ok((home.membership()?, home.key()?))).await?;
        let socket = listen(&home.socket(), 0o660)?;
        let launch = Launch { name: membership.name.clone(), key, telemetry };
        let (daemon, role) = if membership.is_owner() {
            let (daemon, owner) = Owner::start(home, membership, launch).await?;
            (daemon, Role::Owner(owner.into()))
        } else {
            let (daemon, member) = Member::start(home, membership, launch).await?;
            (daemon, Role::Member(member.into()))
        };
        let (node, mut local_port) = (daemon.first_node(), JoinSet::new());
        local_port.spawn(async move {
            loop {
                let stream = LocalStream::new(accept(&socket).await);
                attach(&node, Port::LOCAL, Box::new(stream), None);
            }
        });
        Ok((daemon, Self { role, _local_port: local_port }))
    }

    /// Never ends.
    pub(crate) async fn run(self, daemon: &mut Daemon) {
        match self.role {
            Role::Owner(owner) => owner.run(daemon).await,
            Role::Member(member) => member.run(daemon).await,
        }
    }
}

/// What starts the daemon of either role.
struct Launch {
    name: Name,
    key: SecretKey,
    telemetry: Option<Arc<Telemetry>>,
}

impl Launch {
    async fn start(&self, network: Arc<Network>) -> Result<Daemon, StartError> {
        let builder = Daemon::builder_of(network).node(self.name.as_str());
        builder.with_key(self.key.clone()).with_telemetry(self.telemetry.clone()).start().await
    }
}

/// Has `serve` take each visitor of `node` on a task of its own. Never ends.
fn receive_visitors<F: Future<Output = ()> + Send + 'static>(
    node: &Node,
    annotate: impl Fn(&mut Report) + Send + Sync + 'static,
    serve: impl Fn(Visitor) -> F + Send + 'static,
) -> impl Future<Output = ()> + Send + 'static {
    let (visitors, mut waiting) = mpsc::channel(MOST_VISITORS);
    let annotate = Box::new(annotate);
    _ = node.reception.set(Reception { visitors, annotate, owner_seen_at: None.into() });
    async move {
        let mut serving = JoinSet::new();
        loop {
            tokio::select! {
                Some(visitor) = waiting.recv(), if serving.len() < MOST_VISITORS => {
                    serving.spawn(serve(visitor));
                }
                Some(_) = serving.join_next() => {}
                else => return,
            }
        }
    }
}

/// Runs `work`, which blocks on the home's disk or takes long.
async fn on_disk<T: Send + 'static>(
    home: &Home,
    work: impl FnOnce(&Home) -> Result<T, FileError> + Send + 'static,
) -> Result<T, FileError> {
    let own = home.clone();
    let done = spawn_blocking(move || work(&own)).await;
    done.map_err(|error| FileError::whole_file(&home.shown(), error))?
}

/// The home's lock is held, so a socket that is there is a dead node's.
fn listen(path: &Path, mode: u32) -> Result<UnixListener, FileError> {
    _ = fs::remove_file(path);
    let bind = || {
        let listener = UnixListener::bind(path)?;
        fs::set_permissions(path, Permissions::from_mode(mode))?;
        io::Result::Ok(listener)
    };
    bind().map_err(|error| {
        let cause = match error.kind() {
            io::ErrorKind::InvalidInput => {
                "a socket's path may have about 100 bytes; use a shorter --home".into()
            }
            _ => describe(&error),
        };
        FileError::whole_file(
            &path.display().to_string(),
            format_args!("cannot listen here: {cause}"),
        )
    })
}

async fn accept(listener: &UnixListener) -> UnixStream {
    loop {
        match listener.accept().await {
            Ok((stream, _)) => return stream,
            // Most likely the process is out of descriptors.
            Err(_) => sleep(Duration::from_millis(50)).await,
        }
    }
}
