//! The view that waits in the owner's store for a member that is off.

use rusqlite::OptionalExtension;

use super::{
    Store,
    envelopes::CARRIER,
    error::StoreError,
    ids::{Claim, Key},
    queue::{QueueKey, find},
};
use crate::protocol::{MessageKind, Name, Reply};

/// The id of a view as a message.
#[derive(Default)]
pub(crate) struct ViewId {
    pub(crate) number: u64,
    pub(crate) digest: String,
}

impl ViewId {
    pub(crate) fn to_bytes(&self) -> Vec<u8> {
        format!("{}-{}", self.number, self.digest).into()
    }

    pub(crate) fn parse(id: &[u8]) -> Option<Self> {
        let (number, digest) = str::from_utf8(id).ok()?.split_once('-')?;
        Some(Self { number: number.parse().ok()?, digest: digest.into() })
    }
}

pub(crate) struct WaitingView {
    pub(crate) id: ViewId,
    /// A relay has its envelope.
    pub(crate) is_carried: bool,
}

impl Store {
    pub(crate) fn view_queue(&self, member: &Name) -> QueueKey {
        QueueKey::between(&self.folder.node, member, MessageKind::View)
    }

    /// Is held while a view leaves its queue, until the owner has noted that it runs. In between it
    /// seems to be missing, and would be queued again.
    pub(crate) async fn claim_view_queue(&self, member: &Name) -> Result<Claim, Reply> {
        let QueueKey { origin, destination, kind, .. } = self.view_queue(member);
        self.claim(vec![Key::of_queue(&origin, &destination, kind)]).await
    }

    pub(crate) async fn waiting_view(
        &self,
        member: &Name,
    ) -> Result<Option<WaitingView>, StoreError> {
        let key = self.view_queue(member);
        self.transact(move |db| {
            let Some(found) = find(db, &key)? else { return Ok(None) };
            let mut query = db.prepare_cached(&format!(
                "SELECT id, {CARRIER} NOT NULL FROM messages INDEXED BY messages_in_order
                 WHERE queue = ? AND state = 0 ORDER BY seq DESC LIMIT 1"
            ))?;
            let view = query.query_row([found.queue], |row| {
                let (id, is_carried): (Vec<u8>, bool) = row.try_into()?;
                Ok(WaitingView { id: ViewId::parse(&id).unwrap_or_default(), is_carried })
            });
            view.optional()
        })
        .await
    }
}
