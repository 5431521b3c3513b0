//! What a store does on the side: it forgets, gives space back, and looks for damage.

use std::{
    path::{Path, PathBuf},
    sync::Arc,
};

use rusqlite::InterruptHandle;

use super::{
    Revision, Store,
    check::check,
    database::FOR_EVER,
    envelopes::drop_spent_envelopes,
    error::StoreError,
    folder::{BODIES, DATABASE},
    format::configured,
    ids,
    lapses::forget_lapses,
    publishing::forget_published,
    reports::forget_handed_on,
};
use crate::{engine::after, protocol::Timestamp};

const DAY: Timestamp = 24 * 3600 * 1000;

/// The longest that a store goes without tidying, though nothing in it has changed.
const LONGEST_REST: Timestamp = 60_000;

/// The store as it was last tidied, and the machine's uptime then.
#[derive(Default)]
pub(crate) struct TidySchedule(Option<(Revision, Timestamp)>);

/// When a store is checked next, in the machine's uptime. The first check is due at once.
#[derive(Default)]
pub(crate) struct CheckSchedule {
    due: Timestamp,
    /// A failed transaction brings the check forward, but not to before this.
    earliest: Timestamp,
}

/// Ends a check that nobody waits for any more, so that it does not hold up a stop.
struct InterruptOnDrop(InterruptHandle);

impl Drop for InterruptOnDrop {
    fn drop(&mut self) {
        self.0.interrupt();
    }
}

impl Store {
    /// An idle store has only old records to forget, and that can wait for a small part of their time.
    pub(crate) async fn tidy_if_due(
        self: &Arc<Self>,
        schedule: &mut TidySchedule,
    ) -> Result<(), StoreError> {
        let (revision, now, limits) = (self.revision(), self.folder.files.uptime(), self.limits());
        let rest = after(0, limits.remember.min(limits.hold) / 16).min(LONGEST_REST);
        let is_tidy = schedule.0.is_some_and(|(tidied, at)| tidied == revision && now < at + rest);
        let has_leftovers = !self.published.lock().is_empty() || !self.discarded.lock().is_empty();
        if !is_tidy || has_leftovers || self.condition.lock().is_nearly_full {
            self.tidy().await?;
            schedule.0 = Some((revision, now));
        }
        Ok(())
    }

    /// Forgets the ids, parts and reports that have had their time.
    async fn tidy(self: &Arc<Self>) -> Result<(), StoreError> {
        self.recover().await?;
        let (remember, step) = (self.limits().remember, self.reserve.step());
        let before = self.clock.now().running.saturating_sub(after(0, remember));
        self.on_disk(move |store| {
            store.parts.trim(before);
            Ok(())
        })
        .await?;
        self.drop_spent_envelopes().await?;
        loop {
            let published = self.take_published();
            let forgotten = self.transact_at(move |db, now| {
                forget_published(db, published)?;
                let mut delete = db.prepare_cached(
                    "DELETE FROM messages WHERE seq IN
                     (SELECT seq FROM messages WHERE state = 2 AND expires < ? LIMIT ?)",
                )?;
                let reports = delete.execute((now.elapsed, step))?;
                let handed_on = forget_handed_on(db, now, remember, step)?;
                let lapses = forget_lapses(db, before, step)?;
                Ok(reports.max(handed_on).max(lapses).max(ids::forget(db, before, step)?))
            });
            if forgotten.await? < step as usize {
                return self.shrink().await;
            }
        }
    }

    async fn drop_spent_envelopes(self: &Arc<Self>) -> Result<(), StoreError> {
        let step = self.reserve.step();
        loop {
            let mut files = self.transact(move |db| drop_spent_envelopes(db, step)).await?;
            files.append(&mut self.discarded.lock());
            if files.is_empty() {
                return Ok(());
            }
            self.remove_bodies(files).await;
            self.changed.notify_one();
        }
    }

    /// Gives the disk back some of the pages that dropped messages have left.
    async fn shrink(&self) -> Result<(), StoreError> {
        const STEPS: usize = 8;
        let mut has_shrunk = false;
        for _ in 0..STEPS {
            let reserve = self.reserve.clone();
            let shrunk = self.transact(move |db| {
                let pages = |pragma| db.prepare_cached(pragma)?.query_row((), |row| row.get(0));
                let free: i64 = pages("PRAGMA freelist_count")?;
                // A busy queue uses a few again at once. And each page that goes moves one that is
                // in use, which a draining queue is about to drop.
                let is_worth_it =
                    free > 64 && (3 * free > pages("PRAGMA page_count")? || reserve.is_short());
                if is_worth_it {
                    let vacuum = format!("PRAGMA incremental_vacuum({})", reserve.step());
                    let mut vacuum = db.prepare_cached(&vacuum)?;
                    vacuum.query_map((), |_| Ok(()))?.collect::<Result<(), _>>()?;
                }
                Ok(is_worth_it)
            });
            if !shrunk.await? {
                break;
            }
            has_shrunk = true;
        }
        if has_shrunk {
            let mut condition = self.condition.lock();
            condition.empties_log = true;
            // No row has changed, but there may be more to give back at the next tick.
            condition.changes += 1;
        }
        Ok(())
    }

    /// Reads the whole database beside its everyday work, and has it salvaged if it is damaged.
    pub(crate) async fn check_if_due(
        self: &Arc<Self>,
        schedule: &mut CheckSchedule,
    ) -> Result<(), StoreError> {
        let start = self.folder.files.uptime();
        {
            let mut condition = self.condition.lock();
            let is_due =
                start >= if condition.is_suspect { schedule.earliest } else { schedule.due };
            if !is_due || !condition.is_open {
                return Ok(());
            }
            condition.is_suspect = false;
        }
        // A check opens the database by its name, which must still be that of the node's own.
        if let Err(StoreError::Deleted(_) | StoreError::NotSalvaged(_)) =
            self.promise(|_, _| Ok(())).await
        {
            return Ok(());
        }
        let checked = self.check().await;
        let end = self.folder.files.uptime();
        schedule.earliest = end + 10 * (end - start);
        schedule.due = if checked.is_ok() { end + DAY } else { schedule.earliest };
        match checked {
            Ok(()) => self.sweep_bodies().await,
            Err(StoreError::Damaged(how)) => {
                self.condition.lock().damage = Some(how);
                let salvaged = self.transact(|_| Ok(())).await;
                self.changed.notify_one();
                salvaged
            }
            Err(error) => Err(error),
        }
    }

    async fn check(self: &Arc<Self>) -> Result<(), StoreError> {
        let connection = self.on_disk(|store| Ok(configured(&store.folder, DATABASE))).await??;
        let _interrupt = InterruptOnDrop(connection.get_interrupt_handle());
        self.disk.run(FOR_EVER, move || Ok(check(&connection))).await?
    }

    /// Removes the bodies of earlier runs that no message has. After a salvage they may be those of
    /// lost messages, and join the damaged files.
    async fn sweep_bodies(self: &Arc<Self>) -> Result<(), StoreError> {
        let listed = self.on_disk(|store| {
            let mut files = Vec::new();
            store.folder.files.list(&store.folder.join(BODIES), &mut |name| {
                let file = name.to_str().and_then(|name| name.split_once('-'));
                let numbers = file.and_then(|(run, rest)| {
                    run.parse::<u64>().ok().zip(u64::from_str_radix(rest, 16).ok())
                });
                files.extend(numbers.filter(|(run, _)| *run != store.run));
                Ok(())
            })?;
            Ok(files)
        });
        for files in listed.await?.chunks(1000) {
            let files: Vec<_> =
                files.iter().map(|(run, rest)| format!("{run}-{rest:016x}")).collect();
            let unused = self.transact(|db| {
                let mut query = db.prepare_cached("SELECT 1 FROM messages WHERE file = ?1 UNION ALL SELECT 1 FROM envelopes WHERE file = ?1")?;
                let mut unused = Vec::new();
                for file in files {
                    if !query.exists([&file])? {
                        unused.push(file);
                    }
                }
                Ok(unused)
            });
            let unused = unused.await?;
            let newest = self.condition.lock().damages.last().cloned();
            match newest {
                Some(damage) => self.keep_bodies(unused, damage.path).await?,
                None => self.remove_bodies(unused).await,
            }
        }
        Ok(())
    }

    async fn keep_bodies(
        self: &Arc<Self>,
        files: Vec<String>,
        aside: PathBuf,
    ) -> Result<(), StoreError> {
        let moved = self.on_disk(move |store| {
            for file in files {
                let name = Path::new(BODIES).join(file);
                store.folder.files.rename_into(&store.folder.path.join(&name), &aside, &name)?;
            }
            Ok(())
        });
        Ok(moved.await?)
    }
}
