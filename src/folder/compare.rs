//! The receiver's reading of a list: what differs goes into a journal, and what is lacking is wanted.

use std::{
    ffi::OsStr,
    hash::BuildHasher,
    io::{self, Read, Write},
    os::unix::ffi::OsStrExt,
    path::{Path, PathBuf},
};

use foldhash::{HashSet, quality::RandomState};
use rustix::fs::FileType;

use super::{
    commit::{Edit, Visit},
    delta::WORTH_COMPARING,
    digest::{Digest, Digester},
    dir::{Attributes, DEEPEST, Dir, Found, Step},
    list::{Entry, Head, Item},
    report::{Change, Report, shown},
    request::Options,
    scope::{IS_OWN, Scope, own_file},
    sender::Want,
    staging::{Staging, staged_name},
    wire::{Put, malformed},
};
use crate::text::describe;

/// Where a list goes.
pub(super) struct Target<'a> {
    pub(super) root: &'a Dir,
    /// From the root to the folder, which is made if need be.
    pub(super) path: &'a [Step],
    /// For a single file: its name there.
    pub(super) new_name: Option<&'a Step>,
}

/// A folder of the target that the list is inside.
struct Level {
    /// `None` if it is not there yet.
    folder: Option<Dir>,
    /// Its `Enter`, until something needs that in the journal.
    unwritten: Option<Edit>,
    /// Nothing in it can be changed.
    is_barred: bool,
    /// Hashes of the listed names that it has. So a list cannot make this grow beyond the target's own size.
    listed: HashSet<u64>,
}

pub(super) struct Comparison<'a, 's> {
    pub(super) options: &'a Options,
    pub(super) scope: &'a Scope,
    pub(super) staging: &'a mut Staging<'s>,
    /// It gets edits, or in a dry run the changes in words.
    pub(super) journal: &'a mut dyn Write,
    /// It gets each [`Want`], and then the path that it is for.
    pub(super) wants: &'a mut dyn Write,
    /// The sender is there to be asked for parts of files.
    pub(super) is_live: bool,
}

/// What a comparison has found.
#[derive(Default)]
pub(super) struct Findings {
    /// `deleted` counts what would be.
    pub(super) report: Report,
    pub(super) files: u64,
    pub(super) has_items: bool,
    pub(super) has_edits: bool,
}

struct Walker<'a, 's> {
    job: Comparison<'a, 's>,
    root: &'a Dir,
    levels: Vec<Level>,
    /// From the root. Its first `start` steps are the target's own path.
    path: PathBuf,
    start: usize,
    names: RandomState,
    found: Findings,
    buffer: Vec<u8>,
}

impl<'a> Comparison<'a, '_> {
    pub(super) fn read_list(
        self,
        head: &Head,
        target: &Target<'a>,
        list: &mut dyn Read,
    ) -> io::Result<Findings> {
        let top = Level {
            folder: Some(target.root.open_dir(".")?),
            unwritten: None,
            is_barred: false,
            listed: HashSet::default(),
        };
        let mut walker = Walker {
            job: self,
            root: target.root,
            levels: vec![top],
            path: PathBuf::new(),
            start: target.path.len(),
            names: RandomState::default(),
            found: Findings::default(),
            buffer: Vec::new(),
        };
        walker.go_to(target.path, head)?;
        match head {
            Head::Folder(_) => walker.read_folder(list)?,
            Head::Single(name) => {
                walker.read_single(name, target.new_name.unwrap_or(name), list)?
            }
        }
        while walker.levels.len() > 1 {
            walker.leave()?;
        }
        if !walker.job.options.is_dry_run {
            Edit::Leave.put(walker.job.journal)?;
        }
        Want::put(None, walker.job.wants)?;
        Ok(walker.found)
    }
}

impl Walker<'_, '_> {
    fn go_to(&mut self, path: &[Step], head: &Head) -> io::Result<()> {
        for (index, step) in path.iter().enumerate() {
            self.path.push(step);
            if self.folder().is_some_and(|folder| self.job.scope.is_own(folder, step)) {
                return Err(own_file(&self.path));
            }
            let found = self.folder().map(|folder| folder.find(step)).transpose()?.flatten();
            let is_link = found.is_some_and(|found| found.kind == FileType::Symlink);
            let visit = match head {
                Head::Folder(attributes) if index + 1 == path.len() && !is_link => {
                    Visit::Listed(*attributes)
                }
                _ if found.is_none_or(|found| found.kind == FileType::Directory) => Visit::OnTheWay,
                _ => {
                    return Err(io::Error::other(format!(
                        "{} is no folder, and a link is never followed",
                        shown(&self.path)
                    )));
                }
            };
            self.enter(step, visit, found)?;
        }
        Ok(())
    }

    fn read_single(&mut self, listed: &Step, name: &Step, list: &mut dyn Read) -> io::Result<()> {
        let mut item = Item::get(list)?;
        if let Item::Named(own, entry) = item {
            if own != *listed || matches!(entry, Entry::Enter(_)) {
                return Err(malformed("something other than the one file"));
            }
            let found = self.folder().map(|folder| folder.find(name)).transpose()?.flatten();
            let kinds = [FileType::RegularFile, FileType::Symlink, FileType::Directory];
            if found.is_some_and(|found| !kinds.contains(&found.kind)) {
                let name = shown(name.as_ref());
                return Err(io::Error::other(format!("{name} is a device, a socket or a pipe")));
            }
            self.take(name, entry)?;
            item = Item::get(list)?;
        }
        if item == Item::Leave { Ok(()) } else { Err(malformed("more than the one file")) }
    }

    fn read_folder(&mut self, list: &mut dyn Read) -> io::Result<()> {
        loop {
            match Item::get(list)? {
                Item::Named(_, Entry::Enter(_)) if self.levels.len() > self.start + DEEPEST => {
                    return Err(malformed("folders that are too deep"));
                }
                Item::Named(name, entry) => {
                    if self.job.scope.is_excluded(
                        &self.inner_path().join(&name),
                        matches!(entry, Entry::Enter(_)),
                    ) {
                        return Err(malformed("a name that is excluded"));
                    }
                    self.take(&name, entry)?;
                }
                Item::Leave => {
                    if self.job.options.deletes {
                        self.doom_unlisted()?;
                    }
                    if self.levels.len() == self.start + 1 {
                        return Ok(());
                    }
                    self.leave()?;
                }
            }
        }
    }

    fn level(&self) -> &Level {
        self.levels.last().expect("the root's level stays")
    }

    fn folder(&self) -> Option<&Dir> {
        self.level().folder.as_ref()
    }

    /// From the folder that is copied.
    fn inner_path(&self) -> &Path {
        let mut steps = self.path.components();
        steps.by_ref().take(self.start).for_each(drop);
        steps.as_path()
    }

    fn fail(&mut self, why: impl std::fmt::Display) {
        self.found.report.fail(&self.path, why);
    }

    fn take(&mut self, name: &Step, entry: Entry) -> io::Result<()> {
        self.path.push(name);
        self.found.has_items |= !matches!(entry, Entry::LeftOut { .. });
        self.found.files += u64::from(matches!(entry, Entry::File { .. }));
        let found = self.look_for(name, &entry);
        match (entry, found) {
            (Entry::Enter(attributes), Ok(found)) => {
                return self.enter(name, Visit::Listed(attributes), found);
            }
            (Entry::Enter(_), Err(())) => {
                self.push_level(None, Edit::Enter(name.clone(), Visit::OnTheWay), true);
                return Ok(());
            }
            (Entry::LeftOut { why, is_failure: true }, _) => self.fail(why),
            (Entry::LeftOut { why, .. }, _) => self.found.report.note(&self.path, why),
            (Entry::File { attributes, size, digest }, Ok(found)) => {
                self.take_file(name, (attributes, size, digest), found)?
            }
            (Entry::Link { attributes, target }, Ok(found)) => {
                self.take_link(name, attributes, &target, found)?
            }
            (_, Err(())) => {}
        }
        self.path.pop();
        Ok(())
    }

    /// What the target has at `name`. After an error, which has been reported, that is left alone.
    fn look_for(&mut self, name: &Step, entry: &Entry) -> Result<Option<Found>, ()> {
        let Level { folder, is_barred, listed, .. } =
            self.levels.last_mut().expect("the root's level stays");
        let Some(folder) = folder else { return if *is_barred { Err(()) } else { Ok(None) } };
        let found = folder.find(name);
        if self.job.options.deletes && matches!(found, Ok(Some(_))) {
            listed.insert(self.names.hash_one(name));
        }
        if self.job.scope.is_own(folder, name) && !matches!(entry, Entry::LeftOut { .. }) {
            self.fail(format_args!("is not replaced, since {IS_OWN}"));
            return Err(());
        }
        let is_folder = matches!(found, Ok(Some(Found { kind: FileType::Directory, .. })));
        if matches!(found, Ok(Some(_))) && self.job.scope.is_excluded(self.inner_path(), is_folder)
        {
            self.fail("is not replaced, since what is there is excluded");
            return Err(());
        }
        found.map_err(|error| {
            self.fail(format_args!("cannot be looked at there: {}", describe(&error)))
        })
    }

    fn enter(&mut self, name: &Step, mut visit: Visit, found: Option<Found>) -> io::Result<()> {
        let existing = found.filter(|found| found.kind == FileType::Directory);
        let opened =
            self.folder().filter(|_| existing.is_some()).map(|parent| parent.open_dir(name));
        let folder = match opened.transpose() {
            Ok(folder) if folder.as_ref().is_none_or(|folder| folder.id.0 == self.root.id.0) => {
                folder
            }
            barred => {
                self.fail(barred.err().map_or("is on another file system there".into(), |error| {
                    format!("cannot be opened there: {}", describe(&error))
                }));
                self.push_level(None, Edit::Enter(name.clone(), Visit::OnTheWay), true);
                return Ok(());
            }
        };
        if visit != Visit::ToEmpty
            && folder.as_ref().is_some_and(|folder| self.job.scope.is_above_own(folder))
        {
            visit = Visit::OnTheWay;
        }
        self.push_level(folder, Edit::Enter(name.clone(), visit), false);
        match visit {
            Visit::Listed(attributes)
                if existing.is_none_or(|found| found.attributes != attributes) =>
            {
                self.change(None)
            }
            Visit::Listed(_) => {
                self.found.report.unchanged += 1;
                Ok(())
            }
            Visit::OnTheWay | Visit::ToEmpty => Ok(()),
        }
    }

    fn push_level(&mut self, folder: Option<Dir>, enter: Edit, is_barred: bool) {
        self.levels.push(Level {
            folder,
            unwritten: Some(enter),
            is_barred,
            listed: HashSet::default(),
        });
    }

    fn leave(&mut self) -> io::Result<()> {
        self.path.pop();
        match self.levels.pop() {
            Some(Level { unwritten: None, .. }) => Edit::Leave.put(self.job.journal),
            _ => Ok(()),
        }
    }

    /// Notes that what is at `path` changes, by `edit` or by being entered.
    fn change(&mut self, edit: Option<Edit>) -> io::Result<()> {
        let is_deletion = matches!(edit, Some(Edit::Delete(_)));
        let report = &mut self.found.report;
        *if is_deletion { &mut report.deleted } else { &mut report.changed } += 1;
        if self.job.options.is_dry_run {
            let change = if is_deletion { Change::Delete } else { Change::Update };
            return change(shown(&self.path)).put(self.job.journal);
        }
        self.found.has_edits = true;
        let entered = self.levels.iter_mut().filter_map(|level| level.unwritten.take());
        entered.chain(edit).try_for_each(|edit| edit.put(self.job.journal))
    }

    fn take_file(
        &mut self,
        name: &Step,
        (attributes, size, digest): (Attributes, u64, Option<Digest>),
        found: Option<Found>,
    ) -> io::Result<()> {
        let old = found.filter(|found| found.kind == FileType::RegularFile);
        if let Some(old) = old.filter(|old| old.size == size) {
            let is_same = match digest {
                Some(digest) => self.digest_of(name, size) == Some(digest),
                None => old.attributes.modified == attributes.modified,
            };
            if is_same && old.attributes == attributes {
                self.found.report.unchanged += 1;
                return Ok(());
            }
            // Another name of the same file may lie outside the folder.
            if is_same && !old.has_other_names && old.attributes.mode & 0o400 != 0 {
                return self.change(Some(Edit::Touch(name.clone(), attributes)));
            }
        }
        if !self.make_room(name, found)? {
            return Ok(());
        }
        if !self.job.options.is_dry_run {
            let is_large = old.is_some_and(|old| old.size.min(size) >= WORTH_COMPARING);
            let start = self.job.is_live.then(|| self.staged_start()).flatten();
            let want = Want {
                number: self.found.files - 1,
                start,
                has_base: is_large && self.job.is_live,
            };
            Want::put(Some(&want), self.job.wants)?;
            self.job.wants.put_bytes(self.path.as_os_str().as_bytes())?;
        }
        self.change(Some(Edit::Put(name.clone())))
    }

    fn digest_of(&mut self, name: &Step, size: u64) -> Option<Digest> {
        let file = self.folder()?.open_file(name).ok()?;
        Some(Digester::of_file(&file, size, &mut self.buffer).ok()?.digest())
    }

    fn staged_start(&mut self) -> Option<(u64, Digest)> {
        let file = self.job.staging.left_over()?.open_for_update(&staged_name(&self.path)).ok()?;
        let length = Some(file.metadata().ok()?.len()).filter(|length| *length > 0)?;
        Some((length, Digester::of_file(&file, length, &mut self.buffer).ok()?.digest()))
    }

    fn take_link(
        &mut self,
        name: &Step,
        attributes: Attributes,
        target: &OsStr,
        found: Option<Found>,
    ) -> io::Result<()> {
        let is_like = |found: Found| {
            found.kind == FileType::Symlink && found.attributes.modified == attributes.modified
        };
        let old = self.folder().filter(|_| found.is_some_and(is_like));
        if old.is_some_and(|folder| folder.read_link(name).is_ok_and(|old| old == target)) {
            self.found.report.unchanged += 1;
            return Ok(());
        }
        if !self.make_room(name, found)? {
            return Ok(());
        }
        if !self.job.options.is_dry_run {
            self.job.staging.folder()?.create_link(&staged_name(&self.path), target, attributes)?;
        }
        self.change(Some(Edit::Put(name.clone())))
    }

    /// Tells whether a file or a link can take `name`. A folder there must be empty, or be emptied.
    fn make_room(&mut self, name: &Step, found: Option<Found>) -> io::Result<bool> {
        if found.is_none_or(|found| found.kind != FileType::Directory) {
            return Ok(true);
        }
        let has_room = if self.job.options.deletes {
            self.empty(name, found)?
        } else {
            let names = self.folder().map(|parent| parent.open_dir(name)?.names());
            names.is_some_and(|names| names.is_ok_and(|mut names| names.next().is_none()))
        };
        if !has_room {
            let why = if self.job.options.deletes {
                "that must stay"
            } else {
                "and only --delete replaces that"
            };
            self.fail(format_args!("is a folder there, with something in it {why}"));
        }
        Ok(has_room)
    }

    /// Dooms all that is in the folder `name`, at `path`. Tells whether nothing of it stays.
    fn empty(&mut self, name: &Step, found: Option<Found>) -> io::Result<bool> {
        if self.levels.len() > self.start + DEEPEST {
            self.fail(format_args!("is over {DEEPEST} folders deep there"));
            return Ok(false);
        }
        self.enter(name, Visit::ToEmpty, found)?;
        let is_emptied = self.doom_unlisted()? && !self.level().is_barred;
        self.leave()?;
        self.path.push(name);
        Ok(is_emptied)
    }

    /// Dooms what the list has not named in this folder. Tells whether nothing was spared.
    fn doom_unlisted(&mut self) -> io::Result<bool> {
        let Some(names) = self.folder().map(Dir::names).transpose()? else { return Ok(true) };
        let mut is_all = true;
        for name in names {
            let name = name?;
            if !self.level().listed.contains(&self.names.hash_one(&name)) {
                self.path.push(&name);
                is_all &= self.doom(&name)?;
                self.path.pop();
            }
        }
        Ok(is_all)
    }

    fn doom(&mut self, name: &Step) -> io::Result<bool> {
        let Some(folder) = self.folder() else { return Ok(true) };
        let Some(found) = folder.find(name)? else { return Ok(true) };
        let is_folder = found.kind == FileType::Directory;
        let is_spared = self.job.scope.is_own(folder, name)
            || self.job.scope.is_excluded(self.inner_path(), is_folder);
        if is_spared || (is_folder && !self.empty(name, Some(found))?) {
            return Ok(false);
        }
        self.change(Some(Edit::Delete(name.clone()))).map(|()| true)
    }
}
