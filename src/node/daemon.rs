//! Runs the nodes of a network on real sockets: start, reload and shutdown.

use std::{
    collections::{HashMap, HashSet},
    fmt, io, mem,
    net::SocketAddr,
    sync::{Arc, atomic::Ordering},
};

use tokio::task::{JoinSet, spawn_blocking};
use tokio_util::sync::CancellationToken;

use super::{
    config::Setup,
    listen::supervise,
    renewal::remind,
    state::{Node, Running},
};
use crate::{
    app::{App, Apps, Mailbox, MailboxSender},
    identity::{Credentials, Folder, Keyring, SecretKey},
    network::{Application, Limits, Network, NodeSpec},
    protocol::{Endpoint, Name},
    store::{Os, Store},
    telemetry::Telemetry,
    text::{FileError, describe},
    transport::{Listener, TcpDialler, listen},
};

/// Why nodes could not be started.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum StartError {
    /// The network has no node of that name, or one of its certificates cannot be used.
    #[error(transparent)]
    File(#[from] FileError),
    /// A port cannot listen on its address.
    #[error("{node} port {port} cannot listen on {address}: {}", describe(cause))]
    #[non_exhaustive]
    Listen {
        /// The node's name.
        node: String,
        /// The protocol port.
        port: u16,
        /// The TCP address.
        address: String,
        /// What the system said.
        cause: io::Error,
    },
    /// A node's application or store cannot be made ready.
    #[error("{node}: {cause}")]
    #[non_exhaustive]
    Application {
        /// The node's name.
        node: String,
        /// What went wrong.
        cause: io::Error,
    },
}

/// Chooses which nodes of a network to run, and which deliver to this program.
#[derive(Debug)]
#[must_use]
pub struct DaemonBuilder {
    network: Arc<Network>,
    only: Vec<String>,
    mailboxes: HashMap<String, MailboxSender>,
    telemetry: Option<Arc<Telemetry>>,
    key: Option<SecretKey>,
}

impl DaemonBuilder {
    /// Runs `name`, and leaves the nodes that are never named to other processes.
    pub fn node(mut self, name: &str) -> Self {
        self.only.push(name.into());
        self
    }

    /// Takes the messages that reach port 0 of `node`, in place of its `app`.
    ///
    /// They are held in memory, under the limits `held_message` and `held_total`.
    pub fn mailbox(&mut self, node: &str) -> Mailbox {
        let (sender, mailbox) = MailboxSender::with_mailbox();
        self.mailboxes.insert(node.into(), sender);
        mailbox
    }

    pub(crate) fn with_telemetry(self, telemetry: Option<Arc<Telemetry>>) -> Self {
        Self { telemetry, ..self }
    }

    /// For the one node of a fleet that it runs.
    pub(super) fn with_key(self, key: SecretKey) -> Self {
        Self { key: Some(key), ..self }
    }

    /// Starts the nodes on the current tokio runtime. When this returns, every port is listening.
    pub async fn start(self) -> Result<Daemon, StartError> {
        let Self { network, only, mailboxes, telemetry, key } = self;
        for name in mailboxes.keys() {
            network.node(name)?;
        }
        let mut daemon = Daemon {
            network: network.clone(),
            only,
            mailboxes,
            telemetry,
            key,
            nodes: Vec::new(),
            credentials: HashMap::new(),
            sockets: HashMap::new(),
            listening: JoinSet::new(),
            stop_listening: CancellationToken::new(),
            draining: JoinSet::new(),
        };
        daemon.run(network).await?;
        Ok(daemon)
    }
}

type Sockets = HashMap<Endpoint, Vec<Arc<Listener>>>;

fn bound(sockets: &Sockets, listen: &Endpoint) -> Vec<SocketAddr> {
    sockets.get(listen).into_iter().flatten().filter_map(|socket| socket.address()).collect()
}

/// The store that `spec` names. One that was open `before` a reload stays so.
async fn open_store(
    spec: &NodeSpec,
    limits: &Limits,
    before: Option<&Arc<Store>>,
) -> io::Result<Option<Arc<Store>>> {
    let Some(folder) = &spec.store else { return Ok(None) };
    if let Some(store) = before.filter(|store| store.folder() == folder) {
        return Ok(Some(store.clone()));
    }
    let (limits, inboxes) = (Arc::new(limits.clone()), spec.inboxes().cloned().collect());
    Store::open(Arc::new(Os), folder.clone(), spec.name.clone(), limits, inboxes).await.map(Some)
}

/// Running nodes. Dropping it stops them at once; [`shutdown`](Self::shutdown) is the gentle way.
pub struct Daemon {
    network: Arc<Network>,
    /// Empty for every node.
    only: Vec<String>,
    mailboxes: HashMap<String, MailboxSender>,
    telemetry: Option<Arc<Telemetry>>,
    key: Option<SecretKey>,
    nodes: Vec<Running>,
    /// Of the nodes that have a TLS link.
    credentials: HashMap<Name, Arc<Credentials>>,
    sockets: Sockets,
    listening: JoinSet<()>,
    stop_listening: CancellationToken,
    draining: JoinSet<()>,
}

impl Daemon {
    /// Starts every node of `network`, each with the `app` that its file gives it.
    pub async fn start(network: Network) -> Result<Self, StartError> {
        Self::builder(network).start().await
    }

    /// For running some of the nodes, or receiving their messages in this program.
    pub fn builder(network: Network) -> DaemonBuilder {
        Self::builder_of(Arc::new(network))
    }

    pub(super) fn builder_of(network: Arc<Network>) -> DaemonBuilder {
        DaemonBuilder {
            network,
            only: Vec::new(),
            mailboxes: HashMap::new(),
            telemetry: None,
            key: None,
        }
    }

    /// Stops accepting, lets bodies in flight finish and be answered, and returns within
    /// `drain_timeout`.
    pub async fn shutdown(mut self) {
        self.pause_listening().await;
        self.sockets.clear();
        // All at once, or the later ones would report their links to the earlier as down.
        self.nodes.iter().for_each(|node| node.0.context.shutdown.drain());
        mem::take(&mut self.nodes).into_iter().for_each(|node| self.drain(node));
        while self.draining.join_next().await.is_some() {}
    }

    /// Moves to another version of the network. After an error nothing has changed.
    pub(crate) async fn reload(
        &mut self,
        network: impl Into<Arc<Network>>,
    ) -> Result<(), StartError> {
        self.run(network.into()).await
    }

    /// Counts a reload that failed, here or while its file was read.
    pub(crate) fn count_failed_reload(&self) {
        for node in &self.nodes {
            node.0.config().has_refused_reload.store(true, Ordering::Relaxed);
        }
        self.telemetry.iter().for_each(|telemetry| telemetry.count_failed_reload());
    }

    pub(crate) fn network(&self) -> &Arc<Network> {
        &self.network
    }

    /// The real addresses of the port that listens on `listen`.
    pub(crate) fn bound(&self, listen: &Endpoint) -> Vec<SocketAddr> {
        bound(&self.sockets, listen)
    }

    pub(super) fn first_node(&self) -> Arc<Node> {
        self.nodes[0].0.clone()
    }

    pub(crate) fn specs(&self) -> Vec<Arc<NodeSpec>> {
        self.nodes.iter().map(|node| node.0.config().spec.clone()).collect()
    }

    async fn run(&mut self, network: Arc<Network>) -> Result<(), StartError> {
        if network.fleet.is_some() != self.key.is_some() {
            let why =
                "has an `owner`, so its nodes run from their homes; name no file, and give --home";
            return Err(FileError::whole_file(network.source.name(), why).into());
        }
        let specs = self.chosen(&network)?;
        // Sockets come first: if another process runs these nodes, its inboxes must not be tidied.
        let sockets = self.bind(&specs).await?;
        let setups = self.prepare(&network, specs).await?;
        for (line, warning) in network.warnings() {
            tracing::warn!("{}:{line}: {warning}", network.source.name());
        }
        let runs = |name: &Name| setups.iter().any(|setup| setup.spec.name == *name);
        network.describe_faults(runs).for_each(|(_, fault)| tracing::warn!("{fault}"));
        for setup in &setups {
            let warnings = network.listener_warnings(&setup.spec, |listen| bound(&sockets, listen));
            warnings.for_each(|warning| tracing::warn!("{warning}"));
        }

        self.pause_listening().await;
        if let Some(telemetry) = &self.telemetry {
            telemetry.show(network.clone(), setups.iter().map(|setup| &*setup.spec));
        }
        self.watch_certificates(&setups);
        let mut before: HashMap<Name, Running> = mem::take(&mut self.nodes)
            .into_iter()
            .map(|node| (node.0.context.name.clone(), node))
            .collect();
        for setup in setups {
            let spec = setup.spec.clone();
            let node = match before.remove(&spec.name) {
                Some(node) => {
                    node.0.reconfigure(setup);
                    node
                }
                None => Running(Node::new(setup, TcpDialler, self.telemetry.clone())),
            };
            let listeners = spec.listeners().flat_map(|(entrance, address)| {
                sockets[address].iter().map(move |socket| (entrance.clone(), socket.clone()))
            });
            let stop = self.stop_listening.clone().cancelled_owned();
            self.listening.spawn(supervise(node.0.clone(), listeners.collect(), stop));
            self.nodes.push(node);
        }
        before.into_values().for_each(|node| self.drain(node));
        (self.network, self.sockets) = (network, sockets);
        Ok(())
    }

    fn chosen(&self, network: &Network) -> Result<Vec<Arc<NodeSpec>>, FileError> {
        let named = self.only.iter().map(|name| Ok(&network.node(name)?.name));
        let named = named.collect::<Result<HashSet<_>, FileError>>()?;
        let is_chosen = |spec: &&Arc<NodeSpec>| named.is_empty() || named.contains(&spec.name);
        Ok(network.nodes.iter().filter(is_chosen).cloned().collect())
    }

    /// The sockets for `specs`. Those that are open already stay so, and lose no connection.
    async fn bind(&self, specs: &[Arc<NodeSpec>]) -> Result<Sockets, StartError> {
        let mut sockets = Sockets::new();
        for spec in specs {
            for (entrance, address) in spec.listeners() {
                let open =
                    match self.sockets.get(address).filter(|_| !sockets.contains_key(address)) {
                        Some(open) => Ok(open.clone()),
                        None => {
                            listen(address).await.map(|new| new.into_iter().map(Arc::new).collect())
                        }
                    };
                let open = open.map_err(|cause| StartError::Listen {
                    node: spec.name.to_string(),
                    port: entrance.port().number(),
                    address: address.to_string(),
                    cause,
                })?;
                sockets.insert(address.clone(), open);
            }
        }
        Ok(sockets)
    }

    async fn prepare(
        &self,
        network: &Arc<Network>,
        specs: Vec<Arc<NodeSpec>>,
    ) -> Result<Vec<Setup>, StartError> {
        let configs: HashMap<_, _> =
            self.nodes.iter().map(|node| (&node.0.context.name, node.0.config())).collect();
        let mut setups = Vec::new();
        for spec in specs {
            let name = &spec.name;
            let credentials = self.load_credentials(network, &spec).await?;
            let before = configs.get(name).map(|config| &config.apps);
            let apps = self.prepare_apps(&spec, network, before).await;
            let apps =
                apps.map_err(|cause| StartError::Application { node: name.to_string(), cause })?;
            let before = configs.get(name).and_then(|config| config.store.as_ref());
            let store = open_store(&spec, &network.limits, before).await;
            let store =
                store.map_err(|cause| StartError::Application { node: name.to_string(), cause })?;
            let limits = network.limits.clone();
            setups.push(Setup { spec, network: network.clone(), limits, apps, credentials, store });
        }
        Ok(setups)
    }

    async fn prepare_apps(
        &self,
        spec: &NodeSpec,
        network: &Network,
        before: Option<&Apps>,
    ) -> io::Result<Apps> {
        let prepare = async |name: Option<&str>, app: &Application| {
            App::prepare(&app.spec, spec, network, before.and_then(|apps| apps.get(name))).await
        };
        let mut apps = Apps::from(match (self.mailboxes.get(spec.name.as_str()), &spec.app) {
            (Some(sender), _) => App::Mailbox(sender.clone()),
            (None, Some(app)) => prepare(None, app).await?,
            // The node's terms let no session come this far.
            (None, None) => App::Discard,
        });
        for (name, app) in &spec.apps {
            apps.named.insert(name.clone(), prepare(Some(name.as_str()), app).await?);
        }
        Ok(apps)
    }

    /// `None` for a node with no TLS link. A flawed certificate never replaces a good one.
    async fn load_credentials(
        &self,
        network: &Network,
        spec: &NodeSpec,
    ) -> Result<Option<Arc<Credentials>>, FileError> {
        if let (Some(fleet), Some(key)) = (&network.fleet, &self.key) {
            let keyring = Keyring::new(spec.name.clone(), key.clone(), fleet);
            return Ok(Some(Arc::new(Credentials::Keys(keyring))));
        }
        let Some(folder) = Folder::of(network, spec) else { return Ok(None) };
        let (file, name) = (network.source.name(), spec.name.clone());
        let loaded = spawn_blocking(move || Credentials::load(&folder, &name)).await;
        let new = loaded.map_err(|error| FileError::whole_file(file, error))??;
        if self.credentials.get(&spec.name).is_some_and(|old| old.flaw().is_none())
            && let Some(flaw) = new.flaw()
        {
            let why = format_args!("{} keeps its good certificate, because {flaw}", spec.name);
            return Err(FileError::whole_file(file, why));
        }
        Ok(Some(Arc::new(new)))
    }

    /// Reports on the certificates of `setups`, in the log and the metrics, until the next reload.
    fn watch_certificates(&mut self, setups: &[Setup]) {
        self.credentials.clear();
        for Setup { spec, credentials, .. } in setups {
            let Some(credentials) = credentials else { continue };
            self.credentials.insert(spec.name.clone(), credentials.clone());
            let reminders = remind(spec.name.clone(), credentials.clone());
            let stop = self.stop_listening.clone();
            self.listening.spawn(async move { _ = stop.run_until_cancelled(reminders).await });
        }
        if let Some(telemetry) = &self.telemetry {
            telemetry.show_certificates(&self.credentials);
        }
    }

    /// New connections wait in the sockets' backlogs meanwhile.
    async fn pause_listening(&mut self) {
        mem::take(&mut self.stop_listening).cancel();
        while self.listening.join_next().await.is_some() {}
    }

    fn drain(&mut self, node: Running) {
        while self.draining.try_join_next().is_some() {}
        self.draining.spawn(async move {
            let node = node;
            node.0.drain().await;
        });
    }
}

impl Drop for Daemon {
    /// The tasks that accept end only later, and the addresses must be free when this returns.
    fn drop(&mut self) {
        self.sockets.values().flatten().for_each(|socket| socket.close());
    }
}

impl fmt::Debug for Daemon {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let nodes: Vec<_> = self.nodes.iter().map(|node| node.0.context.name.as_str()).collect();
        f.debug_struct("Daemon").field("nodes", &nodes).finish_non_exhaustive()
    }
}
