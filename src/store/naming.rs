//! The one way in which a file gets its name in an inbox. It replaces nothing, and follows no link.

use std::{
    fs::{self, File, TryLockError},
    io::{self, ErrorKind},
    os::fd::OwnedFd,
    path::Path,
};

use rustix::{
    fs::{AtFlags, CWD, Mode, OFlags, mkdirat, openat, renameat, statat},
    io::Errno,
};
use tempfile::{Builder, NamedTempFile};

/// Ends the name of a hidden file that is locked for as long as it is of use.
pub(crate) const UNFINISHED: &str = ".part";
/// Starts the name of such a file that reserves a final name. All nodes share it.
pub(crate) const CLAIM: &str = ".outernet.";

/// Moves `from` to `relative` inside `root`. Where the system cannot refuse to replace a file, this
/// looks first, while it holds what `exclude` gives. A hard link would leave two names after a
/// crash, and the message would arrive twice.
pub(super) fn rename_into<T>(
    from: &Path,
    root: &Path,
    relative: &Path,
    exclude: impl FnOnce() -> io::Result<T>,
) -> io::Result<()> {
    let (parent, name) = relative.parent().zip(relative.file_name()).ok_or(Errno::INVAL)?;
    let folder = descend(root, parent)?;
    #[cfg(any(target_os = "linux", target_os = "macos"))]
    match rustix::fs::renameat_with(CWD, from, &folder, name, rustix::fs::RenameFlags::NOREPLACE) {
        Err(Errno::INVAL | Errno::NOSYS | Errno::NOTSUP | Errno::PERM) => {}
        renamed => return Ok(renamed?),
    }
    let _alone = exclude()?;
    match statat(&folder, name, AtFlags::SYMLINK_NOFOLLOW) {
        Ok(_) => Err(ErrorKind::AlreadyExists.into()),
        Err(Errno::NOENT) => Ok(renameat(CWD, from, &folder, name)?),
        Err(error) => Err(error.into()),
    }
}

/// Keeps the nodes that share `inbox` off the name `relative`, until it is dropped.
pub(super) fn claim(inbox: &Path, relative: &Path) -> io::Result<NamedTempFile> {
    // Two names that differ only in case may be one.
    let hash = blake3::hash(relative.to_string_lossy().to_lowercase().as_bytes());
    let name = format!("{CLAIM}{hash}{UNFINISHED}");
    Builder::new().prefix(&name).rand_bytes(0).make_in(inbox, create_locked)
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
    fn a_name_has_one_claim_at_a_time_in_any_case() {
        let folder = tempfile::tempdir().unwrap();
        let claim = |name: &str| claim(folder.path(), name.as_ref()).map_err(|error| error.kind());
        let first = claim("a/name").unwrap();
        assert_eq!(claim("a/NAME").err(), Some(ErrorKind::AlreadyExists));
        assert!(claim("a/other").is_ok());
        drop(first);
        assert!(claim("a/name").is_ok());
        assert_eq!(fs::read_dir(folder.path()).unwrap().count(), 0);
    }

    #[test]
    fn a_name_that_is_taken_is_left_alone() {
        let folder = tempfile::tempdir().unwrap();
        let folder = folder.path();
        fs::write(folder.join("taken"), "first").unwrap();
        fs::write(folder.join("hidden"), "second").unwrap();
        let rename =
            |name: &str| rename_into(&folder.join("hidden"), folder, name.as_ref(), || Ok(()));
        assert_eq!(rename("taken").unwrap_err().kind(), ErrorKind::AlreadyExists);
        rename("free").unwrap();
        let read = |name| fs::read_to_string(folder.join(name)).unwrap();
        assert_eq!(["taken", "free"].map(read), ["first", "second"]);
    }
}
