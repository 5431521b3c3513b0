//! A whole push or pull, at the client and at the node.

use std::{
    fs,
    io::{self, BufRead, Read, Write},
    os::unix::ffi::OsStrExt,
    path::{self, Path, PathBuf},
    sync::atomic::AtomicU64,
    time::Duration,
};

use rustix::fs::FileType;

use super::{
    compare::Target,
    dir::{Dir, Step},
    list::{Head, Source, cannot_read},
    numbers::{PushNumbers, Stamp},
    receiver::Receiver,
    report::{Change, Report, shown},
    request::{Kind, Request},
    scope::{OwnFiles, Scope, own_file},
    sender::send,
    staging::Staging,
    wire::{Get, Put, Wire, is_given_up, malformed},
};
use crate::text::describe;

/// A `folder` application says this first, so that a client tells nothing to any other.
pub(crate) const GREETING: &[u8] = b"outernet folder 1\n";

/// The path on the client's own machine.
pub(crate) struct Local<'a> {
    pub(crate) path: &'a Path,
    pub(crate) own: &'a OwnFiles,
    pub(crate) request: &'a Request,
    /// Counts the bytes of contents.
    pub(crate) progress: &'a AtomicU64,
    /// For another transfer into the same folder.
    pub(crate) patience: Duration,
}

impl Local<'_> {
    /// Fails if there is nothing to push, or a pattern is wrong.
    pub(crate) fn check_source(&self) -> io::Result<()> {
        self.source().map(drop)
    }

    pub(crate) fn check_patterns(&self) -> io::Result<()> {
        self.scope().map(drop)
    }

    /// For the stamp of a push.
    pub(crate) fn series(&self) -> io::Result<u64> {
        let mut hasher = blake3::Hasher::new();
        Request { stamp: Stamp::default(), ..self.request.clone() }
            .put(Kind::Packed, &mut hasher)?;
        hasher.update(
            path::absolute(self.path)?.components().collect::<PathBuf>().as_os_str().as_bytes(),
        );
        Ok(u64::from_be_bytes(hasher.finalize_xof().get_array()?))
    }

    fn scope(&self) -> io::Result<Scope> {
        Scope::new(self.own, &self.request.options.excluded)
    }

    fn source(&self) -> io::Result<(Source, Scope)> {
        let scope = self.scope()?;
        let open = || {
            if self.path.is_dir() {
                return Ok(Source { folder: scope.open_root(self.path)?, single: None });
            }
            self.path.symlink_metadata()?;
            let (parent, name) = split(self.path)?;
            Ok(Source { folder: scope.open_root(parent)?, single: Some(name) })
        };
        let source = open().map_err(|error| failed(self.path, cannot_read(&error)))?;
        Ok((source, scope))
    }

    /// `watch` gets each change of a dry run.
    pub(crate) fn push(
        &self,
        wire: &mut Wire<'_>,
        watch: &mut dyn FnMut(Change),
    ) -> io::Result<Report> {
        let (source, scope) = self.source()?;
        let with_digests = self.request.options.compares_contents;
        let mut push = |wire: &mut Wire<'_>| {
            self.request.put(Kind::Push, wire.output)?;
            let own = send(&source, &scope, (with_digests, false), wire, self.progress)?;
            let theirs = Report::get(wire.input, watch)?;
            Ok(Report { failures: theirs.failures.max(own.failures), bytes: own.bytes, ..theirs })
        };
        push(wire).map_err(|error| with_last_words(error, wire.input))
    }

    /// Writes the whole push as one message.
    pub(crate) fn pack(&self, output: &mut dyn Write) -> io::Result<Report> {
        let (source, scope) = self.source()?;
        self.request.put(Kind::Packed, output)?;
        let wire = &mut Wire { input: &mut io::empty(), output };
        send(&source, &scope, (self.request.options.compares_contents, true), wire, self.progress)
    }

    /// With `is_folder`, even a single file goes into the path.
    pub(crate) fn pull(
        &self,
        is_folder: bool,
        wire: &mut Wire<'_>,
        watch: &mut dyn FnMut(Change),
    ) -> io::Result<Report> {
        let (scope, options) = (self.scope()?, &self.request.options);
        self.request.put(Kind::Pull, wire.output)?;
        wire.output.flush()?;
        let head = Head::get(wire.input)?;
        let (root_path, new_name) = match &head {
            Head::Single(name) if self.request.path.last() != Some(name) => {
                return Err(malformed("a file that was not asked for"));
            }
            Head::Single(_) if !is_folder && !self.path.is_dir() => {
                split(self.path).map(|(parent, name)| (parent, Some(name)))?
            }
            _ => (self.path, None),
        };
        // In a dry run, an empty folder stands for one that is missing.
        let is_new = !root_path.exists();
        let stand_in = (is_new && options.is_dry_run).then(tempfile::tempdir).transpose()?;
        let root_path = stand_in.as_ref().map_or(root_path, |folder| folder.path());
        let open = || {
            fs::create_dir_all(root_path)?;
            scope.open_root(root_path)
        };
        let root = open().map_err(|error| {
            failed(root_path, format!("cannot be written: {}", describe(&error)))
        })?;
        if let (Head::Folder(attributes), true) = (&head, is_new) {
            root.set_mode(attributes.mode | 0o700)?;
        }
        let target = Target { root: &root, path: &[], new_name: new_name.as_ref() };
        let receiver = Receiver {
            target,
            root_path,
            options,
            scope: &scope,
            is_packed: false,
            progress: self.progress,
            before_commit: &|| Ok(()),
        };
        let mut show = |changes: &mut dyn Read, _: &mut dyn Write| {
            let mut end = Vec::new();
            Report::default().put(&mut end)?;
            Report::get(&mut changes.chain(&end[..]), watch).map(drop)
        };
        let report =
            receiver.receive(&head, &mut Staging::take(&root, self.patience)?, wire, &mut show)?;
        finish_root(&root, &head, &receiver);
        Ok(report)
    }
}

/// The folder that is named keeps its own permissions, and gets only the time.
fn finish_root(root: &Dir, head: &Head, receiver: &Receiver<'_>) {
    if let Head::Folder(attributes) = head
        && receiver.target.path.is_empty()
        && !receiver.options.is_dry_run
    {
        // It fails in another user's folder, whose contents are right all the same.
        _ = attributes.set_time_of(&root.file);
    }
}

fn split(path: &Path) -> io::Result<(&Path, Step)> {
    let name = path.file_name().and_then(|name| Step::new(name.as_bytes()));
    let parent = path.parent().filter(|parent| !parent.as_os_str().is_empty());
    Ok((
        parent.unwrap_or(Path::new(".")),
        name.ok_or_else(|| failed(path, "is no name for a file".into()))?,
    ))
}

fn failed(path: &Path, what: String) -> io::Error {
    io::Error::other(format!("{}: {what}", shown(path)))
}

/// A write fails if the other side has given up, and its reason is then the one to tell.
fn with_last_words(error: io::Error, input: &mut dyn BufRead) -> io::Error {
    if !matches!(error.kind(), io::ErrorKind::BrokenPipe | io::ErrorKind::ConnectionReset) {
        return error;
    }
    input.get_tag().err().filter(is_given_up).unwrap_or(error)
}

/// The folder of an application.
pub(crate) struct Served {
    pub(crate) root: PathBuf,
    pub(crate) is_writable: bool,
    pub(crate) own: OwnFiles,
    /// `None` at a node with no store, to which no push can be queued.
    pub(crate) numbers: Option<PushNumbers>,
    /// For another push to the same folder.
    pub(crate) patience: Duration,
}

impl Served {
    /// Makes a writable folder if need be, and finishes a push that a crash has cut short.
    pub(crate) fn prepare(&self) -> io::Result<()> {
        if self.is_writable {
            fs::create_dir_all(&self.root)?;
            let root = Scope::new(&self.own, &[])?.open_root(&self.root)?;
            // What cannot be finished now is tried again by the next push, which says why.
            _ = Staging::take(&root, Duration::ZERO);
        }
        Ok(())
    }

    /// Serves one client, and tells it of any failure. Gives what it was, and the report.
    pub(crate) fn serve(
        &self,
        origin: &str,
        wire: &mut Wire<'_>,
    ) -> io::Result<(&'static str, Report)> {
        let mut serve = || match Request::get(wire.input)? {
            (Kind::Pull, request) => Ok(("pull", self.send(&request, wire)?)),
            (Kind::Push, request) => {
                let report = self.receive(origin, &request, false, wire)?;
                let report = report.ok_or_else(|| overtaken(origin))?;
                report.put(wire.output)?;
                Ok(("push", report))
            }
            (Kind::Packed, _) => Err(malformed("a queued push on a stream")),
        };
        serve().inspect_err(|error| _ = wire.output.give_up(&describe(error)))
    }

    /// Takes a queued push. One that a later push has made needless changes nothing.
    pub(crate) fn unpack(&self, origin: &str, input: &mut dyn BufRead) -> io::Result<Report> {
        let Ok((Kind::Packed, request)) = Request::get(input) else {
            return Err(io::Error::new(
                io::ErrorKind::InvalidData,
                "a folder takes only what `outernet push` sends",
            ));
        };
        let wire = &mut Wire { input, output: &mut io::sink() };
        Ok(self.receive(origin, &request, true, wire)?.unwrap_or_default())
    }

    fn open(&self, request: &Request) -> io::Result<(Dir, Scope)> {
        let scope = Scope::new(&self.own, &request.options.excluded)?;
        let root = scope.open_root(&self.root);
        let root =
            root.map_err(|error| io::Error::other(format!("its folder {}", cannot_read(&error))))?;
        Ok((root, scope))
    }

    fn send(&self, request: &Request, wire: &mut Wire<'_>) -> io::Result<Report> {
        let (root, scope) = self.open(request)?;
        let (mut source, mut path) = (Source { folder: root, single: None }, PathBuf::new());
        for step in &request.path {
            if source.single.is_some() {
                return Err(failed(&path, "is no folder, and a link is never followed".into()));
            }
            path.push(step);
            if scope.is_own(&source.folder, step) {
                return Err(own_file(&path));
            }
            let unreadable = |error| failed(&path, cannot_read(&error));
            match source.folder.find(step).map_err(unreadable)?.map(|found| found.kind) {
                Some(FileType::Directory) => {
                    source.folder = source.folder.open_dir(step).map_err(unreadable)?
                }
                Some(_) => source.single = Some(step.clone()),
                None => return Err(failed(&path, "there is no such file or folder".into())),
            }
        }
        send(&source, &scope, (request.options.compares_contents, false), wire, &AtomicU64::new(0))
    }

    /// `None` if a later push of the same series has come.
    fn receive(
        &self,
        origin: &str,
        request: &Request,
        is_packed: bool,
        wire: &mut Wire<'_>,
    ) -> io::Result<Option<Report>> {
        if !self.is_writable {
            return Err(io::Error::new(
                io::ErrorKind::PermissionDenied,
                "the folder has no `writable = true`",
            ));
        }
        let ((root, scope), options) = (self.open(request)?, &request.options);
        let head = Head::get(wire.input)?;
        let mut staging = Staging::take(&root, self.patience)?;
        let is_folder_there = || {
            request.path.iter().try_fold(root.open_dir(".")?, |folder, step| folder.open_dir(step))
        };
        let (path, new_name) = match (&head, request.path.split_last()) {
            (Head::Single(_), Some((name, path)))
                if !request.is_folder && is_folder_there().is_err() =>
            {
                (path, Some(name))
            }
            (Head::Single(name), _) => (&request.path[..], Some(name)),
            (Head::Folder(_), _) => (&request.path[..], None),
        };
        let place = self.root.join(path.iter().chain(new_name).collect::<PathBuf>());
        let (place, stamp) =
            ([origin.as_bytes(), b" ", place.as_os_str().as_bytes()].concat(), request.stamp);
        let numbers = self.numbers.as_ref().filter(|_| stamp.number > 0);
        let latest = numbers.map(|numbers| numbers.latest(&place)).transpose()?.unwrap_or_default();
        if latest.number > stamp.number {
            return if latest.series == stamp.series { Ok(None) } else { Err(overtaken(origin)) };
        }
        let receiver = Receiver {
            target: Target { root: &root, path, new_name },
            root_path: &self.root,
            options,
            scope: &scope,
            is_packed,
            progress: &AtomicU64::new(0),
            before_commit: &|| numbers.map_or(Ok(()), |numbers| numbers.note(&place, stamp)),
        };
        let mut pass_on =
            |changes: &mut dyn Read, output: &mut dyn Write| io::copy(changes, output).map(drop);
        let report = receiver.receive(&head, &mut staging, wire, &mut pass_on)?;
        finish_root(&root, &head, &receiver);
        Ok(Some(report))
    }
}

fn overtaken(origin: &str) -> io::Error {
    io::Error::other(format!(
        "a later push from {origin} has come to that path, so this one changes nothing"
    ))
}
