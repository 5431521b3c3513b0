//! The private folder of a fleet's node, and the files in it.

use std::{
    collections::BTreeSet,
    fs::{self, DirBuilder, File, Permissions, TryLockError},
    io::{self, Write},
    os::unix::fs::{DirBuilderExt, MetadataExt, OpenOptionsExt, PermissionsExt},
    path::{Path, PathBuf},
};

use bytesize::ByteSize;
use etcetera::{BaseStrategy, base_strategy::choose_native_strategy};
use rustix::process::geteuid;
use serde::{Deserialize, Serialize};
use walkdir::WalkDir;

use super::view::View;
use crate::{
    identity::SecretKey,
    network::{
        FormatVersion, Former, Members, Network, Roster, SOCKET, STORE, is_file_of_home, read_toml,
    },
    protocol::{Name, PublicKey},
    text::{FileError, Source, describe, printable},
};

const MEMBERSHIP: &str = "node.toml";
const KEY: &str = "key";
const VIEW: &str = "view";
const LOCK: &str = "lock";
const CONTROL: &str = "control";
const NETWORK: &str = "network.toml";
const APPLIED: &str = "applied.toml";
const PROXY: &str = "proxy";

/// The permissions of a home that its group may use. New files there get that group.
const SHARED_FOLDER: u32 = 0o2770;
const SHARED_FILE: u32 = 0o660;
const PRIVATE_FILE: u32 = 0o600;

/// Each write replaces one file whole, so a crash leaves the old one or the new. All calls block.
#[derive(Clone, Debug)]
pub(crate) struct Home(PathBuf);

/// `node.toml`. It is written last, so a home that has it is complete.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct Membership {
    pub(crate) version: FormatVersion,
    pub(crate) name: Name,
    pub(crate) owner: PublicKey,
    /// The one-use key that it joined by. The owner has none.
    pub(crate) invitation: Option<PublicKey>,
    /// Each key that any view has listed as removed.
    #[serde(default)]
    pub(crate) removed: BTreeSet<PublicKey>,
    #[serde(default)]
    pub(crate) former: Former,
}

impl Membership {
    pub(crate) fn new(name: Name, owner: PublicKey, invitation: Option<PublicKey>) -> Self {
        let (removed, former) = Default::default();
        Self { version: FormatVersion, name, owner, invitation, removed, former }
    }

    pub(crate) fn is_owner(&self) -> bool {
        self.invitation.is_none()
    }
}

/// Keeps every other process from running or changing the home.
pub(crate) struct HomeLock {
    _file: File,
}

impl Home {
    pub(crate) fn at(path: PathBuf) -> Self {
        Self(path)
    }

    /// `None` for a user who has no home folder.
    pub(crate) fn usual() -> Option<Self> {
        if geteuid().is_root() {
            return Some(Self::of_machine());
        }
        let folders = choose_native_strategy().ok()?;
        Some(Self(folders.state_dir().unwrap_or_else(|| folders.data_dir()).join("outernet")))
    }

    /// That of root, and of the service.
    pub(crate) fn of_machine() -> Self {
        Self("/var/lib/outernet".into())
    }

    pub(crate) fn path(&self) -> &Path {
        &self.0
    }

    pub(crate) fn shown(&self) -> String {
        shown(&self.0)
    }

    pub(crate) fn socket(&self) -> PathBuf {
        self.0.join(SOCKET)
    }

    /// The socket at which the owner takes `invite`, `apply` and `remove`.
    pub(crate) fn control(&self) -> PathBuf {
        self.0.join(CONTROL)
    }

    /// The file that the operator edits.
    pub(crate) fn network_file(&self) -> PathBuf {
        self.0.join(NETWORK)
    }

    pub(crate) fn has_node(&self) -> io::Result<bool> {
        self.0.join(MEMBERSHIP).try_exists()
    }

    /// Makes the folder if need be. Until it has a node, that also closes it to other users.
    pub(crate) fn create(&self) -> Result<(), FileError> {
        let make = || {
            if !self.has_node()? {
                fs::create_dir_all(self.0.parent().unwrap_or(&self.0))?;
                DirBuilder::new().recursive(true).mode(0o700).create(&self.0)?;
                fs::set_permissions(&self.0, Permissions::from_mode(0o700))?;
                File::open(self.0.join(".."))?.sync_all()?;
            }
            Ok(())
        };
        make().map_err(|error| failed(&self.0, "cannot be made a home", &error))
    }

    /// `None` if another process has it.
    pub(crate) fn lock(&self) -> Result<Option<HomeLock>, FileError> {
        let path = self.0.join(LOCK);
        let lock = || {
            let file = File::options().append(true).create(true).open(&path)?;
            match file.try_lock() {
                Ok(()) => Ok(Some(HomeLock { _file: file })),
                Err(TryLockError::WouldBlock) => Ok(None),
                Err(TryLockError::Error(error)) => Err(error),
            }
        };
        lock().map_err(|error| failed(&path, "cannot be locked", &error))
    }

    pub(crate) fn membership(&self) -> Result<Membership, FileError> {
        read_toml(&Source::open(&self.0.join(MEMBERSHIP), ByteSize::mib(16))?)
    }

    pub(crate) fn save_membership(&self, membership: &Membership) -> Result<(), FileError> {
        self.write_generated(MEMBERSHIP, toml::to_string(membership))
    }

    pub(crate) fn key(&self) -> Result<SecretKey, FileError> {
        SecretKey::load(&self.0.join(KEY))
    }

    /// The key in the file `name`, which is made if it is missing.
    fn key_or_new(&self, name: &str) -> Result<SecretKey, FileError> {
        let path = self.0.join(name);
        if !path.exists() {
            let key =
                SecretKey::generate().map_err(|error| failed(&path, "cannot be made", &error))?;
            self.write(name, key.to_pem().as_bytes())?;
        }
        SecretKey::load(&path)
    }

    /// Makes this the home of the owner `name`. It keeps a key and a network file that are there.
    pub(crate) fn found(&self, name: &Name, network: &str) -> Result<(), FileError> {
        let key = self.key_or_new(KEY)?.public();
        if !self.network_file().exists() {
            self.write(NETWORK, network.as_bytes())?;
        }
        if !self.0.join(Members::FILE).exists() {
            self.save_members(&Members::of_owner(name.clone(), key))?;
        }
        self.save_membership(&Membership::new(name.clone(), key, None))
    }

    /// The key that `invitation` is to enrol. A second try gets the same one.
    pub(crate) fn joining_key(&self, invitation: PublicKey) -> Result<SecretKey, FileError> {
        self.key_or_new(&joining_key(invitation))
    }

    pub(crate) fn forget_joining_key(&self, invitation: PublicKey) {
        // One that stays does no harm.
        _ = fs::remove_file(self.0.join(joining_key(invitation)));
    }

    /// Completes a join. Until the last write, the same token does it all again.
    pub(crate) fn settle(
        &self,
        key: &SecretKey,
        view: &View,
        membership: &Membership,
    ) -> Result<(), FileError> {
        self.save_view(view)?;
        self.write(KEY, key.to_pem().as_bytes())?;
        self.save_membership(membership)
    }

    pub(crate) fn view(&self, membership: &Membership) -> Result<View, FileError> {
        let source = Source::open(&self.0.join(VIEW), View::LARGEST)?;
        let text = String::from_utf8_lossy(source.bytes()).into_owned();
        View::open(text, membership.owner, &membership.name).map_err(|why| {
            let name = &membership.name;
            let advice =
                format!("join again, with a token from `outernet invite --replace {name}`");
            FileError::whole_file(source.name(), format_args!("{why}; {advice}"))
        })
    }

    pub(crate) fn save_view(&self, view: &View) -> Result<(), FileError> {
        self.write(VIEW, view.text().as_bytes())
    }

    /// The URL that `--proxy` has last given.
    pub(crate) fn proxy(&self) -> Result<Option<String>, FileError> {
        let path = self.0.join(PROXY);
        if matches!(path.try_exists(), Ok(false)) {
            return Ok(None);
        }
        let source = Source::open(&path, ByteSize::kib(64))?;
        Ok(Some(String::from_utf8_lossy(source.bytes()).trim().into()))
    }

    pub(crate) fn save_proxy(&self, url: Option<&str>) -> Result<(), FileError> {
        let path = self.0.join(PROXY);
        match url {
            Some(url) => self.write(PROXY, format!("{url}\n").as_bytes()),
            None if !path.exists() => Ok(()),
            None => {
                fs::remove_file(&path).map_err(|error| failed(&path, "cannot be removed", &error))
            }
        }
    }

    /// Lets the home's group use every command. Only its user can read the key and the proxy.
    pub(crate) fn share_with_group(&self) -> Result<(), FileError> {
        let share = || {
            let store = self.0.join(STORE);
            fs::create_dir_all(&store)?;
            // SQLite would make it without write permission for the group, and its logs take after it.
            File::options().append(true).create(true).open(store.join("store.db"))?;
            for entry in WalkDir::new(&store).into_iter().chain(WalkDir::new(&self.0).max_depth(1))
            {
                let entry = entry?;
                let is_own = entry.path().starts_with(&store) || is_file_of_home(entry.file_name());
                let mode = match entry.file_type() {
                    kind if kind.is_dir() && (is_own || entry.depth() == 0) => SHARED_FOLDER,
                    kind if kind.is_file()
                        && is_own
                        && !is_secret(&entry.file_name().to_string_lossy()) =>
                    {
                        SHARED_FILE
                    }
                    _ => continue,
                };
                // The owner's file belongs to whoever has last edited it, and is shared already.
                let metadata = fs::symlink_metadata(entry.path())?;
                if metadata.mode() & mode != mode && metadata.uid() == geteuid().as_raw() {
                    fs::set_permissions(entry.path(), Permissions::from_mode(mode))?;
                }
            }
            Ok(())
        };
        share().map_err(|error| failed(&self.0, "cannot be shared with its group", &error))
    }

    /// Whether it is a service's home, and this process has another user.
    pub(crate) fn is_shared_by_other(&self) -> bool {
        self.file_mode() == SHARED_FILE
            && self.0.metadata().is_ok_and(|folder| folder.uid() != geteuid().as_raw())
    }

    /// The permissions for a file or socket that the commands need.
    pub(crate) fn file_mode(&self) -> u32 {
        let is_shared =
            self.0.metadata().is_ok_and(|folder| folder.mode() & 0o7777 == SHARED_FOLDER);
        if is_shared { SHARED_FILE } else { PRIVATE_FILE }
    }

    pub(crate) fn members(&self) -> Result<Members, FileError> {
        Members::open(&self.0.join(Members::FILE))
    }

    pub(crate) fn save_members(&self, members: &Members) -> Result<(), FileError> {
        self.write_generated(Members::FILE, members.to_toml())
    }

    /// The file as the operator has edited it.
    pub(crate) fn edited(&self) -> Result<Source, FileError> {
        Source::open(&self.network_file(), Network::LARGEST_FILE)
    }

    /// The file as it was last applied. `None` until the owner has first run.
    pub(crate) fn applied(&self) -> Result<Option<Source>, FileError> {
        let path = self.0.join(APPLIED);
        if matches!(path.try_exists(), Ok(false)) {
            return Ok(None);
        }
        Source::open(&path, Network::LARGEST_FILE).map(Some)
    }

    pub(crate) fn save_applied(&self, source: &Source) -> Result<(), FileError> {
        self.write(APPLIED, source.bytes())
    }

    /// The network that this home's node runs, or would.
    pub(crate) fn network(&self) -> Result<Network, FileError> {
        let membership = self.membership()?;
        if membership.is_owner() {
            let source = self.applied()?.map_or_else(|| self.edited(), Ok)?;
            return Network::of_fleet(
                source,
                &self.0,
                Roster { members: &self.members()?, own: None },
            );
        }
        let view = self.view(&membership)?;
        let network = view.content().and_then(|content| content.network(self, &membership));
        network.map_err(|why| FileError::whole_file(&shown(&self.0.join(VIEW)), why))
    }

    fn write_generated(
        &self,
        name: &str,
        text: Result<String, toml::ser::Error>,
    ) -> Result<(), FileError> {
        let text = text.map_err(|error| FileError::whole_file(name, error))?;
        self.write(name, format!("# outernet writes this file.\n{text}").as_bytes())
    }

    fn write(&self, name: &str, bytes: &[u8]) -> Result<(), FileError> {
        let (path, draft) = (self.0.join(name), self.0.join(format!(".{name}.new")));
        let write = || {
            let mut options = File::options();
            let mut file =
                options.write(true).create(true).truncate(true).mode(PRIVATE_FILE).open(&draft)?;
            if !is_secret(name) && self.file_mode() == SHARED_FILE {
                file.set_permissions(Permissions::from_mode(SHARED_FILE))?;
            }
            file.write_all(bytes)?;
            file.sync_all()?;
            fs::rename(&draft, &path)?;
            File::open(&self.0)?.sync_all()
        };
        write().map_err(|error| failed(&path, "cannot be written", &error))
    }
}

fn is_secret(name: &str) -> bool {
    let name = name.trim_start_matches('.');
    name.starts_with(KEY) || name.starts_with(PROXY)
}

fn joining_key(invitation: PublicKey) -> String {
    format!("key-for-{invitation}")
}

fn shown(path: &Path) -> String {
    printable(path.as_os_str().as_encoded_bytes(), 4096)
}

fn failed(path: &Path, what: &str, error: &io::Error) -> FileError {
    FileError::whole_file(&shown(path), format_args!("{what}: {}", describe(error)))
}
