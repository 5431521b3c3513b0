//! A store's one writing connection, and what keeps its commits worth something. It all blocks.

use std::{mem, sync::Arc};

use parking_lot::Mutex;
use rusqlite::{Connection, config::DbConfig};

use super::{
    clock::{Clock, Progress},
    damage::{Damage, list_damage},
    error::StoreError,
    file_system::{FileId, Lock},
    folder::{BODIES, DATABASE, Folder, LOCK, LOG, LOG_INDEX},
    format::{self, Found},
    reserve::{Reserve, checkpoint},
    salvage::{finish_salvage, salvage},
    witness::Witness,
};
use crate::protocol::{QueueSummary, Timestamp};

/// How often the files are looked after, in milliseconds.
const WATCH: Timestamp = 1000;
/// An idle node notes its clocks this often, in milliseconds.
const CLOCKS: Timestamp = 3_600_000;

/// What the writer and the rest of the store tell each other.
#[derive(Default)]
pub(super) struct Condition {
    pub(super) is_open: bool,
    /// Why the store takes no messages.
    pub(super) obstacle: Option<StoreError>,
    /// The queue has met the end of the disk, and the reserve is still whole.
    pub(super) is_nearly_full: bool,
    /// What earlier salvages have left.
    pub(super) damages: Vec<Damage>,
    /// What the queue held when it was last counted.
    pub(super) summary: Option<QueueSummary>,
    /// The undeliverable messages whose verdict is damage.
    pub(super) damaged_messages: u32,
    /// A transaction has failed, so the database is due for a check.
    pub(super) is_suspect: bool,
    /// What a check has found. The database is salvaged before the next transaction.
    pub(super) damage: Option<String>,
    /// The log is to give its space back after the next commit.
    pub(super) empties_log: bool,
    /// Goes up whenever the database may have changed.
    pub(super) changes: u64,
}

pub(super) struct Writer {
    folder: Folder,
    reserve: Reserve,
    clock: Arc<Clock>,
    condition: Arc<Mutex<Condition>>,
    state: State,
    /// What is wrong with the database, until it has been salvaged.
    damage: Option<String>,
    /// Why the last salvage has failed, and the uptime at which it is tried again.
    failed_salvage: Option<(StoreError, Timestamp)>,
    /// A salvage must not set the clocks back.
    has_set_clock: bool,
    /// The uptime at which the files are looked after again, or else opening is tried again.
    next_watch: Timestamp,
    lock_id: Option<FileId>,
    /// It is dropped last, once the database is closed.
    _lock: Lock,
}

enum State {
    Open(Box<Open>),
    Closed(StoreError),
}

struct Open {
    connection: Connection,
    progress: Progress,
    witness: Witness,
    /// The files that a commit must be in, for the next start to find it.
    file_ids: [(&'static str, Option<FileId>); 4],
}

impl Writer {
    /// Leaves a migration or a salvage for the first transaction, so that the node starts at once.
    pub(super) fn new(
        folder: Folder,
        lock: Lock,
        reserve: Reserve,
        clock: Arc<Clock>,
        condition: Arc<Mutex<Condition>>,
    ) -> Result<Self, StoreError> {
        let mut writer = Self {
            lock_id: folder.files.file_id(&folder.join(LOCK))?,
            folder,
            reserve,
            clock,
            condition,
            state: State::Closed(StoreError::NotAnswering),
            damage: None,
            failed_salvage: None,
            has_set_clock: false,
            next_watch: Timestamp::MIN,
            _lock: lock,
        };
        let opened = match writer.connect() {
            Ok(Found::Version1(_)) => Ok(()),
            Ok(found) => writer.open(found),
            Err(error) => Err(error),
        };
        match opened {
            Err(error) if !error.lets_node_start() => return Err(error),
            Err(error) => writer.close(error),
            Ok(()) => {}
        }
        Ok(writer)
    }

    fn connect(&self) -> Result<Found, StoreError> {
        finish_salvage(&self.folder)?;
        self.reserve.spend_on(|| format::connect(&self.folder))
    }

    fn adopt(&mut self, connection: Connection, progress: Progress) -> Result<(), StoreError> {
        let folder = &self.folder;
        let witness = self.reserve.spend_on(|| {
            folder.files.make_folder(&folder.join(BODIES), false)?;
            Ok(Witness::open(folder, progress.commits)?)
        })?;
        let id_of = |name| folder.files.file_id(&folder.join(name));
        let file_ids = [
            (DATABASE, id_of(DATABASE)?),
            (LOG, id_of(LOG)?),
            (LOG_INDEX, id_of(LOG_INDEX)?),
            (LOCK, self.lock_id),
        ];
        if self.reserve.hold().is_err() {
            self.reserve.release(&connection);
        }
        self.reserve.configure(&connection)?;
        if !mem::replace(&mut self.has_set_clock, true) {
            self.clock.resume(progress.moment);
        }
        self.notice_damage();
        self.state = State::Open(Box::new(Open { connection, progress, witness, file_ids }));
        let mut condition = self.condition.lock();
        condition.is_open = true;
        condition.changes += 1;
        condition.obstacle = None;
        Ok(())
    }

    fn close(&mut self, cause: StoreError) {
        if let State::Open(open) = &self.state {
            _ = open.connection.set_db_config(DbConfig::SQLITE_DBCONFIG_NO_CKPT_ON_CLOSE, true);
        }
        self.state = State::Closed(cause.clone());
        let mut condition = self.condition.lock();
        condition.is_open = false;
        condition.obstacle = Some(cause);
    }

    /// Does whatever the database needs before it can be used.
    fn reopen(&mut self) -> Result<(), StoreError> {
        let how = match self.damage.clone() {
            Some(how) => how,
            None => match self.connect() {
                Err(StoreError::Damaged(how)) => how,
                found => return self.open(found?),
            },
        };
        let start = self.folder.files.uptime();
        let Err(error) = salvage(&self.folder, &how) else {
            self.damage = None;
            self.failed_salvage = None;
            // A database that was salvaged a moment ago would come out no better.
            return self.open(self.connect().map_err(StoreError::beyond_salvage)?);
        };
        let failure = StoreError::NotSalvaged(error.to_string());
        self.damage = Some(how);
        self.failed_salvage = Some((failure.clone(), self.after_a_pause(start)));
        // Sending what it can is what makes room for the next try.
        match self.connect() {
            Ok(Found::Current(connection, progress)) => self.adopt(connection, progress)?,
            _ => return Err(failure),
        }
        _ = self.check_promises();
        Ok(())
    }

    fn open(&mut self, found: Found) -> Result<(), StoreError> {
        let (connection, progress) = match found {
            Found::Nothing => {
                format::create(&self.folder).map_err(|error| self.reserve.classify(error))?
            }
            Found::Current(connection, progress) => (connection, progress),
            Found::Version1(connection) => {
                let migrated =
                    self.reserve.transact(&connection, |db| format::migrate(db, &self.folder));
                checkpoint(&connection, "TRUNCATE");
                let progress = migrated.map_err(StoreError::beyond_salvage)?;
                tracing::info!(node = %self.folder.node, "migrated the store to format 2");
                (connection, progress)
            }
        };
        self.adopt(connection, progress)
    }

    /// When to try again what has failed since `start`. A long try must leave the disk to others.
    fn after_a_pause(&self, start: Timestamp) -> Timestamp {
        let now = self.folder.files.uptime();
        now + WATCH + 10 * (now - start)
    }

    /// Comes before each batch of transactions.
    pub(super) fn look_after(&mut self) {
        let start = self.folder.files.uptime();
        let found = self.condition.lock().damage.take();
        let is_due = self.failed_salvage.as_ref().is_some_and(|(_, due)| start >= *due);
        // With a file deleted, this connection is the only way to the messages.
        if let State::Open(open) = &self.state
            && (found.is_some() || is_due)
            && self.check_files(open).is_ok()
        {
            let how = found.or(self.damage.take()).unwrap_or_default();
            self.close(StoreError::Damaged(how.clone()));
            self.damage = Some(how);
            self.next_watch = Timestamp::MIN;
        }
        if start < self.next_watch {
            return;
        }
        self.next_watch = start + WATCH;
        if let State::Open(open) = &mut self.state {
            open.witness.sync();
            self.notice_damage();
            _ = self.check_promises();
            let is_nearly_full = self.reserve.is_nearly_full();
            self.condition.lock().is_nearly_full = is_nearly_full;
        } else if let Err(error) = self.reopen() {
            self.close(error);
            self.next_watch = self.after_a_pause(start);
        }
    }

    fn notice_damage(&self) {
        let Ok(damages) = list_damage(&self.folder) else { return };
        let known = mem::replace(&mut self.condition.lock().damages, damages.clone());
        for damage in damages.iter().filter(|damage| !known.contains(damage)) {
            tracing::error!(node = %self.folder.node, "{damage}");
        }
    }

    /// Whether a new record would be there at the next start, and could be dropped again.
    pub(super) fn check_promises(&mut self) -> Result<(), StoreError> {
        if let State::Open(open) = &mut self.state {
            open.witness.restore(&self.folder, open.progress.commits);
        }
        let open = match &self.state {
            State::Open(open) => open,
            State::Closed(cause) => return Err(cause.clone()),
        };
        let checked = self.check_files(open).and_then(|()| match &self.failed_salvage {
            Some((failure, _)) => Err(failure.clone()),
            None => self.reserve.hold(),
        });
        let before = mem::replace(&mut self.condition.lock().obstacle, checked.clone().err());
        if before.is_some() != checked.is_err() {
            _ = self.reserve.configure(&open.connection);
            if let Err(obstacle) = &checked {
                self.log_obstacle(obstacle);
            }
        }
        checked
    }

    fn log_obstacle(&self, obstacle: &StoreError) {
        let path = self.folder.path.display();
        tracing::error!(node = %self.folder.node, "the store {path} takes no messages: {obstacle}");
    }

    fn check_files(&self, open: &Open) -> Result<(), StoreError> {
        for (name, id) in open.file_ids {
            if self.folder.files.file_id(&self.folder.join(name))? != id {
                // What only a deleted log has would go with this process.
                checkpoint(&open.connection, "PASSIVE");
                return Err(StoreError::Deleted(name));
            }
        }
        Ok(())
    }

    pub(super) fn has_obstacle(&self) -> bool {
        self.condition.lock().obstacle.is_some()
    }

    pub(super) fn commit(
        &mut self,
        work: impl FnOnce(&Connection) -> rusqlite::Result<()>,
    ) -> Result<(), StoreError> {
        let open = match &mut self.state {
            State::Open(open) => open,
            State::Closed(cause) => return Err(cause.clone()),
        };
        let last = open.progress;
        let committed = self.reserve.transact(&open.connection, |db| {
            let changes = db.total_changes();
            work(db)?;
            let moment = self.clock.now();
            let is_due = moment.has_stepped_since(last.moment)
                || moment.running.saturating_sub(last.moment.running) > CLOCKS;
            if db.total_changes() == changes && !is_due {
                return Ok(None);
            }
            let progress = Progress { commits: last.commits + 1, moment };
            progress.write(db)?;
            Ok(Some(progress))
        });
        match &committed {
            Ok(None) => {}
            Ok(Some(progress)) => {
                open.progress = *progress;
                open.witness.note(progress.commits);
                self.condition.lock().changes += 1;
            }
            Err(StoreError::Full) => {
                self.reserve.release(&open.connection);
                self.condition.lock().obstacle = Some(StoreError::Full);
            }
            Err(_) => self.condition.lock().is_suspect = true,
        }
        let empties_log = mem::take(&mut self.condition.lock().empties_log);
        if empties_log {
            let mode = if self.reserve.is_held() { "TRUNCATE" } else { "RESTART" };
            checkpoint(&open.connection, mode);
        }
        committed.map(drop)
    }
}
