//! Where a path in a network file points.

use std::{
    env,
    path::{Path, PathBuf},
};

use crate::text::{printable, quoted};

/// `path` with a leading `~` made the home folder, and a warning if it is not what it seems.
/// A path that is still relative starts at `folder`.
pub(super) fn expand(path: &Path, folder: &Path) -> (PathBuf, Option<String>) {
    let as_written = |why: &str| {
        let [written, taken] = [path, &folder.join(path)].map(|path| path.display().to_string());
        let taken = printable(taken.as_bytes(), 400);
        (path.into(), Some(format!("{} means {taken}, because {why}", quoted(written))))
    };
    let Ok(rest) = path.strip_prefix("~") else {
        return match path.as_os_str().as_encoded_bytes() {
            [b'~' | b'$', ..] => as_written("only a leading ~/ is expanded"),
            _ => (path.into(), None),
        };
    };
    // Earlier versions made such a folder, and it may hold messages or keys.
    if folder.join("~").is_dir() {
        return as_written(
            "a folder called ~ is there; to use the home folder, move its files and remove ./~",
        );
    }
    match env::home_dir().filter(|home| home.is_absolute()) {
        Some(home) => (home.join(rest), None),
        None => as_written("this user has no home folder"),
    }
}
