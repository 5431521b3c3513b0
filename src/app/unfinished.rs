//! A hidden file in an inbox, locked while it is written so that no other process sweeps it away.

use std::{
    fs::{self, DirEntry, File, TryLockError},
    io::{self, ErrorKind, Write},
    path::Path,
    time::Duration,
};

use tempfile::{Builder, NamedTempFile, PersistError};

use crate::{
    protocol::Name,
    store::{OsFile, StoreFile},
};

const SUFFIX: &str = ".part";
/// Starts the name of a file that reserves a final name. All nodes share it.
const CLAIM: &str = ".outernet.";
/// Where no lock can tell, a file that has stood still for this long has no writer.
const ABANDONED_AFTER: Duration = Duration::from_secs(24 * 3600);

/// Dropping it removes it. All that it does blocks.
pub(super) struct Unfinished {
    file: NamedTempFile<OsFile>,
    size: u64,
}

impl Unfinished {
    pub(super) fn create(folder: &Path, node: &Name) -> io::Result<Self> {
        Builder::new()
            .prefix(&prefix(node))
            .suffix(SUFFIX)
            .make_in(folder, |path| create_locked(path).map(OsFile::with_early_sync))
            .map(|file| Self { file, size: 0 })
    }

    pub(super) fn file(&self) -> &dyn StoreFile {
        self.file.as_file()
    }

    /// Gives it its final name, or gives it back if that is taken. Nothing is overwritten.
    pub(super) fn publish(self, folder: &Path, name: &str) -> io::Result<Option<Self>> {
        let Err(PersistError { error, file }) = self.file.persist_noclobber(folder.join(name))
        else {
            return Ok(None);
        };
        match error.kind() {
            ErrorKind::AlreadyExists => Ok(Some(Self { file, ..self })),
            // File systems have several ways to say that they lack hard links. Any other cause
            // fails again.
            _ => Self { file, ..self }.publish_by_claim(folder, name),
        }
    }

    /// A plain rename overwrites, so nodes that share the folder first claim the name. An empty
    /// file under the name itself would do that too, but a reader could take it for a message.
    fn publish_by_claim(self, folder: &Path, name: &str) -> io::Result<Option<Self>> {
        let claim = format!("{CLAIM}{name}{SUFFIX}");
        let _claim =
            match Builder::new().prefix(&claim).rand_bytes(0).make_in(folder, create_locked) {
                Err(error) if error.kind() == ErrorKind::AlreadyExists => return Ok(Some(self)),
                claim => claim?,
            };
        let path = folder.join(name);
        match fs::symlink_metadata(&path) {
            Ok(_) => Ok(Some(self)),
            Err(error) if error.kind() != ErrorKind::NotFound => Err(error),
            Err(_) => self.file.persist(path).map(|_| None).map_err(|failure| failure.error),
        }
    }
}

impl Write for Unfinished {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.file().write_from(self.size, bytes)?;
        self.size += bytes.len() as u64;
        Ok(bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

/// Nodes may share a folder, and each sweeps only its own files. A hyphen ends the name, so one
/// inside it is written as a dot, which no name has: `edge` must not sweep for `edge-01`.
fn prefix(node: &Name) -> String {
    format!(".outernet-{}-", node.as_str().replace('-', "."))
}

/// A sweep can take the file before it is locked. `AlreadyExists` then asks for another name.
fn create_locked(path: &Path) -> io::Result<File> {
    let file = File::create_new(path)?;
    // A file system with no locks still takes messages.
    let is_being_swept = matches!(file.try_lock(), Err(TryLockError::WouldBlock));
    if is_being_swept || !fs::exists(path)? {
        return Err(ErrorKind::AlreadyExists.into());
    }
    Ok(file)
}

/// Removes `entry` if it is an unfinished file of `node` that no process is writing.
pub(super) fn sweep(entry: &DirEntry, node: &Name) -> io::Result<()> {
    let name = entry.file_name();
    let name = name.to_string_lossy();
    let is_ours =
        name.ends_with(SUFFIX) && (name.starts_with(CLAIM) || name.starts_with(&prefix(node)));
    if !is_ours || !entry.file_type()?.is_file() {
        return Ok(());
    }
    // The lock is held until the file is gone.
    let file = File::open(entry.path());
    let is_abandoned = match file.as_ref().map(File::try_lock_shared) {
        Ok(Ok(())) => true,
        Ok(Err(TryLockError::WouldBlock)) => false,
        _ => entry.metadata()?.modified()?.elapsed().is_ok_and(|age| age > ABANDONED_AFTER),
    };
    if is_abandoned { fs::remove_file(entry.path()) } else { Ok(()) }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_node_sweeps_nothing_of_one_with_a_like_name() {
        let folder = tempfile::tempdir().unwrap();
        let nodes = ["a", "a-b", "a_b", "a-"].map(|name| Name::parse(name.as_bytes()).unwrap());
        for node in &nodes {
            Unfinished::create(folder.path(), node).unwrap().file.keep().unwrap();
        }
        let entries = || fs::read_dir(folder.path()).unwrap();
        for (node, left) in nodes.iter().zip([3, 2, 1, 0]) {
            entries().for_each(|entry| sweep(&entry.unwrap(), node).unwrap());
            assert_eq!(entries().count(), left, "{node}");
        }
    }

    #[test]
    fn with_no_hard_links_a_name_that_is_taken_or_claimed_is_left_alone() {
        let folder = tempfile::tempdir().unwrap();
        let folder = folder.path();
        fs::write(folder.join("taken"), "first").unwrap();
        fs::write(folder.join(".outernet.claimed.part"), "").unwrap();
        let mut file = Unfinished::create(folder, &Name::parse(b"A").unwrap()).unwrap();
        file.write_all(b"second").unwrap();
        for name in ["taken", "claimed"] {
            file = file.publish_by_claim(folder, name).unwrap().expect(name);
        }
        assert!(file.publish_by_claim(folder, "free").unwrap().is_none());
        let read = |name| fs::read_to_string(folder.join(name)).unwrap();
        assert_eq!(["taken", "free"].map(read), ["first", "second"]);
        assert_eq!(fs::read_dir(folder).unwrap().count(), 3);
    }
}
