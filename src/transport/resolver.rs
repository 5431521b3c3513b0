//! Looking up host names, so that a slow or dead one holds up no other.
//!
//! The system's lookup blocks and cannot be cancelled. So each runs on a thread of its own, and all
//! who want the same name meanwhile share it.

use std::{
    collections::HashMap,
    io,
    net::SocketAddr,
    sync::{Arc, LazyLock},
    thread,
    time::{Duration, Instant},
};

use dns_lookup::{AddrInfoHints, LookupErrorKind, SockType, getaddrinfo};
use parking_lot::Mutex;
use tokio::{sync::watch, time::timeout};

use crate::{
    protocol::{Endpoint, Host},
    text::describe,
};

/// Different names that may be looked up at once.
const MOST_LOOKUPS: usize = 1024;

/// A lookup that takes longer is not waited for, if the name has resolved before.
const SLOW: Duration = Duration::from_millis(250);

/// How long a name's last addresses may stand in for a lookup that is slow or fails.
const REMEMBERED: Duration = Duration::from_secs(3600);

/// The callers of an exit may name any number of hosts.
const MOST_REMEMBERED: usize = 16_384;

type Found = Result<Vec<SocketAddr>, LookupError>;

/// Why a lookup gave no address, in words.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
enum LookupError {
    /// The answer is that the name has none.
    #[error("{0}")]
    NoSuchName(String),
    /// There is no answer, so the name may still have the addresses that it had.
    #[error("{0}")]
    Unanswered(String),
}

type Remembered = (Instant, Vec<SocketAddr>);

static SYSTEM: LazyLock<Arc<Resolver>> = LazyLock::new(|| Resolver::new(ask_system));

/// The addresses that `endpoint` has now. A lookup is given up after `wait`.
pub(crate) async fn resolve(endpoint: &Endpoint, wait: Duration) -> io::Result<Vec<SocketAddr>> {
    let mut addresses = match &endpoint.host {
        Host::Ip(ip) => vec![SocketAddr::new(*ip, 0)],
        Host::Name(name) => SYSTEM.look_up(name, wait).await?,
    };
    addresses.iter_mut().for_each(|address| address.set_port(endpoint.port));
    Ok(addresses)
}

/// The standard library's lookup does not tell a failed name server from a name that is gone.
fn ask_system(name: &str) -> Found {
    let hints = AddrInfoHints { socktype: SockType::Stream.into(), ..AddrInfoHints::default() };
    let found = getaddrinfo(Some(name), None, Some(hints)).map_err(|error| {
        let why = match error.kind() {
            LookupErrorKind::NoName | LookupErrorKind::NoData => {
                return LookupError::NoSuchName(format!("the name {name} does not resolve"));
            }
            LookupErrorKind::Again | LookupErrorKind::Fail => "no name server could answer".into(),
            _ => describe(&error.into()),
        };
        LookupError::Unanswered(format!("the lookup of {name} failed: {why}"))
    })?;
    let mut addresses = Vec::new();
    for address in found.flatten().map(|info| info.sockaddr) {
        if !addresses.contains(&address) {
            addresses.push(address);
        }
    }
    Ok(addresses)
}

struct Resolver {
    ask: Box<dyn Fn(&str) -> Found + Send + Sync>,
    running: Mutex<HashMap<Arc<str>, watch::Receiver<Option<Found>>>>,
    known: Mutex<HashMap<Arc<str>, Remembered>>,
}

impl Resolver {
    fn new(ask: impl Fn(&str) -> Found + Send + Sync + 'static) -> Arc<Self> {
        Arc::new(Self { ask: Box::new(ask), running: Mutex::default(), known: Mutex::default() })
    }

    async fn look_up(
        self: &Arc<Self>,
        name: &Arc<str>,
        wait: Duration,
    ) -> io::Result<Vec<SocketAddr>> {
        let known = self.known.lock().get(name).cloned();
        let known = known.filter(|(when, _)| when.elapsed() < REMEMBERED);
        let mut lookup = match self.join(name) {
            Ok(lookup) => lookup,
            Err(error) => return known.map(|(_, addresses)| addresses).ok_or(error),
        };
        let wait = if known.is_some() { wait.min(SLOW) } else { wait };
        let found = timeout(wait, lookup.wait_for(Option::is_some)).await;
        match (found.ok().and_then(|found| found.ok()?.clone()), known) {
            (None | Some(Err(LookupError::Unanswered(_))), Some((_, addresses))) => Ok(addresses),
            (Some(found), _) => found.map_err(|why| io::Error::new(io::ErrorKind::NotFound, why)),
            (None, None) => Err(io::Error::new(
                io::ErrorKind::TimedOut,
                format!("the lookup of {name} got no answer within {wait:.1?}"),
            )),
        }
    }

    /// The running lookup of `name`, which is started if there is none.
    fn join(self: &Arc<Self>, name: &Arc<str>) -> io::Result<watch::Receiver<Option<Found>>> {
        let mut running = self.running.lock();
        if let Some(lookup) = running.get(name) {
            return Ok(lookup.clone());
        }
        if running.len() >= MOST_LOOKUPS {
            let why = format!("no lookup of {name}, while {MOST_LOOKUPS} others are unanswered");
            return Err(io::Error::other(why));
        }
        let ((done, lookup), resolver, wanted) = (watch::channel(None), self.clone(), name.clone());
        thread::Builder::new().name("lookup".into()).spawn(move || {
            let found = (resolver.ask)(&wanted);
            resolver.remember(&wanted, &found);
            resolver.running.lock().remove(&wanted);
            done.send_replace(Some(found));
        })?;
        running.insert(name.clone(), lookup.clone());
        Ok(lookup)
    }

    fn remember(&self, name: &Arc<str>, found: &Found) {
        if let Err(LookupError::Unanswered(_)) = found {
            return;
        }
        let mut known = self.known.lock();
        known.remove(name);
        if known.len() == known.capacity() {
            known.retain(|_, (when, _)| when.elapsed() < REMEMBERED);
        }
        if let Ok(addresses) = found
            && known.len() < MOST_REMEMBERED
        {
            known.insert(name.clone(), (Instant::now(), addresses.clone()));
        }
    }
}

#[cfg(test)]
mod tests {
    use std::sync::mpsc;

    use tokio::task::JoinSet;

    use super::*;

    const LONG: Duration = Duration::from_secs(60);

    /// The name `slow` resolves to each address that is sent, and any other at once.
    fn resolver() -> (Arc<Resolver>, mpsc::Sender<SocketAddr>) {
        let (answer, answers) = mpsc::channel();
        let answers = Mutex::new(answers);
        let ask = move |name: &str| match name {
            "slow" => Ok(answers.lock().recv().into_iter().collect()),
            _ => Ok(vec![address(9)]),
        };
        (Resolver::new(ask), answer)
    }

    fn address(last: u8) -> SocketAddr {
        ([127, 0, 0, last], 0).into()
    }

    #[tokio::test]
    async fn those_who_wait_for_one_name_share_a_lookup_and_hold_up_no_other() {
        let ((resolver, answer), mut waiting) = (resolver(), JoinSet::new());
        for _ in 0..2 * MOST_LOOKUPS {
            let mut lookup = resolver.join(&"slow".into()).unwrap();
            waiting.spawn(async move { lookup.wait_for(Option::is_some).await.unwrap().clone() });
        }
        assert_eq!(resolver.look_up(&"other".into(), LONG).await.unwrap(), [address(9)]);
        answer.send(address(1)).unwrap();
        assert!(waiting.join_all().await.iter().all(|found| *found == Some(Ok(vec![address(1)]))));
    }

    #[tokio::test]
    async fn a_slow_lookup_is_named_or_else_replaced_by_the_last() {
        let ((resolver, answer), name) = (resolver(), "slow".into());
        let error = resolver.look_up(&name, Duration::from_millis(1)).await.unwrap_err();
        assert_eq!(error.to_string(), "the lookup of slow got no answer within 1.0ms");
        let mut lookup = resolver.join(&name).unwrap();
        answer.send(address(1)).unwrap();
        lookup.changed().await.unwrap();
        assert_eq!(resolver.look_up(&name, LONG).await.unwrap(), [address(1)]);
    }

    #[tokio::test]
    async fn addresses_outlast_failed_lookups_until_they_are_old_or_the_name_is_gone() {
        let answer = Arc::new(Mutex::new(Ok(vec![address(1)])));
        let given = answer.clone();
        let (resolver, name) = (Resolver::new(move |_| given.lock().clone()), Arc::from("a"));
        let after = async |found: Found| {
            *answer.lock() = found;
            resolver.join(&name).unwrap().wait_for(Option::is_some).await.unwrap();
            resolver.look_up(&name, LONG).await.map_err(|error| error.to_string())
        };
        let failed = || Err(LookupError::Unanswered("failed".into()));

        assert_eq!(after(Ok(vec![address(1)])).await, Ok(vec![address(1)]));
        assert_eq!(after(failed()).await, Ok(vec![address(1)]));
        assert_eq!(after(Err(LookupError::NoSuchName("gone".into()))).await, Err("gone".into()));
        assert_eq!(after(failed()).await, Err("failed".into()));

        assert_eq!(after(Ok(vec![address(2)])).await, Ok(vec![address(2)]));
        assert_eq!(after(failed()).await, Ok(vec![address(2)]));
        resolver.known.lock().get_mut(&name).unwrap().0 -= REMEMBERED;
        assert_eq!(after(failed()).await, Err("failed".into()));
    }
}
