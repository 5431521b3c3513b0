//! What a node knows of the peer on one port, from one reload to the next.

use std::{
    collections::HashMap,
    mem,
    sync::{
        Arc,
        atomic::{AtomicBool, AtomicUsize, Ordering},
    },
    time::Duration,
};

use parking_lot::Mutex;
use tokio::time::timeout;
use tokio_util::sync::CancellationToken;

use super::{
    context::NodeContext, dial_queue::DialQueue, faulty::FaultSwitch, health::Health,
    pending::PendingOffers, pool::PoolKey, spares::Spares,
};
use crate::{
    engine::LinkState,
    identity::Credentials,
    network::{Dials, Limits, LinkFault, PeerSpec},
    protocol::{Name, Port},
    telemetry::Topic,
    transport::BufferedStream,
};

/// The settings of one link, in one version of the network file.
pub(crate) struct PeerConfig {
    pub(crate) spec: PeerSpec,
    pub(crate) limits: Arc<Limits>,
    pub(crate) fault: Option<LinkFault>,
    /// Its sessions are paths of seals, which watch them by themselves.
    pub(crate) is_sealed: bool,
    /// With these, a link to another node of the file is TLS.
    pub(crate) credentials: Option<Arc<Credentials>>,
}

impl PeerConfig {
    /// The peer's name, if it is a node of the file.
    pub(crate) fn neighbour(&self) -> Option<&Name> {
        self.spec.neighbour.as_ref().map(|neighbour| &neighbour.node)
    }

    /// For a TLS link: this node's credentials, and the name that the other end must prove.
    pub(crate) fn tls(&self) -> Option<(&Credentials, &Name)> {
        Some((self.credentials.as_ref()?, self.neighbour()?))
    }

    /// Whether a handshake under the settings `before` proved what is asked now.
    pub(crate) fn keeps_proof(&self, before: &Self) -> bool {
        match (self.tls(), before.tls()) {
            (Some((new, name)), Some((old, proven))) => {
                name == proven && new.keeps_proof(old, name)
            }
            (new, old) => new.is_none() && old.is_none(),
        }
    }

    /// Whether a connection that was dialled under the settings `before` may go on as it is.
    pub(crate) fn keeps_connections(&self, before: &Self) -> bool {
        self.spec.is_same_link(&before.spec) && self.keeps_proof(before)
    }
}

/// The far end of one link.
pub(crate) struct Peer {
    pub(crate) port: Port,
    pub(super) node: Arc<NodeContext>,
    settings: Mutex<Settings>,
    pub(crate) health: Arc<Health>,
    pub(crate) spares: Spares,
    pub(super) dials: DialQueue,
    /// Counts through the former addresses, which are known to have worked, and then the new one.
    pub(super) address_turn: AtomicUsize,
    pub(crate) fault: Arc<FaultSwitch>,
    pub(super) pending: PendingOffers,
    /// On a plain link, by client: its last connection, while the peer may still be reading it.
    lingering: Mutex<HashMap<u64, CancellationToken>>,
    /// A plain peer was waited for in vain, and has closed no connection since.
    never_closes: AtomicBool,
}

struct Settings {
    config: Arc<PeerConfig>,
    /// Of the idle connections that were dialled under `config`.
    key: PoolKey,
    /// Ends the control connections that were made under `config`.
    control: CancellationToken,
    has_control_task: bool,
    /// Ends the newest control connection that the neighbour has dialled.
    accepted: Option<CancellationToken>,
}

impl Peer {
    pub(crate) fn new(node: Arc<NodeContext>, port: Port, config: Arc<PeerConfig>) -> Self {
        let (key, control, accepted) =
            (node.pool.new_key(), Default::default(), Default::default());
        let fault = Arc::<FaultSwitch>::default();
        fault.set(config.fault);
        Self {
            port,
            node,
            fault,
            settings: Mutex::new(Settings {
                config,
                key,
                control,
                has_control_task: false,
                accepted,
            }),
            health: Arc::new(Health::new()),
            spares: Spares::default(),
            dials: DialQueue::new(),
            address_turn: AtomicUsize::new(0),
            pending: PendingOffers::default(),
            lingering: Mutex::default(),
            never_closes: AtomicBool::new(false),
        }
    }

    /// `allow_changed`: a caller that got in before may not be let in now.
    pub(crate) fn reconfigure(&self, config: Arc<PeerConfig>, allow_changed: bool) {
        let mut settings = self.settings.lock();
        let before = mem::replace(&mut settings.config, config.clone());
        let is_reversed = config.spec.dials == Dials::FarEnd;
        let is_new_link = !config.keeps_connections(&before) || (allow_changed && is_reversed);
        if config.fault != before.fault {
            self.fault.set(config.fault);
            self.health.redial.notify_one();
        }
        // Sessions take up a new fault by themselves, and the control connections start again under it.
        let has_new_fault = config.fault.is_some() && before.fault.is_none();
        if is_new_link
            || allow_changed
            || has_new_fault
            || config.limits.heartbeat != before.limits.heartbeat
            || config.limits.idle_beat() != before.limits.idle_beat()
        {
            mem::take(&mut settings.control).cancel();
            settings.has_control_task = false;
        }
        if is_new_link {
            let old_key = mem::replace(&mut settings.key, self.node.pool.new_key());
            drop(settings);
            self.node.pool.forget(old_key);
            self.address_turn.store(0, Ordering::Relaxed);
            self.distrust_connections();
            self.set_state(LinkState::Unknown);
        }
    }

    pub(crate) fn config(&self) -> Arc<PeerConfig> {
        self.settings.lock().config.clone()
    }

    /// The settings, and the key of the idle connections that were dialled under them.
    pub(super) fn settings(&self) -> (Arc<PeerConfig>, PoolKey) {
        let settings = self.settings.lock();
        (settings.config.clone(), settings.key)
    }

    /// Is cancelled when the link's control connections must end, for a reload or a drain.
    pub(crate) fn control_token(&self) -> CancellationToken {
        self.settings.lock().control.clone()
    }

    /// [`Self::control_token`], if the link needs a control task and has none under its settings.
    pub(crate) fn claim_control(&self) -> Option<CancellationToken> {
        let settings = &mut *self.settings.lock();
        let is_needed = settings.config.spec.has_heartbeat();
        (is_needed && !mem::replace(&mut settings.has_control_task, true))
            .then(|| settings.control.clone())
    }

    /// Ends the control connection that the neighbour dialled before the one that `stop` ends.
    pub(crate) fn replace_accepted(&self, stop: CancellationToken) {
        self.settings.lock().accepted.replace(stop).inspect(|older| older.cancel());
    }

    /// Whether the neighbour has dialled a control connection under today's settings.
    pub(crate) fn has_greeted(&self) -> bool {
        self.settings.lock().accepted.as_ref().is_some_and(|stop| !stop.is_cancelled())
    }

    /// Closes the connections that carry no session, since they have probably failed.
    pub(super) fn close_idle(&self) {
        self.node.pool.forget(self.settings().1);
        self.spares.clear();
    }

    /// Lets a plain peer read all that it was sent. Its next reply to a closed socket would bring a
    /// reset, and that would destroy messages which were answered 100.
    pub(super) fn linger_close(self: &Arc<Self>, mut stream: BufferedStream, client: Option<u64>) {
        const PAUSE: Duration = Duration::from_secs(1);
        stream.flush_now();
        let Ok(permit) = self.node.lingering.clone().try_acquire_owned() else {
            let event = "closed a plain link at once, because so many others are still open";
            return self.node.log.warn(Topic::Link, self.port, event);
        };
        let (peer, closed) = (self.clone(), CancellationToken::new());
        self.lingering.lock().extend(client.map(|client| (client, closed.clone())));
        self.node.shutdown.spawn(async move {
            let longest = peer.config().limits.stall_timeout;
            if stream.linger_close(longest, PAUSE, || !peer.node.shutdown.is_draining()).await {
                peer.never_closes.store(false, Ordering::Relaxed);
            }
            closed.cancel();
            if let Some(client) = client {
                let mut lingering = peer.lingering.lock();
                if lingering.get(&client).is_some_and(CancellationToken::is_cancelled) {
                    lingering.remove(&client);
                }
            }
            drop(permit);
        });
    }

    /// Waits for a plain peer to close `client`'s last connection, so that a message on a new one
    /// cannot overtake it. Some peers never close, so after `longest` the session goes on, and
    /// later ones do not wait.
    pub(super) async fn wait_for_last_session(&self, client: u64, longest: Duration) {
        let Some(closed) = self.lingering.lock().remove(&client) else { return };
        if !self.never_closes.load(Ordering::Relaxed)
            && timeout(longest, closed.cancelled()).await.is_err()
        {
            self.never_closes.store(true, Ordering::Relaxed);
            let event = "the plain peer has not closed a session that has ended, so the messages of \
                         later sessions may overtake it";
            self.node.log.warn(Topic::Link, self.port, event);
        }
    }
}
