//! A member's part: it runs the newest view that it can use, and tells the owner which that is.

use std::{
    future::pending,
    io,
    sync::{Arc, atomic::Ordering::Relaxed},
    time::Duration,
};

use parking_lot::Mutex;
use tokio::{
    sync::mpsc,
    task::JoinSet,
    time::{sleep, timeout},
};

use super::{
    Launch,
    former::{Proof, has_link, still_needed},
    guest::{Guest, Party, pass_on},
    on_disk, receive_visitors,
    restore::show_view,
    talk::{LARGE, Opening, Order, Refusal, SMALL, State, call, hear, in_time, say},
};
use crate::{
    engine::Backoff,
    fleet::{Home, Membership, View, relays_dialled},
    network::{Former, Network, Relay},
    node::{Daemon, Node, StartError, reception::Visitor},
    protocol::Report,
    text::FileError,
    transport::Stream,
};

const LONGEST_PAUSE: Duration = Duration::from_secs(30);

/// For a member that has a link and needs nothing. An owner that is off calls it when it is back.
const LONGEST_IDLE_PAUSE: Duration = Duration::from_secs(6 * 3600);

/// A member that has lost its last link gives it so long to come back.
const FOR_A_LINK: Duration = Duration::from_secs(1);

const LINKS_ONLY: &str = "; it runs only its links until that is mended";

pub(super) struct Member {
    home: Home,
    membership: Membership,
    view: View,
    /// Every `public` node in the view.
    relays: Vec<Relay>,
    node: Arc<Node>,
    guest: Guest,
    refusal: Arc<Mutex<Option<Refusal>>>,
    /// It could not start on its view, and runs no more of that than it needs to get another.
    has_links_only: bool,
    /// The owner's calls, and the views out of its envelopes.
    calls: mpsc::Receiver<Visitor>,
    _visitors: JoinSet<()>,
}

/// How a talk with the owner has come about.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Contact {
    OwnersCall,
    /// By a link that `dials` asks for.
    NewLink,
    FormerLink,
    AsGuest,
}

/// What serves a member's visitors.
#[derive(Clone)]
struct Host {
    node: Arc<Node>,
    home: Home,
    guest: Guest,
    caller: mpsc::Sender<Visitor>,
}

impl Host {
    async fn receive(self, visitor: Visitor) {
        let Self { node, home, guest, caller } = self;
        match visitor {
            Visitor::Guest(key, stream) if key == guest.owner_key => show_view(&home, stream).await,
            Visitor::Guest(_, stream) => pass_on(node, guest.owner, stream).await,
            Visitor::Member(ref name, _) if *name == guest.owner => _ = caller.try_send(visitor),
            Visitor::View(..) => _ = caller.try_send(visitor),
            Visitor::Member(..) | Visitor::ViewReceipt(..) => {}
        }
    }
}

impl Member {
    pub(super) async fn start(
        home: Home,
        membership: Membership,
        launch: Launch,
    ) -> Result<(Daemon, Self), StartError> {
        let own = membership.clone();
        let (view, network) =
            on_disk(&home, move |home| Ok((home.view(&own)?, home.network()?))).await?;
        let content = view.content().map_err(|why| FileError::whole_file(&home.shown(), why))?;
        if content.key_of(&launch.name) != Some(launch.key.public()) {
            let why =
                "has a key and a view that do not belong together; run its `outernet join` again";
            return Err(FileError::whole_file(&home.shown(), why).into());
        }
        let owner = network.fleet.as_ref().expect("a view has an owner").owner.clone();
        let own = Party { name: launch.name.clone(), key: launch.key.clone() };
        let guest = Guest { own, owner, owner_key: membership.owner };
        let relays = content.relays.clone();
        let (daemon, refusal) = match launch.start(network.into()).await {
            Ok(daemon) => (daemon, None),
            Err(error) => {
                let links = content.with_links_only(&launch.name).network(&home, &membership);
                let Ok(links) = links else { return Err(error) };
                let daemon = launch.start(links.into()).await?;
                let reason = cause_of(error) + LINKS_ONLY;
                tracing::error!(node = %launch.name, "{reason}");
                (daemon, Some(Refusal { digest: view.digest(), reason }))
            }
        };
        let node = daemon.first_node();
        node.newest_view.store(view.number, Relaxed);

        let has_links_only = refusal.is_some();
        let refusal = Arc::new(Mutex::new(refusal));
        let (caller, calls) = mpsc::channel(4);
        let alarm = refusal.clone();
        let annotate = move |report: &mut Report| {
            let refusal = alarm.lock().clone();
            report
                .alarms
                .extend(refusal.map(|it| format!("it keeps its last view: {}", it.reason)));
        };
        let host = Host { node: node.clone(), home: home.clone(), guest: guest.clone(), caller };
        let mut visitors = JoinSet::new();
        visitors
            .spawn(receive_visitors(&node, annotate, move |visitor| host.clone().receive(visitor)));
        let member = Self {
            home,
            membership,
            view,
            relays,
            node,
            guest,
            refusal,
            has_links_only,
            calls,
            _visitors: visitors,
        };
        Ok((daemon, member))
    }

    /// Never ends.
    pub(super) async fn run(mut self, daemon: &mut Daemon) {
        let mut pauses = Backoff::up_to(LONGEST_PAUSE);
        let mut idle_pauses = Backoff::between(LONGEST_PAUSE, LONGEST_IDLE_PAUSE);
        // `None` while the owner knows how this node is, and can reach it.
        let mut pause = Some(Duration::ZERO);
        loop {
            if self.has_links_only && self.run_whole_view(daemon).await.is_ok() {
                *self.refusal.lock() = None;
            }
            let relays = self.known_relays();
            let found = tokio::select! {
                Some(call) = self.calls.recv() => match call {
                    Visitor::Member(_, stream) => Some((stream, Contact::OwnersCall)),
                    Visitor::View(text, done) => {
                        _ = done.send(self.take_carried(daemon, text).await);
                        None
                    }
                    Visitor::Guest(..) | Visitor::ViewReceipt(..) => None,
                },
                found = seek_owner(&self.node, &self.guest, &relays, pause) => found,
            };
            let mut proof = Proof { has_new_link: false, is_settled: false };
            let (mut is_in_touch, number) = (false, self.view.number);
            if let Some((stream, contact)) = found
                && let Ok(is_settled) = self.talk(daemon, stream, contact).await
            {
                is_in_touch = contact != Contact::AsGuest;
                // A link counts as new only by the view that it was dialled under.
                let is_same_view = number == self.view.number;
                proof =
                    Proof { has_new_link: contact == Contact::NewLink && is_same_view, is_settled };
            }
            let has_news = self.drop_former(daemon, proof).await;
            let is_whole = !self.has_links_only && self.membership.former == Former::default();
            let is_done = is_in_touch && !has_news && is_whole;
            if is_done || has_news || number != self.view.number {
                pauses = Backoff::up_to(LONGEST_PAUSE);
                idle_pauses = Backoff::between(LONGEST_PAUSE, LONGEST_IDLE_PAUSE);
            }
            pause = (!is_done).then(|| pauses.pause(fastrand::f32()));
            if is_whole
                && has_link(&self.node, true)
                && pause.is_some_and(|pause| pause >= LONGEST_PAUSE / 2)
            {
                pause = Some(idle_pauses.pause(fastrand::f32()));
            }
        }
    }

    fn known_relays(&self) -> Vec<Relay> {
        let all = self.relays.iter().chain(&self.membership.former.dials);
        all.filter(|relay| relay.name != self.membership.name).cloned().collect()
    }

    fn state(&self) -> State {
        let Membership { name, former, .. } = &self.membership;
        let mut knows = relays_dialled(&self.node.config().network, name);
        knows.extend(former.dials.iter().cloned());
        let refusal = self.refusal.lock().clone();
        State {
            number: self.view.number,
            digest: refusal.is_none().then(|| self.view.digest()),
            refusal,
            knows,
            has_former_dials: !former.dials.is_empty(),
        }
    }

    /// Tells whether the fleet has settled. Only its waits for the owner have a time limit, so that
    /// a view is never left half taken.
    async fn talk(
        &mut self,
        daemon: &mut Daemon,
        mut stream: Stream,
        contact: Contact,
    ) -> io::Result<bool> {
        if contact == Contact::OwnersCall {
            in_time(hear::<Opening>(&mut stream, SMALL)).await?;
        }
        in_time(say(&mut stream, &self.state())).await?;
        loop {
            match in_time(hear(&mut stream, LARGE)).await? {
                Order::Show => in_time(say(&mut stream, &self.view.text())).await?,
                Order::Take(text) => {
                    self.take(daemon, text).await.map_err(io::Error::other)?;
                    in_time(say(&mut stream, &self.state())).await?;
                }
                Order::Done { is_settled, time } => {
                    if let Some(store) = self.node.config().store.clone() {
                        // A store that fails raises its own alarm.
                        _ = store.time_with(&self.guest.owner, &self.guest.owner, time).await;
                    }
                    return Ok(is_settled);
                }
            }
        }
    }

    /// Succeeds if the node runs that view, now or from an earlier copy.
    async fn take_carried(&mut self, daemon: &mut Daemon, text: String) -> Result<(), String> {
        let digest =
            View::open(text.clone(), self.membership.owner, &self.membership.name)?.digest();
        let taken = self.take(daemon, text).await;
        let state = self.state();
        if state.digest == Some(digest) {
            return Ok(());
        }
        taken?;
        Err(state.refusal.map(|refusal| refusal.reason).unwrap_or_default())
    }

    /// Fails only for a view that is not the owner's latest word to this node.
    async fn take(&mut self, daemon: &mut Daemon, text: String) -> Result<(), String> {
        let view = View::open(text, self.membership.owner, &self.membership.name)?;
        if view.number <= self.view.number {
            return Err("the view is an old one".into());
        }
        let mut membership = self.membership.clone();
        membership.removed.extend(&view.removed);
        let (number, digest) = (view.number, view.digest());
        let outcome = self.move_to(daemon, view, membership.clone()).await;
        let node = self.membership.name.clone();
        match &outcome {
            Ok(()) => tracing::info!(%node, "runs view {number}"),
            Err(why) => {
                tracing::error!(%node, "keeps its last view, and not view {number}: {why}");
                self.run_last_view(daemon, membership).await;
            }
        }
        self.node.newest_view.fetch_max(number, Relaxed);
        let state = if self.has_links_only { LINKS_ONLY } else { "" };
        *self.refusal.lock() = outcome.err().map(|why| Refusal { digest, reason: why + state });
        Ok(())
    }

    async fn move_to(
        &mut self,
        daemon: &mut Daemon,
        view: View,
        mut membership: Membership,
    ) -> Result<(), String> {
        let content = view.content()?;
        if content.key_of(&membership.name) != Some(self.guest.own.key.public()) {
            return Err("the view is for another key".into());
        }
        let mut network = content.network(&self.home, &membership)?;
        let former = membership.former.after(daemon.network(), &network, &membership.name);
        if former != membership.former {
            membership.former = former;
            network = content.network(&self.home, &membership)?;
        }
        self.check_owner_is_allowed(&network)?;
        daemon.reload(network).await.map_err(cause_of)?;
        let has_changed = membership != self.membership;
        let saved = on_disk(&self.home, move |home| {
            // First, since a view without the links that it replaces could strand the node.
            if has_changed {
                home.save_membership(&membership)?;
            }
            home.save_view(&view).map(|()| (view, membership))
        });
        (self.view, self.membership) = saved.await.map_err(|error| error.to_string())?;
        (self.relays, self.has_links_only) = (content.relays, false);
        Ok(())
    }

    /// No later view could reach a relay that has shut the owner out.
    fn check_owner_is_allowed(&self, network: &Network) -> Result<(), String> {
        let seen_at = self.node.reception.get().and_then(|it| *it.owner_seen_at.lock());
        match (seen_at, network.node(self.membership.name.as_str())) {
            (Some(address), Ok(spec)) if !spec.allows(address) => Err(format!(
                "its `allow` would shut out {}, which dials it from {}",
                self.guest.owner,
                address.to_canonical()
            )),
            _ => Ok(()),
        }
    }

    async fn run_whole_view(&mut self, daemon: &mut Daemon) -> Result<(), String> {
        let network = self.view.content()?.network(&self.home, &self.membership)?;
        daemon.reload(network).await.map_err(cause_of)?;
        self.has_links_only = false;
        Ok(())
    }

    async fn run_links(&self, daemon: &mut Daemon) -> Result<(), String> {
        let content = self.view.content()?.with_links_only(&self.membership.name);
        daemon.reload(content.network(&self.home, &self.membership)?).await.map_err(cause_of)
    }

    /// Runs the view that it has under another `membership`, even if that cannot be saved.
    async fn run_last_view(&mut self, daemon: &mut Daemon, membership: Membership) {
        self.membership = membership.clone();
        let reloaded = match self.has_links_only {
            true => self.run_links(daemon).await,
            false => self.run_whole_view(daemon).await,
        };
        let saved = on_disk(&self.home, move |home| home.save_membership(&membership)).await;
        if let Err(why) = reloaded.and(saved.map_err(|error| error.to_string())) {
            tracing::error!(node = %self.membership.name, "{why}");
        }
    }

    /// Tells whether it has dropped any.
    async fn drop_former(&mut self, daemon: &mut Daemon, proof: Proof) -> bool {
        let former = still_needed(&self.node, &self.membership.former, proof).await;
        if former == self.membership.former {
            return false;
        }
        self.run_last_view(daemon, Membership { former, ..self.membership.clone() }).await;
        true
    }
}

/// Without the node's name, so that equal refusals by many nodes are listed as one.
fn cause_of(error: StartError) -> String {
    match error {
        StartError::Application { cause, .. } => cause.to_string(),
        error => error.to_string(),
    }
}

/// Calls the owner after `pause`, or once its last link has gone down.
async fn seek_owner(
    node: &Arc<Node>,
    guest: &Guest,
    relays: &[Relay],
    pause: Option<Duration>,
) -> Option<(Stream, Contact)> {
    let link_lost = async {
        // A pause that began with no link is left to run out.
        let is_watched = pause.is_none() || has_link(node, true);
        if !is_watched {
            return pending().await;
        }
        loop {
            let lost = node.context.link_lost.notified();
            sleep(FOR_A_LINK).await;
            if !has_link(node, true) {
                return;
            }
            lost.await;
        }
    };
    tokio::select! {
        // A link that comes up ends the pause.
        _ = timeout(pause.unwrap_or_default(), node.context.retry.notified()), if pause.is_some() => {}
        () = link_lost => {}
    }
    if let Ok((stream, port)) = call(node, &guest.owner, Opening::Member).await {
        let is_new = node.config().spec.peer(port).is_some_and(|link| !link.is_standby);
        return Some((stream, if is_new { Contact::NewLink } else { Contact::FormerLink }));
    }
    // Its relays may have new keys, or the one that it has a link to may have been removed.
    let (mut stream, _) = guest.reach_owner(relays).await.ok()?;
    in_time(say(&mut stream, &Opening::Member)).await.ok()?;
    Some((stream, Contact::AsGuest))
}
