//! The clock that a store shares with each member that it exchanges envelopes with.
//!
//! It shows the latest of the machine's time, the owner's and that member's, and never goes back.
//! So an envelope has expired before its ids are forgotten, even at a device that boots in 1970. A
//! member with a wrong clock affects only its own envelopes, and its first receipt mends that.

use std::sync::Arc;

use rusqlite::{Connection, OptionalExtension};

use super::{Store, envelopes::drop_envelopes_for, error::StoreError, record::verify};
use crate::{
    engine::outdates_envelopes,
    protocol::{Name, Timestamp},
};

impl Store {
    /// The time now on the clock that is shared with `node`, which has just been `heard` to show.
    pub(crate) async fn time_with(
        self: &Arc<Self>,
        node: &Name,
        owner: &Name,
        heard: Option<Timestamp>,
    ) -> Result<Timestamp, StoreError> {
        let (store, node, owner) = (self.clone(), node.clone(), owner.clone());
        self.transact_at(move |db, now| {
            let known = lead(db, &node)?;
            let others = [heard, Some(now.wall)].into_iter().flatten();
            let others = others.map(|time| time.saturating_sub(now.elapsed));
            let latest = others.chain(known).chain(lead(db, &owner)?).max().unwrap_or_default();
            if known != Some(latest) {
                db.prepare_cached(
                    "INSERT INTO correspondents (node, lead) VALUES (?1, ?2)
                     ON CONFLICT DO UPDATE SET lead = ?2",
                )?
                .execute((node.as_str(), latest))?;
            }
            if known.is_some_and(|known| {
                outdates_envelopes(latest.saturating_sub(known), store.limits().hold)
            }) {
                store.discarded.lock().extend(drop_envelopes_for(db, &node)?);
            }
            Ok(now.elapsed.saturating_add(latest))
        })
        .await
    }
}

fn lead(db: &Connection, node: &Name) -> rusqlite::Result<Option<Timestamp>> {
    db.prepare_cached("SELECT * FROM correspondents WHERE node = ?")?
        .query_row([node.as_str()], |row| verify(row).and_then(|()| row.get("lead")))
        .optional()
}

/// Outside a fleet there are no correspondents, and nothing is counted.
pub(super) fn count_confirmed(db: &Connection, node: &Name, count: usize) -> rusqlite::Result<()> {
    if count > 0 {
        db.prepare_cached("UPDATE correspondents SET confirmed = confirmed + ? WHERE node = ?")?
            .execute((count as i64, node.as_str()))?;
    }
    Ok(())
}
