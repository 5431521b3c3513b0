//! A hidden file in an inbox, locked while it is written so that no other process sweeps it away.

use std::{
    fs::{self, DirEntry, File, TryLockError},
    io::{self, Write},
    path::Path,
    time::Duration,
};

use tempfile::{Builder, NamedTempFile};

use crate::{
    protocol::Name,
    store::{CLAIM, FileSystem, Os, OsFile, StoreFile, UNFINISHED, create_locked},
};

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
            .suffix(UNFINISHED)
            .make_in(folder, |path| create_locked(path).map(OsFile::with_early_sync))
            .map(|file| Self { file, size: 0 })
    }

    pub(super) fn file(&self) -> &dyn StoreFile {
        self.file.as_file()
    }

    /// Gives it its final name. `AlreadyExists` says that this is taken.
    pub(super) fn publish(&mut self, folder: &Path, name: &str) -> io::Result<()> {
        Os.publish(self.file.path(), folder, name.as_ref())?;
        self.file.disable_cleanup(true);
        Ok(())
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

/// Removes `entry` if it is an unfinished file of `node` that no process is writing.
pub(super) fn sweep(entry: &DirEntry, node: &Name) -> io::Result<()> {
    let name = entry.file_name();
    let name = name.to_string_lossy();
    let is_ours =
        name.ends_with(UNFINISHED) && (name.starts_with(CLAIM) || name.starts_with(&prefix(node)));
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
}
