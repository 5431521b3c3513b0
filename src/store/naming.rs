//! The one way in which a file gets its name in an inbox. It replaces nothing, and follows no link.

use std::{
    fs::{self, File, TryLockError},
    io::{self, ErrorKind},
    os::{fd::OwnedFd, unix::ffi::OsStrExt},
    path::Path,
};

use parking_lot::Mutex;
use rustix::{
    fs::{AtFlags, CWD, Mode, OFlags, mkdirat, openat, renameat, statat},
    io::Errno,
};

/// Ends the name of a hidden file that is locked for as long as it is of use.
pub(crate) const UNFINISHED: &str = ".part";
/// Starts the name of such a file that reserves a final name. All nodes share it.
pub(crate) const CLAIM: &str = ".outernet.";

/// Moves `from` to `relative` inside `root`.
pub(super) fn rename_into(from: &Path, root: &Path, relative: &Path) -> io::Result<()> {
    #[cfg(target_os = "linux")]
    {
        let (parent, name) = relative.parent().zip(relative.file_name()).ok_or(Errno::INVAL)?;
        let flags = rustix::fs::RenameFlags::NOREPLACE;
        match rustix::fs::renameat_with(CWD, from, descend(root, parent)?, name, flags) {
            Err(Errno::INVAL | Errno::NOSYS | Errno::NOTSUP) => {}
            renamed => return Ok(renamed?),
        }
    }
    rename_by_claim(from, root, relative)
}

/// A plain rename overwrites, so nodes that share the folder first claim the name. A hard link
/// would leave two names after a crash, and the message would arrive twice.
fn rename_by_claim(from: &Path, root: &Path, relative: &Path) -> io::Result<()> {
    // Two names that differ only in case may be one, and have two claims.
    static ALONE: Mutex<()> = Mutex::new(());
    let (parent, name) = relative.parent().zip(relative.file_name()).ok_or(Errno::INVAL)?;
    let folder = descend(root, parent)?;
    let _alone = ALONE.lock();
    let _claim = tempfile::Builder::new()
        .prefix(&claim_of(relative))
        .rand_bytes(0)
        .make_in(root, create_locked)?;
    match statat(&folder, name, AtFlags::SYMLINK_NOFOLLOW) {
        Ok(_) => Err(ErrorKind::AlreadyExists.into()),
        Err(Errno::NOENT) => Ok(renameat(CWD, from, &folder, name)?),
        Err(error) => Err(error.into()),
    }
}

fn claim_of(relative: &Path) -> String {
    format!("{CLAIM}{}{UNFINISHED}", blake3::hash(relative.as_os_str().as_bytes()))
}

/// A sweep can take the file before it is locked. `AlreadyExists` then asks for another name.
pub(crate) fn create_locked(path: &Path) -> io::Result<File> {
    let file = File::create_new(path)?;
    // A file system with no locks still takes messages.
    let is_being_swept = matches!(file.try_lock(), Err(TryLockError::WouldBlock));
    if is_being_swept || !fs::exists(path)? {
        return Err(ErrorKind::AlreadyExists.into());
    }
    Ok(file)
}

/// Opens each folder from the one before, and makes it if need be.
pub(super) fn descend(root: &Path, relative: &Path) -> io::Result<OwnedFd> {
    let flags = OFlags::RDONLY | OFlags::DIRECTORY | OFlags::CLOEXEC;
    let mut folder = openat(CWD, root, flags, Mode::empty())?;
    for name in relative {
        let open = || openat(&folder, name, flags | OFlags::NOFOLLOW, Mode::empty());
        folder = match open() {
            Err(Errno::NOENT) => match mkdirat(&folder, name, Mode::from_raw_mode(0o777)) {
                Ok(()) | Err(Errno::EXIST) => open(),
                Err(error) => Err(error),
            },
            Err(Errno::LOOP) => Err(Errno::NOTDIR),
            opened => opened,
        }?;
    }
    Ok(folder)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_name_that_is_taken_or_claimed_is_left_alone() {
        let folder = tempfile::tempdir().unwrap();
        let folder = folder.path();
        fs::write(folder.join("taken"), "first").unwrap();
        fs::write(folder.join(claim_of("claimed".as_ref())), "").unwrap();
        fs::write(folder.join("hidden"), "second").unwrap();
        let rename = |name: &str| rename_by_claim(&folder.join("hidden"), folder, name.as_ref());
        for name in ["taken", "claimed"] {
            assert_eq!(rename(name).unwrap_err().kind(), ErrorKind::AlreadyExists, "{name}");
        }
        rename("free").unwrap();
        let read = |name| fs::read_to_string(folder.join(name)).unwrap();
        assert_eq!(["taken", "free"].map(read), ["first", "second"]);
        assert_eq!(fs::read_dir(folder).unwrap().count(), 3);
    }
}
