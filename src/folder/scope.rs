//! What a transfer leaves alone: the node's own files, and what the user has excluded.

use std::{
    ffi::{OsStr, OsString},
    io,
    os::unix::{ffi::OsStrExt, fs::MetadataExt},
    path::{self, Path, PathBuf},
};

use foldhash::HashSet;
use ignore::gitignore::{Gitignore, GitignoreBuilder};

use super::dir::{Dir, DirId, Step};
use crate::{
    network::{Network, is_file_of_home},
    text::quoted,
};

/// The files and folders that make a node what it is.
#[derive(Clone, Debug, Default)]
pub(crate) struct OwnFiles {
    pub(crate) paths: Vec<PathBuf>,
    /// Its applications may have their folders there too.
    pub(crate) home: Option<PathBuf>,
}

impl OwnFiles {
    /// One machine may run all the nodes of a file, so the store of each counts.
    pub(crate) fn of(network: &Network) -> Self {
        if let Some(fleet) = &network.fleet {
            return Self { paths: Vec::new(), home: path::absolute(&fleet.home).ok() };
        }
        let stores = network.nodes.iter().filter_map(|node| node.store.clone());
        let paths =
            stores.chain(network.certificates.clone()).chain([network.source.name().into()]);
        Self { paths: paths.flat_map(path::absolute).collect(), home: None }
    }

    /// The home and then the paths, with a zero byte between two.
    pub(crate) fn to_bytes(&self) -> Vec<u8> {
        let all = [self.home.as_deref().unwrap_or(Path::new(""))]
            .into_iter()
            .chain(self.paths.iter().map(|path| &**path));
        all.map(|path| path.as_os_str().as_bytes()).collect::<Vec<_>>().join(&0)
    }

    pub(crate) fn from_bytes(bytes: &[u8]) -> Self {
        let mut all =
            bytes.split(|&byte| byte == 0).map(|path| PathBuf::from(OsStr::from_bytes(path)));
        Self { home: all.next().filter(|home| home.is_absolute()), paths: all.collect() }
    }
}

/// Own files are known by their folder and their name, which holds however a path leads to them.
#[derive(Default)]
pub(super) struct Scope {
    own: HashSet<(DirId, OsString)>,
    home: Option<DirId>,
    /// The folders above own files. Their permissions guard those.
    above: HashSet<DirId>,
    excluded: Option<Gitignore>,
}

fn id_of(folder: &Path) -> Option<DirId> {
    folder.metadata().ok().map(|details| (details.dev(), details.ino()))
}

impl Scope {
    pub(super) fn new(own: &OwnFiles, patterns: &[String]) -> io::Result<Self> {
        let mut scope = Self { home: own.home.as_deref().and_then(id_of), ..Self::default() };
        for (path, is_own) in own
            .paths
            .iter()
            .map(|path| (path, true))
            .chain(own.home.iter().map(|home| (home, false)))
        {
            for path in [path::absolute(path), path.canonicalize()].iter().flatten() {
                for part in path.ancestors() {
                    // Another link in the place of one on the way would lead the node elsewhere.
                    if (is_own && part == path) || part.is_symlink() {
                        scope.own.extend(entry_of(part));
                    }
                    scope.above.extend(id_of(part));
                }
            }
        }
        if !patterns.is_empty() {
            let wrong = |error: ignore::Error| {
                io::Error::new(io::ErrorKind::InvalidInput, format!("--exclude: {error}"))
            };
            let mut builder = GitignoreBuilder::new("");
            for pattern in patterns {
                builder.add_line(None, pattern).map_err(wrong)?;
            }
            scope.excluded = Some(builder.build().map_err(wrong)?);
        }
        Ok(scope)
    }

    /// Opens a folder that is named, unless it is or lies in one of the node's own.
    pub(super) fn open_root(&self, path: &Path) -> io::Result<Dir> {
        let real = path.canonicalize()?;
        if real.ancestors().filter_map(entry_of).any(|(folder, name)| self.has_own(folder, name)) {
            return Err(own_file(path));
        }
        Dir::open_root(&real)
    }

    pub(super) fn is_own(&self, folder: &Dir, name: &Step) -> bool {
        self.above.contains(&folder.id) && self.has_own(folder.id, name.as_ref().into())
    }

    fn has_own(&self, folder: DirId, name: OsString) -> bool {
        (self.home == Some(folder) && is_file_of_home(&name)) || self.own.contains(&(folder, name))
    }

    pub(super) fn is_above_own(&self, folder: &Dir) -> bool {
        self.above.contains(&folder.id)
    }

    /// `path` starts at the folder that is copied.
    pub(super) fn is_excluded(&self, path: &Path, is_folder: bool) -> bool {
        self.excluded.as_ref().is_some_and(|patterns| patterns.matched(path, is_folder).is_ignore())
    }
}

fn entry_of(path: &Path) -> Option<(DirId, OsString)> {
    Some((id_of(path.parent()?)?, path.file_name()?.into()))
}

pub(super) const IS_OWN: &str = "it is one of the node's own files";

pub(super) fn own_file(path: &Path) -> io::Error {
    let name = path.file_name().unwrap_or_default().as_encoded_bytes();
    io::Error::other(format!("{}: {IS_OWN}", quoted(name)))
}
