//! `outernet up`: runs nodes until a signal, and reloads them on SIGHUP.

use std::{
    fmt::Write,
    net::Ipv4Addr,
    path::{Path, PathBuf},
    sync::Arc,
    time::Duration,
};

use clap::builder::FalseyValueParser;
use tempfile::TempDir;
use tokio::{
    runtime::Builder,
    task::{JoinHandle, JoinSet, spawn_blocking},
};
use tracing::level_filters::LevelFilter;

use super::{
    Failure,
    admin::{Admin, DEFAULT_ADMIN},
    block_on,
    log::{self, LogFormat},
    notify,
    signals::Signals,
};
use crate::{
    Daemon, FileError, Network, StartError,
    app::write_to_stdout,
    engine::walk,
    lab::recording::Writer,
    network::{Dials, NodeSpec, PeerSpec, Role},
    protocol::{Endpoint, Origin, Port, With},
    routing::Destination,
    telemetry::{Recorder, Records, Telemetry},
    text::{counted, describe},
};

/// All that blocks has a bound of its own: each application, each output, lookups and pages. A
/// reload can add applications, so the pool's ceiling is Linux's own, and nobody waits for a thread
/// that another holds. Threads are made only as they are needed.
const MOST_BLOCKING_THREADS: usize = 1 << 22;

#[derive(clap::Args)]
pub(super) struct Up {
    /// A network file [default: the built-in demo]
    file: Option<PathBuf>,
    /// Run only this node; may be repeated
    #[arg(long = "node", value_name = "NAME")]
    nodes: Vec<String>,
    /// Serve the live map, /metrics and /healthz here [default for the demo: 127.0.0.1:7080]
    #[arg(long, value_name = "ADDR", env = "OUTERNET_ADMIN")]
    admin: Option<Endpoint>,
    /// How to write the log
    #[arg(long, value_name = "FORMAT", env = "OUTERNET_LOG_FORMAT", value_enum, default_value_t)]
    log_format: LogFormat,
    /// Log each message and stream that ends here: its origin, destination, size and outcome
    #[arg(long, env = "OUTERNET_LOG_DELIVERIES", value_parser = FalseyValueParser::new())]
    log_deliveries: bool,
    /// Write every command and reply to this file, with bodies up to 64 KiB; `-` shows them here
    #[arg(long, value_name = "OUT.jsonl")]
    record: Option<PathBuf>,
    /// For the demo's stores. Where none can be made, the demo runs without.
    #[arg(skip)]
    demo_folder: Option<TempDir>,
}

impl Up {
    pub(super) fn run(mut self) -> Result<(), Failure> {
        let temporary = || TempDir::with_prefix("outernet-demo-").ok();
        self.demo_folder = self.file.is_none().then(temporary).flatten();
        let _log = log::start(self.log_format, LevelFilter::INFO, self.log_deliveries);
        let mut runtime = Builder::new_multi_thread();
        runtime.max_blocking_threads(MOST_BLOCKING_THREADS);
        block_on(runtime, self.serve())
    }

    async fn serve(&self) -> Result<(), Failure> {
        let signals = Signals::catch().map_err(|error| {
            Failure::negative(format_args!("cannot catch signals: {}", describe(&error)))
        })?;
        // A load can hang on its disk, and must not keep the process from stopping.
        let (mut daemon, admin, _recording) = tokio::select! {
            started = self.start() => started?,
            () = signals.stop() => return Ok(()),
        };
        tokio::select! {
            () = self.reload_on_request(&mut daemon, &signals) => {}
            () = signals.stop() => {}
        }
        // Healthy means listening, and that ends now.
        drop(admin);
        tracing::info!("stopping: messages in flight may finish; a second signal stops at once");
        tokio::select! {
            _ = async { tokio::join!(notify::stopping(), daemon.shutdown()) } => {
                tracing::info!("stopped");
            }
            () = signals.stop() => tracing::info!("stopped at once"),
        }
        Ok(())
    }

    /// The running nodes, the admin server's task, and the recording.
    async fn start(&self) -> Result<(Daemon, Option<JoinSet<()>>, Option<Writer>), Failure> {
        let network = self.load().await.map_err(Failure::negative)??;
        let (recorder, records) = self.record.is_some().then(Recorder::with_records).unzip();
        let telemetry = Arc::new(Telemetry::new(recorder.clone()));
        let admin = self.bind_admin(&telemetry).await?;
        let place = |(line, warning)| format!("{}:{line}: {warning}", network.source.name());
        let warnings: Vec<_> = network.warnings().map(place).collect();
        let builder =
            self.nodes.iter().fold(Daemon::builder(network), |builder, name| builder.node(name));
        let telemetry = (admin.is_some() || recorder.is_some()).then_some(telemetry);
        let started = builder.with_telemetry(telemetry).start().await;
        if started.is_err() {
            // A daemon logs them once it runs. They may be why it does not, or name what it made.
            warnings.iter().for_each(|warning| tracing::warn!("{warning}"));
        }
        let daemon = started.map_err(|error| match error {
            StartError::File(error) => error.into(),
            error => Failure::negative(error),
        })?;
        let map =
            admin.as_ref().map(|admin| format!("Live map: {}\n", admin.url())).unwrap_or_default();
        let admin = admin.map(Admin::serve);
        let specs = daemon.specs();
        // Only now, so that a start which fails leaves an earlier recording as it is.
        let recording = self.record.as_deref().zip(recorder.zip(records));
        let recording =
            recording.map(|(path, ends)| self.start_recording(path, &specs, ends)).transpose()?;
        // On a task of its own, because standard output may be blocked.
        tokio::spawn(write_to_stdout(
            banner(&daemon, &specs) + &map + "\n",
            Duration::from_secs(10),
        ));
        tracing::info!("listening: {}", counted(specs.len(), "node"));
        Ok((daemon, admin, recording))
    }

    async fn reload_on_request(&self, daemon: &mut Daemon, signals: &Signals) {
        loop {
            notify::ready().await;
            signals.reload().await;
            notify::reloading().await;
            self.reload(daemon).await;
        }
    }

    fn load(&self) -> JoinHandle<Result<Network, FileError>> {
        let (file, folder) =
            (self.file.clone(), self.demo_folder.as_ref().map(|folder| folder.path().to_owned()));
        spawn_blocking(move || file.map_or_else(|| Network::demo(folder.as_deref()), Network::load))
    }

    fn start_recording(
        &self,
        path: &Path,
        running: &[Arc<NodeSpec>],
        (recorder, records): (Recorder, Records),
    ) -> Result<Writer, Failure> {
        let refuse = |why: &str| {
            Failure::BadInput(format!("--record cannot write {}: {why}", path.display()))
        };
        if self
            .file
            .as_ref()
            .is_some_and(|file| path.canonicalize().ok() == file.canonicalize().ok())
        {
            return Err(refuse("it is the network file"));
        }
        let (file, nodes) = (
            Some(path).filter(|path| *path != Path::new("-")),
            running.iter().map(|node| node.name.to_string()),
        );
        Writer::start(file, nodes.collect(), recorder, records)
            .map_err(|error| refuse(&describe(&error)))
    }

    async fn bind_admin(&self, telemetry: &Arc<Telemetry>) -> Result<Option<Admin>, Failure> {
        let for_demo = || DEFAULT_ADMIN.parse().ok().filter(|_| self.file.is_none());
        let Some(address) = self.admin.clone().or_else(for_demo) else { return Ok(None) };
        match Admin::bind(&address, telemetry.clone()).await {
            Ok(admin) => Ok(Some(admin)),
            Err(error) if self.admin.is_none() => {
                tracing::warn!(
                    "no live map, because {address} cannot be used: {}; try --admin",
                    describe(&error)
                );
                Ok(None)
            }
            Err(error) => Err(Failure::negative(format_args!(
                "--admin cannot listen on {address}: {}",
                describe(&error)
            ))),
        }
    }

    async fn reload(&self, daemon: &mut Daemon) {
        let reloaded = match self.load().await {
            Ok(Ok(network)) => daemon.reload(network).await.map_err(|error| error.to_string()),
            Ok(Err(error)) => Err(error.to_string()),
            Err(error) => Err(error.to_string()),
        };
        match reloaded.inspect_err(|_| daemon.count_failed_reload()) {
            Ok(()) => tracing::info!("reloaded: {}", counted(daemon.specs().len(), "node")),
            Err(why) => tracing::error!(
                "not reloaded, so the old network stays: {}",
                why.replace("\n   ", ";")
            ),
        }
    }
}

/// Where each port listens, and something to try.
fn banner(daemon: &Daemon, running: &[Arc<NodeSpec>]) -> String {
    let width = running.iter().map(|node| node.name.as_str().len()).max().unwrap_or(0);
    let mut text = String::new();
    for node in running {
        for (port, details) in &node.ports {
            let name = if port.is_local() { node.name.as_str() } else { "" };
            let listen = match details.listen.endpoint() {
                Some(listen) => listen.with_addresses(&daemon.bound(listen)),
                None => details.listen.to_string(),
            };
            let fault = node
                .faults
                .get(port)
                .map(|fault| format!(", with a fault: {fault}"))
                .unwrap_or_default();
            let (port, role) = (port.number(), role(node, &details.role));
            writeln!(text, "{name:width$}  port {port:<3} {listen:21} {role}{fault}")
                .expect("a String has room");
        }
        for (name, app) in &node.apps {
            text += &format!("{:width$}  {}/{name}: {app}\n", "", node.name);
        }
        if let Some(folder) = &node.store {
            text += &format!("{:width$}  store    {}\n", "", folder.display());
        }
        for forward in &node.forwards {
            let listen = forward.listen.with_addresses(&daemon.bound(&forward.listen));
            text += &format!("{:width$}  forward  {listen:21} to {}\n", "", forward.to);
        }
    }
    if let Some(first) = running.first()
        && let Some((port, destination)) = example_session(daemon.network(), first)
        && let Some(listen) = first.ports[&port].listen.endpoint()
    {
        let netcat = listen.netcat().replacen("nc", "nc -N", 1);
        text +=
            &format!("\nTry: printf 'TO:{destination}\\nDATA\\nHELLO\\n.\\nQUIT\\n' | {netcat}\n");
        text += "With ncat or BusyBox's nc, leave out -N.\n";
    }
    text
}

fn role(node: &NodeSpec, role: &Role) -> String {
    match role {
        Role::Application => match &node.app {
            Some(app) => format!("application: {app}"),
            None => "no main application".into(),
        },
        Role::Terminal => "terminal".into(),
        Role::Link(PeerSpec { address, capabilities, neighbour, dials, .. }) => {
            let kind = if capabilities.is_plain() { "plain link" } else { "link" };
            match neighbour {
                Some(far) if *dials == Dials::FarEnd => {
                    format!("{kind} to {}:{}, which dials in", far.node, far.port)
                }
                Some(far) => format!("{kind} to {}:{} at {address}", far.node, far.port),
                None => format!("{kind} to {address}"),
            }
        }
    }
}

/// A port of `node` to type into, and the farthest node that takes a message from there.
fn example_session<'a>(network: &'a Network, node: &'a NodeSpec) -> Option<(Port, &'a str)> {
    const MOST_TRIED: usize = 64;
    let is_open_terminal = |port: &Port| {
        node.ports[port].role == Role::Terminal && node.admits(*port, Ipv4Addr::LOCALHOST.into())
    };
    // Of equals the last wins, so the terminal is preferred.
    let ports = [Some(Port::LOCAL), node.ports.keys().copied().rfind(is_open_terminal)];
    let start = network.position(node.name.as_str()).ok()?;
    let mut sessions = Vec::new();
    for far in network.nodes.iter().take(MOST_TRIED).chain([&network.nodes[start]]) {
        let name = far.name.as_str();
        let reply = walk(network, start, Some(Destination::Name(name)));
        let Some(last) = reply.path.last().filter(|last| last.port == Some(Port::LOCAL)) else {
            continue;
        };
        let terms = network.node(last.node()).ok()?.terms(None).ok()?;
        for port in ports.into_iter().flatten() {
            let origin = Some(Origin { node: node.name.clone(), port });
            if terms.check(&With { origin, ..With::default() }).is_ok() {
                sessions.push((reply.path.len(), port, name));
            }
        }
    }
    let (_, port, name) = sessions.into_iter().max_by_key(|(hops, ..)| *hops)?;
    Some((port, name))
}
