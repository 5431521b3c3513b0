//! The files, folders and lines that `send` reads.

use std::{
    cell::Cell,
    collections::HashMap,
    fs::{File, Metadata},
    io::{self, BufRead, BufReader, IsTerminal, Read, Seek, SeekFrom},
    ops::ControlFlow,
    os::{
        fd::AsFd,
        unix::{ffi::OsStrExt, fs::MetadataExt},
    },
    path::{Path, PathBuf},
    pin::Pin,
    sync::{Once, OnceLock},
};

use bytesize::ByteSize;
use tokio::{io::AsyncRead, task::spawn_blocking};
use walkdir::{DirEntry, WalkDir};

use super::off_thread::OffThread;
use crate::{
    Message,
    cli::{Failure, output},
    client::{FileReader, FileSource, Growth, Source},
    text::{describe, printable},
};

const LONGEST_LINE: ByteSize = ByteSize::mib(16);

/// One message, as the user knows it.
#[derive(Default)]
pub(super) struct Item {
    pub(super) shown: String,
    pub(super) name: Option<Vec<u8>>,
    /// A file may still grow before its turn comes.
    pub(super) size: Cell<u64>,
    /// The bytes of the messages before it.
    pub(super) start: u64,
}

impl Item {
    pub(super) fn of_path(path: &Path) -> Self {
        let name = path.file_name().filter(|_| !is_stdin(path)).map(|name| name.as_bytes().into());
        Self { shown: shown(path), name, ..Self::default() }
    }
}

/// Takes a message with what tells it from the others: its name, or else its number.
pub(super) type Take<'a> = &'a mut dyn FnMut(Item, Vec<u8>, Message) -> ControlFlow<()>;

/// The number and, if all are known, the size of the messages. A mistyped name is found here,
/// before anything is sent.
pub(super) fn measure(
    paths: &[PathBuf],
    is_recursive: bool,
) -> Result<(usize, Option<u64>), Failure> {
    let (mut count, mut total) = (0, Some(0));
    let mut add =
        |size: Option<u64>| (count, total) = (count + 1, total.zip(size).map(|(a, b)| a + b));
    for path in paths {
        if is_recursive && !is_stdin(path) && path.is_dir() {
            for entry in walk(path) {
                match entry {
                    Ok(entry) if entry.file_type().is_file() => {
                        let details = entry.path().symlink_metadata().ok();
                        details.iter().for_each(note_lost_mode);
                        add(Some(details.map_or(0, |details| details.len())));
                    }
                    Ok(entry) => output::note(format_args!(
                        "{}: left out, since it is no regular file",
                        shown(entry.path())
                    )),
                    Err(_) => add(Some(0)),
                }
            }
        } else {
            add(size_of(path)?);
        }
    }
    Ok((count, total))
}

/// Says once that a file which is private, or can be run, will not arrive so.
fn note_lost_mode(details: &Metadata) {
    static NOTED: Once = Once::new();
    if details.mode() & 0o104 != 0o004 {
        NOTED.call_once(|| output::note("`send -r` carries no file modes; `outernet push` does"));
    }
}

/// Ids are made of names, so two files or folders of one name would pass for copies.
pub(super) fn check_names(paths: &[PathBuf]) -> Result<(), Failure> {
    let mut names = HashMap::new();
    for path in paths.iter().filter(|path| !is_stdin(path)) {
        if let Some(first) = names.insert(own_name(path), path) {
            let (first, second) = (shown(first), shown(path));
            return Err(Failure::BadInput(format!(
                "{first} and {second} have the same name, so --id would give them the same id; send them with two keys, or send the folder above with -r"
            )));
        }
    }
    Ok(())
}

/// `.` has a name too.
fn own_name(path: &Path) -> PathBuf {
    let resolved = || Some(path.canonicalize().ok()?.file_name()?.into());
    path.file_name().map(PathBuf::from).or_else(resolved).unwrap_or_default()
}

/// All but the folders under `folder`, by name. It follows no link inside, and goes on after a
/// path that cannot be read.
fn walk(folder: &Path) -> impl Iterator<Item = Result<DirEntry, (PathBuf, io::Error)>> {
    let entries = WalkDir::new(folder).min_depth(1).sort_by_file_name().into_iter();
    let entries = entries.map(move |entry| {
        entry.map_err(|error| {
            let path = error.path().unwrap_or(folder).to_owned();
            (path, error.into_io_error().unwrap_or(io::ErrorKind::Other.into()))
        })
    });
    entries.filter(|entry| !entry.as_ref().is_ok_and(|entry| entry.file_type().is_dir()))
}

/// Gives `take` a message for each file, and one that fails for each path that cannot be read.
/// With `may_grow`, what is appended to a file meanwhile is left out. This blocks.
pub(super) fn read_files(
    paths: &[PathBuf],
    is_recursive: bool,
    may_grow: bool,
    take: Take<'_>,
) -> ControlFlow<()> {
    let read =
        |path: &Path| read_file(path, if may_grow { Growth::left_out() } else { Growth::Fails });
    let mut number = 0;
    let mut take_file = |path: &Path, name: Option<Vec<u8>>, read: io::Result<(Message, u64)>| {
        let (message, size) = read
            .unwrap_or_else(|error| (Message::of_file(FileSource::Unreadable(error), Some(0)), 0));
        number += 1;
        let key = name.clone().unwrap_or_else(|| number.to_string().into());
        let message = name.iter().fold(message, |message, name| message.with_name(&name[..]));
        take(Item { name, size: size.into(), ..Item::of_path(path) }, key, message)
    };
    for path in paths {
        if !is_recursive || is_stdin(path) || !path.is_dir() {
            take_file(path, Item::of_path(path).name, read(path))?;
            continue;
        }
        let own = own_name(path);
        for entry in walk(path) {
            let (found, read) = match entry {
                Ok(entry) if !entry.file_type().is_file() => continue,
                Ok(entry) => (entry.path().to_owned(), read(entry.path())),
                Err((found, error)) => (found, Err(error)),
            };
            let name = own.join(found.strip_prefix(path).unwrap_or(&found));
            take_file(&found, Some(name.as_os_str().as_bytes().into()), read)?;
        }
    }
    ControlFlow::Continue(())
}

/// A pipe goes to a spool on disk, so that it can be sent again.
fn read_file(path: &Path, growth: Growth) -> io::Result<(Message, u64)> {
    let details = (!is_stdin(path)).then(|| path.metadata()).transpose()?;
    let Some(size) = details.filter(Metadata::is_file).map(|details| details.len()) else {
        let (mut input, mut start) = (one_version(path, growth)?, Vec::new());
        let size = input.by_ref().take(Message::SMALL + 1).read_to_end(&mut start)? as u64;
        if size <= Message::SMALL {
            return Ok((Message::new(start), size));
        }
        if let Some(copy) = stdin_copy(path) {
            let size = copy.metadata()?.len();
            return Ok((Message::of_file(FileSource::Spool(copy.try_clone()?), Some(size)), size));
        }
        let mut spool = spool()?;
        let size = io::copy(&mut start.chain(input), &mut spool)?;
        return Ok((Message::of_file(FileSource::Spool(spool), Some(size)), size));
    };
    let source = FileSource::Path(path.into(), growth);
    let mut bytes = Vec::with_capacity(size.min(Message::SMALL) as usize + 1);
    let read = (size <= Message::SMALL)
        .then(|| source.read_from(0)?.take(Message::SMALL + 1).read_to_end(&mut bytes));
    Ok(match read {
        Some(Ok(size)) if size as u64 <= Message::SMALL => (Message::new(bytes), size as u64),
        // One that cannot be read now gets another try in its turn.
        _ => (Message::of_file(source, Some(size)), size),
    })
}

/// Gives `take` a message for each line, as it comes. This blocks.
pub(super) fn read_lines(paths: &[PathBuf], take: Take<'_>) -> Result<(), String> {
    let mut number = 0u64;
    for path in paths {
        let input = match stdin_copy(path) {
            Some(_) => one_version(path, Growth::Fails),
            None => open(path).map(|file| Box::new(file) as Box<dyn Read + Send>),
        };
        let mut input = BufReader::new(input.map_err(|error| unreadable(path, &error))?);
        for own_number in 1u64.. {
            let mut line = Vec::new();
            let read = input.by_ref().take(LONGEST_LINE.0 + 2).read_until(b'\n', &mut line);
            if read.map_err(|error| unreadable(path, &error))? == 0 {
                break;
            }
            if line.pop_if(|last| *last == b'\n').is_some() {
                line.pop_if(|last| *last == b'\r');
            }
            let (shown, size) = (format!("{}, line {own_number}", shown(path)), line.len() as u64);
            if size > LONGEST_LINE.0 {
                return Err(format!("{shown}: is over the limit of {LONGEST_LINE} for a line"));
            }
            number += 1;
            if take(
                Item { shown, size: size.into(), ..Item::default() },
                number.to_string().into(),
                Message::new(line),
            )
            .is_break()
            {
                return Ok(());
            }
        }
    }
    Ok(())
}

/// All of standard input, once it has been read for several nodes.
static STDIN_COPY: OnceLock<File> = OnceLock::new();

/// Reads standard input to its end, so that each later reader gets all of it.
pub(in crate::cli) async fn keep_stdin() -> Result<(), Failure> {
    if io::stdin().is_terminal() {
        output::note("Type the message, and end it with Ctrl-D.");
    }
    let copy = spawn_blocking(|| {
        let mut spool = spool()?;
        io::copy(&mut one_version(Path::new("-"), Growth::left_out())?, &mut spool).map(|_| spool)
    });
    let copy = copy.await.unwrap_or_else(|panic| Err(panic.into()));
    _ = STDIN_COPY
        .set(copy.map_err(|error| Failure::BadInput(unreadable(Path::new("-"), &error)))?);
    Ok(())
}

/// Whether a person is about to type `path`.
pub(super) fn is_typed(path: &Path) -> bool {
    is_stdin(path) && STDIN_COPY.get().is_none() && io::stdin().is_terminal()
}

fn stdin_copy(path: &Path) -> Option<&'static File> {
    STDIN_COPY.get().filter(|_| is_stdin(path))
}

fn spool() -> io::Result<File> {
    let no_spool = |error| io::Error::other(format!("no spool in $TMPDIR: {}", describe(&error)));
    tempfile::tempfile().map_err(no_spool)
}

fn open(path: &Path) -> io::Result<File> {
    if is_stdin(path) {
        Ok(io::stdin().as_fd().try_clone_to_owned()?.into())
    } else {
        File::open(path)
    }
}

/// Reads the rest of `path`. If that is a regular file, this fails rather than mix two versions.
fn one_version(path: &Path, growth: Growth) -> io::Result<Box<dyn Read + Send>> {
    if let Some(copy) = stdin_copy(path) {
        return Ok(Box::new(FileReader::new(copy.try_clone()?, 0, growth)?));
    }
    let mut file = open(path)?;
    match file.stream_position() {
        Ok(start) if file.metadata()?.is_file() => {
            // Standard input shares its position with the shell. Some files in /proc have no end.
            _ = file.seek(SeekFrom::End(0));
            Ok(Box::new(FileReader::new(file, start, growth)?))
        }
        _ => Ok(Box::new(file)),
    }
}

pub(in crate::cli) async fn open_message(path: &Path) -> Result<Pin<Box<dyn AsyncRead>>, String> {
    let own = path.to_owned();
    let opened = spawn_blocking(move || one_version(&own, Growth::left_out())).await;
    let reader = opened.unwrap_or_else(|panic| Err(panic.into()));
    Ok(Box::pin(OffThread::new(reader.map_err(|error| unreadable(path, &error))?)))
}

pub(in crate::cli) fn is_stdin(path: &Path) -> bool {
    path == Path::new("-")
}

fn shown(path: &Path) -> String {
    if is_stdin(path) {
        "standard input".into()
    } else {
        printable(path.as_os_str().as_bytes(), 4096)
    }
}

/// `None` for a pipe.
pub(super) fn size_of(path: &Path) -> Result<Option<u64>, Failure> {
    match (!is_stdin(path)).then(|| path.metadata()) {
        None => Ok(None),
        Some(Err(error)) => Err(Failure::BadInput(unreadable(path, &error))),
        Some(Ok(details)) if details.is_dir() => Err(Failure::BadInput(format!(
            "{} is a folder; add -r, or pipe `tar c` of it into this command",
            shown(path)
        ))),
        Some(Ok(details)) => Ok(details.is_file().then_some(details.len())),
    }
}

fn unreadable(path: &Path, error: &io::Error) -> String {
    format!("{}: cannot be read: {}", shown(path), describe(error))
}
