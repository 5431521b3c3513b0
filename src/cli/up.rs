//! `outernet up`: runs nodes until a signal, and reloads them on SIGHUP.

use std::{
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
    banner::banner,
    block_on,
    home_option::{HomeOption, lock},
    log::{self, LogFormat},
    notify, proxy,
    signals::Signals,
};
use crate::{
    Daemon, FileError, Network, StartError,
    app::write_to_stdout,
    fleet::{Home, HomeLock, Token},
    lab::recording::Writer,
    network::NodeSpec,
    node::fleet::{Steward, join},
    protocol::Endpoint,
    telemetry::{Recorder, Records, Telemetry},
    text::{counted, describe},
};

/// All that blocks has a bound of its own: each application, each output, lookups and pages. A
/// reload can add applications, so the pool's ceiling is Linux's own, and nobody waits for a thread
/// that another holds. Threads are made only as they are needed.
const MOST_BLOCKING_THREADS: usize = 1 << 22;

#[derive(clap::Args)]
pub(super) struct Up {
    /// A network file [default: this machine's node in a fleet, or else the built-in demo]
    file: Option<PathBuf>,
    /// Run only this node; may be repeated
    #[arg(long = "node", value_name = "NAME")]
    nodes: Vec<String>,
    #[command(flatten)]
    options: RunOptions,
    /// To join with first.
    #[arg(skip)]
    token: Option<Token>,
    /// The one that runs, if no file does.
    #[arg(skip)]
    home: Option<(Home, HomeLock)>,
    /// For the demo's stores. Where none can be made, the demo runs without.
    #[arg(skip)]
    demo_folder: Option<TempDir>,
}

/// The flags that `up` and `join` share.
#[derive(clap::Args)]
pub(super) struct RunOptions {
    #[command(flatten)]
    pub(super) home: HomeOption,
    /// Dial links through this http:// or socks5:// proxy; a home remembers it, until `none`
    #[arg(long, value_name = "URL", env = "OUTERNET_PROXY", hide_env_values = true)]
    pub(super) proxy: Option<String>,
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
}

/// What runs, once it has started.
struct Started {
    daemon: Daemon,
    steward: Option<Steward>,
    admin: Option<JoinSet<()>>,
    _recording: Option<Writer>,
}

impl Up {
    pub(super) fn after_joining(token: Token, options: RunOptions) -> Self {
        Self {
            file: None,
            nodes: Vec::new(),
            options,
            token: Some(token),
            home: None,
            demo_folder: None,
        }
    }

    fn is_demo(&self) -> bool {
        self.file.is_none() && self.home.is_none()
    }

    pub(super) fn run(mut self) -> Result<(), Failure> {
        let home = match (&self.token, &self.file) {
            (Some(_), _) => Some(self.options.home.create()?),
            (None, Some(_)) => None,
            (None, None) => self.options.home.existing()?,
        };
        if let Some(home) = home {
            if !self.nodes.is_empty() {
                return Err(Failure::BadInput(format!(
                    "--node is for a network file, and the home {} has one node",
                    home.shown()
                )));
            }
            self.home = Some((home.clone(), lock(&home)?));
        }
        proxy::install(self.options.proxy.as_deref(), self.home.as_ref().map(|(home, _)| home))?;
        let temporary = || TempDir::with_prefix("outernet-demo-").ok();
        self.demo_folder = self.is_demo().then(temporary).flatten();
        let _log =
            log::start(self.options.log_format, LevelFilter::INFO, self.options.log_deliveries);
        let mut runtime = Builder::new_multi_thread();
        runtime.max_blocking_threads(MOST_BLOCKING_THREADS);
        block_on(runtime, self.serve())
    }

    async fn serve(&self) -> Result<(), Failure> {
        let signals = Signals::catch().map_err(|error| {
            Failure::negative(format_args!("cannot catch signals: {}", describe(&error)))
        })?;
        // A load can hang on its disk, and must not keep the process from stopping.
        let Started { mut daemon, steward, admin, _recording } = tokio::select! {
            started = self.start() => started?,
            () = signals.stop() => return Ok(()),
        };
        let follow_changes = async {
            match steward {
                Some(steward) => {
                    _ = tokio::join!(steward.run(&mut daemon), explain_reloads(&signals))
                }
                None => self.reload_on_request(&mut daemon, &signals).await,
            }
        };
        tokio::select! {
            () = follow_changes => {}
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

    async fn start(&self) -> Result<Started, Failure> {
        if let (Some(token), Some((home, lock))) = (&self.token, &self.home) {
            join(home, lock, token.clone()).await?;
        }
        let network = match self.home {
            Some(_) => None,
            None => Some(self.load().await.map_err(Failure::negative)??),
        };
        let (recorder, records) =
            self.options.record.is_some().then(Recorder::with_records).unzip();
        let telemetry = Arc::new(Telemetry::new(recorder.clone()));
        let admin = self.bind_admin(&telemetry).await?;
        let telemetry = (admin.is_some() || recorder.is_some()).then_some(telemetry);
        let started = match (network, &self.home) {
            (Some(network), _) => {
                self.start_nodes(network, telemetry).await.map(|daemon| (daemon, None))
            }
            (None, Some((home, lock))) => Steward::start(home.clone(), lock, telemetry)
                .await
                .map(|(daemon, steward)| (daemon, Some(steward))),
            (None, None) => unreachable!("with no home, a network is loaded"),
        };
        let (daemon, steward) = started.map_err(|error| match error {
            StartError::File(error) => error.into(),
            error => Failure::negative(error),
        })?;
        let map =
            admin.as_ref().map(|admin| format!("Live map: {}\n", admin.url())).unwrap_or_default();
        let admin = admin.map(Admin::serve);
        let specs = daemon.specs();
        // Only now, so that a start which fails leaves an earlier recording as it is.
        let recording = self.options.record.as_deref().zip(recorder.zip(records));
        let recording =
            recording.map(|(path, ends)| self.start_recording(path, &specs, ends)).transpose()?;
        // On a task of its own, because standard output may be blocked.
        tokio::spawn(write_to_stdout(
            banner(&daemon, &specs) + &map + "\n",
            Duration::from_secs(10),
        ));
        tracing::info!("listening: {}", counted(specs.len(), "node"));
        Ok(Started { daemon, steward, admin, _recording: recording })
    }

    async fn start_nodes(
        &self,
        network: Network,
        telemetry: Option<Arc<Telemetry>>,
    ) -> Result<Daemon, StartError> {
        let place = |(line, warning)| format!("{}:{line}: {warning}", network.source.name());
        let warnings: Vec<_> = network.warnings().map(place).collect();
        let builder =
            self.nodes.iter().fold(Daemon::builder(network), |builder, name| builder.node(name));
        let started = builder.with_telemetry(telemetry).start().await;
        if started.is_err() {
            // A daemon logs them once it runs. They may be why it does not, or name what it made.
            warnings.iter().for_each(|warning| tracing::warn!("{warning}"));
        }
        started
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
        let for_demo = || DEFAULT_ADMIN.parse().ok().filter(|_| self.is_demo());
        let Some(address) = self.options.admin.clone().or_else(for_demo) else { return Ok(None) };
        match Admin::bind(&address, telemetry.clone()).await {
            Ok(admin) => Ok(Some(admin)),
            Err(error) if self.options.admin.is_none() => {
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

/// A fleet's node has nothing to read again. Never ends.
async fn explain_reloads(signals: &Signals) {
    loop {
        notify::ready().await;
        signals.reload().await;
        notify::reloading().await;
        tracing::warn!("not reloaded: a fleet changes by `outernet apply`, at its owner");
    }
}
