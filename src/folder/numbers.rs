//! The numbers that put the pushes of one origin in order. They lie in a folder of the node's store.

use std::{
    fs::{self, File},
    io::{self, Read, Write},
    path::{Path, PathBuf},
    time::{SystemTime, UNIX_EPOCH},
};

use super::wire::{Get, Put};

/// The number that this node has last given to a push of its own.
const OWN: &str = "own";

/// The place of a push among those of its origin.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct Stamp {
    /// It is 0 if the origin has no store.
    pub(crate) number: u64,
    /// The same for two pushes of which the later makes the earlier needless.
    pub(crate) series: u64,
}

impl Stamp {
    pub(super) fn get(input: &mut (impl Read + ?Sized)) -> io::Result<Self> {
        Ok(Self { number: input.get_number()?, series: input.get_number()? })
    }

    pub(super) fn put(&self, output: &mut dyn Write) -> io::Result<()> {
        output.put_number(self.number)?;
        output.put_number(self.series)
    }
}

#[derive(Clone, Debug)]
pub(crate) struct PushNumbers(PathBuf);

impl PushNumbers {
    pub(crate) fn in_store(store: &Path) -> Self {
        Self(store.join("pushes"))
    }

    /// It is higher than the last, whatever the clock does. It is also at least the time, so that a
    /// node whose store was lost goes on above its old numbers.
    pub(crate) fn next(&self) -> io::Result<u64> {
        let now =
            SystemTime::now().duration_since(UNIX_EPOCH).map_or(0, |time| time.as_millis() as u64);
        let next = |last: Stamp| Stamp { number: last.number.saturating_add(1).max(now), ..last };
        Ok(self.update(OWN, next)?.number)
    }

    /// That of the latest push that has come to the `place`.
    pub(super) fn latest(&self, place: &[u8]) -> io::Result<Stamp> {
        self.update(&name_of(place), |last| last)
    }

    pub(super) fn note(&self, place: &[u8], stamp: Stamp) -> io::Result<()> {
        self.update(&name_of(place), |_| stamp).map(drop)
    }

    fn update(&self, name: &str, change: impl FnOnce(Stamp) -> Stamp) -> io::Result<Stamp> {
        if !self.0.is_dir() {
            fs::create_dir_all(&self.0)?;
            File::open(self.0.join(".."))?.sync_all()?;
        }
        let (folder, path, draft) = (File::open(&self.0)?, self.0.join(name), self.0.join("draft"));
        folder.lock()?;
        let last = match File::open(&path) {
            Ok(mut file) => Stamp::get(&mut file)?,
            Err(error) if error.kind() == io::ErrorKind::NotFound => Stamp::default(),
            Err(error) => return Err(error),
        };
        let new = change(last);
        if new != last {
            let mut file = File::create(&draft)?;
            new.put(&mut file)?;
            file.sync_all()?;
            fs::rename(draft, path)?;
            folder.sync_all()?;
        }
        Ok(new)
    }
}

fn name_of(place: &[u8]) -> String {
    blake3::hash(place).to_hex()[..32].into()
}
