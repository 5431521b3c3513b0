//! An open folder, and what can be done one name below it. Nothing here follows a link.

use std::{
    ffi::{OsStr, OsString},
    fs::{File, Metadata},
    io::{self, Read, Write},
    os::unix::{
        ffi::{OsStrExt, OsStringExt},
        fs::MetadataExt,
    },
    path::Path,
};

use rustix::{
    fs::{self as at, AtFlags, FileType, Mode, OFlags, Stat, Timespec, Timestamps, UTIME_OMIT},
    io::Errno,
};

use super::wire::{Get, Put, malformed};

/// The folder in which changes wait. No list may have this name, at any depth.
pub(super) const STAGING: &str = ".outernet-staging";

/// Each level holds a descriptor.
pub(super) const DEEPEST: usize = 128;

/// The permission bits that are kept, which leaves out the set-id ones.
const KEPT_BITS: u32 = 0o1777;

/// One step of a path. It cannot lead up, or to the staging folder.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(super) struct Step(OsString);

impl Step {
    const LONGEST: usize = 255;

    pub(super) fn new(bytes: &[u8]) -> Option<Self> {
        // Some file systems ignore case.
        let is_special =
            matches!(bytes, b"" | b"." | b"..") || bytes.eq_ignore_ascii_case(STAGING.as_bytes());
        let is_one = bytes.len() <= Self::LONGEST && !bytes.contains(&b'/') && !bytes.contains(&0);
        (is_one && !is_special).then(|| Self(OsStr::from_bytes(bytes).into()))
    }

    pub(super) fn get(input: &mut (impl Read + ?Sized)) -> io::Result<Self> {
        Self::new(&input.get_bytes(Self::LONGEST)?)
            .ok_or_else(|| malformed("a name that is no file's"))
    }

    pub(super) fn put(&self, output: &mut (impl Write + ?Sized)) -> io::Result<()> {
        output.put_bytes(self.0.as_bytes())
    }
}

impl AsRef<Path> for Step {
    fn as_ref(&self) -> &Path {
        self.0.as_ref()
    }
}

/// What is kept of a file beside its content.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Attributes {
    pub(super) mode: u32,
    /// Seconds since 1970, and nanoseconds.
    pub(super) modified: (i64, u32),
}

impl Attributes {
    pub(super) fn of(details: &Metadata) -> Self {
        Self {
            mode: details.mode() & KEPT_BITS,
            modified: (details.mtime(), details.mtime_nsec() as u32),
        }
    }

    pub(super) fn get(input: &mut (impl Read + ?Sized)) -> io::Result<Self> {
        Ok(Self {
            mode: input.get_number()? as u32 & KEPT_BITS,
            modified: (input.get_number()? as i64, input.get_at_most(999_999_999)? as u32),
        })
    }

    pub(super) fn put(&self, output: &mut (impl Write + ?Sized)) -> io::Result<()> {
        let (seconds, nanoseconds) = self.modified;
        output.put_number(self.mode.into())?;
        output.put_number(seconds as u64)?;
        output.put_number(nanoseconds.into())
    }

    fn times(&self) -> Timestamps {
        let (seconds, nanoseconds) = self.modified;
        Timestamps {
            last_access: Timespec { tv_sec: 0, tv_nsec: UTIME_OMIT },
            last_modification: Timespec { tv_sec: seconds, tv_nsec: nanoseconds as _ },
        }
    }

    pub(super) fn set_time_of(&self, file: &File) -> io::Result<()> {
        Ok(at::futimens(file, &self.times())?)
    }

    pub(super) fn give_to(&self, file: &File) -> io::Result<()> {
        set_mode(file, self.mode)?;
        self.set_time_of(file)
    }
}

fn set_mode(file: &File, mode: u32) -> io::Result<()> {
    Ok(at::fchmod(file, Mode::from_bits_truncate(mode as _))?)
}

/// Lets the disk work beside the transfer, so that the sync at its end finds little to do.
pub(super) fn start_writing_back(file: &File) {
    // It is only advice.
    #[cfg(target_os = "linux")]
    let _ = at::fadvise(file, 0, None, at::Advice::DontNeed);
}

/// What is at one name.
#[derive(Clone, Copy, Debug)]
pub(super) struct Found {
    pub(super) kind: FileType,
    pub(super) attributes: Attributes,
    pub(super) size: u64,
    pub(super) has_other_names: bool,
}

impl From<Stat> for Found {
    fn from(stat: Stat) -> Self {
        let mode: u32 = stat.st_mode as _;
        Self {
            kind: FileType::from_raw_mode(stat.st_mode),
            attributes: Attributes {
                mode: mode & KEPT_BITS,
                modified: (stat.st_mtime as _, stat.st_mtime_nsec as _),
            },
            size: stat.st_size as u64,
            has_other_names: stat.st_nlink > 1,
        }
    }
}

/// A device and an inode.
pub(super) type DirId = (u64, u64);

pub(super) struct Dir {
    pub(super) file: File,
    pub(super) id: DirId,
}

const NEVER_ELSEWHERE: OFlags =
    OFlags::NOFOLLOW.union(OFlags::CLOEXEC).union(OFlags::NONBLOCK).union(OFlags::NOCTTY);

impl Dir {
    /// The folder that a user has named, through whatever links lead there.
    pub(super) fn open_root(path: &Path) -> io::Result<Self> {
        Self::of(at::open(path, OFlags::DIRECTORY | OFlags::CLOEXEC, Mode::empty())?.into())
    }

    fn of(file: File) -> io::Result<Self> {
        let details = file.metadata()?;
        Ok(Self { file, id: (details.dev(), details.ino()) })
    }

    pub(super) fn attributes(&self) -> io::Result<Attributes> {
        Ok(Attributes::of(&self.file.metadata()?))
    }

    /// Its set-group-id bit stays, since that says who owns the files that others make there.
    pub(super) fn set_mode(&self, mode: u32) -> io::Result<()> {
        set_mode(&self.file, mode | (self.file.metadata()?.mode() & 0o2000))
    }

    pub(super) fn set_attributes(&self, attributes: Attributes) -> io::Result<()> {
        self.set_mode(attributes.mode)?;
        attributes.set_time_of(&self.file)
    }

    pub(super) fn open_dir(&self, name: impl AsRef<Path>) -> io::Result<Self> {
        let flags = NEVER_ELSEWHERE | OFlags::DIRECTORY;
        Self::of(at::openat(&self.file, name.as_ref(), flags, Mode::empty())?.into())
    }

    pub(super) fn open_file(&self, name: impl AsRef<Path>) -> io::Result<File> {
        self.open_regular(name.as_ref(), OFlags::RDONLY, 0)
    }

    /// For a staged file, which may have a mode that forbids writing.
    pub(super) fn open_for_update(&self, name: &str) -> io::Result<File> {
        set_mode(&self.open_file(name)?, 0o600)?;
        self.open_regular(name.as_ref(), OFlags::RDWR, 0)
    }

    /// Replaces whatever has that name.
    pub(super) fn create_file(&self, name: &str, mode: u32) -> io::Result<File> {
        let create =
            || self.open_regular(name.as_ref(), OFlags::RDWR | OFlags::CREATE | OFlags::EXCL, mode);
        match create() {
            Err(error) if error.kind() == io::ErrorKind::AlreadyExists => {
                self.remove(name).and_then(|()| create())
            }
            created => created,
        }
    }

    fn open_regular(&self, name: &Path, flags: OFlags, mode: u32) -> io::Result<File> {
        let mode = Mode::from_bits_truncate(mode as _);
        let file = File::from(at::openat(&self.file, name, NEVER_ELSEWHERE | flags, mode)?);
        if flags.contains(OFlags::EXCL) || file.metadata()?.is_file() {
            return Ok(file);
        }
        Err(io::Error::other("it is no regular file"))
    }

    pub(super) fn find(&self, name: impl AsRef<Path>) -> io::Result<Option<Found>> {
        match at::statat(&self.file, name.as_ref(), AtFlags::SYMLINK_NOFOLLOW) {
            Err(Errno::NOENT) => Ok(None),
            found => Ok(Some(found?.into())),
        }
    }

    /// In no order, and without the staging folder.
    pub(super) fn names(&self) -> io::Result<impl Iterator<Item = io::Result<Step>> + use<>> {
        let entries = at::Dir::read_from(&self.file)?;
        Ok(entries.filter_map(|entry| match entry {
            Ok(entry) => Step::new(entry.file_name().to_bytes()).map(Ok),
            Err(error) => Some(Err(error.into())),
        }))
    }

    pub(super) fn read_link(&self, name: &Step) -> io::Result<OsString> {
        let target = at::readlinkat(&self.file, name.as_ref(), Vec::new())?;
        Ok(OsString::from_vec(target.into_bytes()))
    }

    /// Replaces whatever has that name.
    pub(super) fn create_link(
        &self,
        name: &str,
        target: &OsStr,
        attributes: Attributes,
    ) -> io::Result<()> {
        self.remove(name)?;
        at::symlinkat(target, &self.file, name)?;
        Ok(at::utimensat(&self.file, name, &attributes.times(), AtFlags::SYMLINK_NOFOLLOW)?)
    }

    pub(super) fn create_dir(&self, name: impl AsRef<Path>, mode: u32) -> io::Result<()> {
        Ok(at::mkdirat(&self.file, name.as_ref(), Mode::from_bits_truncate(mode as _))?)
    }

    /// A file, a link or an empty folder. One that is missing is no error.
    pub(super) fn remove(&self, name: impl AsRef<Path>) -> io::Result<()> {
        let unlink = |flags| at::unlinkat(&self.file, name.as_ref(), flags);
        match unlink(AtFlags::empty()) {
            Err(Errno::NOENT) => Ok(()),
            Err(Errno::ISDIR) => Ok(unlink(AtFlags::REMOVEDIR)?),
            // Linux is alone in saying that it is a folder.
            Err(Errno::PERM) if unlink(AtFlags::REMOVEDIR).is_ok() => Ok(()),
            removed => Ok(removed?),
        }
    }

    pub(super) fn move_to(
        &self,
        name: &str,
        target: &Self,
        new_name: impl AsRef<Path>,
    ) -> io::Result<()> {
        Ok(at::renameat(&self.file, name, &target.file, new_name.as_ref())?)
    }

    /// Syncs its whole file system, which costs far less than a sync for each of many files.
    pub(super) fn sync_all_below(&self) -> io::Result<()> {
        #[cfg(target_os = "linux")]
        at::syncfs(&self.file)?;
        #[cfg(not(target_os = "linux"))]
        at::sync();
        Ok(())
    }
}
