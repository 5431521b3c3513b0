//! A machine's side of joining: its new key goes to the owner, and its first view comes back.

use std::{future::pending, io, sync::Arc, time::Duration};

use tokio::{sync::mpsc, task::JoinSet, time::sleep};

use super::{
    guest::{Guest, Party},
    on_disk,
    talk::{LARGE, Opening, Welcome, hear, in_time, say},
};
use crate::{
    engine::Backoff,
    fleet::{Home, HomeLock, Membership, Token, View},
    protocol::{Endpoint, PublicKey},
    text::{FileError, describe, printable},
    transport::{Listener, Stream, describe_failure, listen},
};

/// So many callers may be shaking hands with a relay that waits for the owner.
const MOST_CALLERS: usize = 256;

#[derive(Debug, thiserror::Error)]
pub(crate) enum JoinError {
    /// The home cannot be used, or is another node's.
    #[error(transparent)]
    Home(#[from] FileError),
    #[error("{0}")]
    Failed(String),
}

/// Makes `home` that of the token's node, unless it is already. It waits for as long as that takes.
pub(crate) async fn join(home: &Home, _: &HomeLock, token: Token) -> Result<(), JoinError> {
    let invitation = token.key.public();
    let has_node = |home: &Home| home.has_node().unwrap_or(true);
    let before =
        on_disk(home, move |home| has_node(home).then(|| home.membership()).transpose()).await?;
    let mut membership = Membership::new(token.name.clone(), token.owner_key, Some(invitation));
    if let Some(before) = before {
        if (&before.name, before.owner) != (&token.name, token.owner_key) {
            let fleet = if before.owner == token.owner_key { "" } else { " of another fleet" };
            let why = format!(
                "is the home of {}, and this token is for {}{fleet}; give another --home",
                before.name, token.name
            );
            return Err(FileError::whole_file(&home.shown(), why).into());
        }
        if before.invitation == Some(invitation) {
            return Ok(());
        }
        membership.removed = before.removed;
    }
    let key = on_disk(home, move |home| home.joining_key(invitation)).await?;
    let text = wait_for_view(&token, key.public()).await?;
    let view = View::open(text, token.owner_key, &token.name).map_err(JoinError::Failed)?;
    membership.removed.extend(&view.removed);
    on_disk(home, move |home| {
        home.settle(&key, &view, &membership)?;
        home.forget_joining_key(invitation);
        Ok(())
    })
    .await?;
    tracing::info!("{} has joined the fleet of {}", token.name, token.owner);
    Ok(())
}

async fn wait_for_view(token: &Token, key: PublicKey) -> Result<String, JoinError> {
    let own = Party { name: token.name.clone(), key: token.key.clone() };
    let guest = Guest { own, owner: token.owner.clone(), owner_key: token.owner_key };
    let listening = async {
        let Some(address) = &token.listen else { return pending().await };
        await_owner(&guest, address, key).await
    };
    tokio::select! {
        view = listening => view,
        view = call_owner(&guest, token, key) => view,
    }
}

async fn call_owner(guest: &Guest, token: &Token, key: PublicKey) -> Result<String, JoinError> {
    let (mut pauses, mut told) = (Backoff::up_to(Duration::from_secs(1)), Vec::new());
    loop {
        let reasons = match guest.reach_owner(&token.relays).await {
            Ok((stream, relay)) => match ask(stream, key).await {
                Ok(Welcome::View(text)) => return Ok(text),
                Ok(Welcome::Refused(why)) => return Err(refused(guest, &why)),
                Ok(Welcome::Later(why)) => vec![printable(why.as_bytes(), 200)],
                Err(error) => vec![format!(
                    "the talk through {relay} broke off: {}",
                    describe_failure(&error)
                )],
            },
            Err(reasons) => reasons,
        };
        for reason in reasons.iter().filter(|reason| !told.contains(*reason)) {
            tracing::info!("waiting for a path to {}: {reason}", guest.owner);
        }
        told = reasons;
        sleep(pauses.pause(fastrand::f32())).await;
    }
}

/// A relay may be the first, with nobody to dial.
async fn await_owner(
    guest: &Guest,
    address: &Endpoint,
    key: PublicKey,
) -> Result<String, JoinError> {
    let Guest { own, owner, owner_key } = guest;
    let cannot = |error| format!("{} cannot listen on {address}: {}", own.name, describe(&error));
    let listeners = listen(address).await.map_err(cannot).map_err(JoinError::Failed)?;
    tracing::info!(
        "waiting for {owner} to dial in on port {}; it must be up, and that port open to it",
        address.port
    );
    let (accepted, mut callers) = mpsc::channel(1);
    let mut accepting = JoinSet::new();
    let listeners: Vec<_> = listeners.into_iter().map(Arc::new).collect();
    for listener in listeners.clone() {
        let accepted = accepted.clone();
        accepting.spawn(async move {
            loop {
                match listener.accept().await {
                    Ok((stream, _)) => _ = accepted.send(stream).await,
                    Err(_) => sleep(Duration::from_millis(50)).await,
                }
            }
        });
    }
    // The node will listen here next, so the address must be free when this ends.
    let _closing = Closing(listeners);
    let mut talks = JoinSet::new();
    loop {
        tokio::select! {
            Some(stream) = callers.recv(), if talks.len() < MOST_CALLERS => {
                let (own, known) = (own.clone(), [*owner_key].into_iter().collect());
                talks.spawn(async move { ask(own.accept(known, Box::new(stream)).await?.stream, key).await });
            }
            Some(talk) = talks.join_next() => match talk {
                Ok(Ok(Welcome::View(text))) => return Ok(text),
                Ok(Ok(Welcome::Refused(why))) => return Err(refused(guest, &why)),
                _ => {}
            }
        }
    }
}

struct Closing(Vec<Arc<Listener>>);

impl Drop for Closing {
    fn drop(&mut self) {
        self.0.iter().for_each(|listener| listener.close());
    }
}

async fn ask(mut stream: Stream, key: PublicKey) -> io::Result<Welcome> {
    in_time(async {
        say(&mut stream, &Opening::Join(key)).await?;
        hear(&mut stream, LARGE).await
    })
    .await
}

fn refused(Guest { own, owner, .. }: &Guest, why: &str) -> JoinError {
    let (why, name) = (printable(why.as_bytes(), 200), &own.name);
    JoinError::Failed(format!(
        "{owner} refused {name}: {why}\nFor a new token, run this at {owner}: outernet invite --replace {name}"
    ))
}
