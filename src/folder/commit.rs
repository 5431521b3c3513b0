//! The journal of changes to a target, and carrying it out. Doing that twice does no harm.

use std::{
    io::{self, Read, Write},
    path::{Path, PathBuf},
};

use rustix::fs::FileType;

use super::{
    dir::{Attributes, Dir, Step},
    report::Report,
    staging::staged_name,
    wire::{Get, Put, unexpected},
};
use crate::text::describe;

/// One line of a journal. A folder's lines stand between its `Enter` and its `Leave`.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) enum Edit {
    Enter(Step, Visit),
    Leave,
    /// What is staged for this path takes the name. Nothing is, if it has failed or has been moved.
    Put(Step),
    Touch(Step, Attributes),
    /// A file, a link, or a folder that earlier lines have emptied.
    Delete(Step),
}

/// Why a folder is entered.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Visit {
    /// The source has it. It is made if need be, in the place of anything else.
    Listed(Attributes),
    /// It is made if it is missing, and otherwise left as it is.
    OnTheWay,
    ToEmpty,
}

impl Edit {
    pub(super) fn put(&self, output: &mut dyn Write) -> io::Result<()> {
        let (tag, name, attributes) = match self {
            Self::Leave => return output.put_tag(b')'),
            Self::Enter(name, Visit::Listed(attributes)) => (b'(', name, Some(attributes)),
            Self::Enter(name, Visit::OnTheWay) => (b'/', name, None),
            Self::Enter(name, Visit::ToEmpty) => (b'e', name, None),
            Self::Put(name) => (b'p', name, None),
            Self::Touch(name, attributes) => (b't', name, Some(attributes)),
            Self::Delete(name) => (b'd', name, None),
        };
        output.put_tag(tag)?;
        name.put(output)?;
        attributes.iter().try_for_each(|attributes| attributes.put(output))
    }

    fn get(input: &mut impl Read) -> io::Result<Self> {
        Ok(match input.get_tag()? {
            b')' => Self::Leave,
            b'(' => Self::Enter(Step::get(input)?, Visit::Listed(Attributes::get(input)?)),
            b'/' => Self::Enter(Step::get(input)?, Visit::OnTheWay),
            b'e' => Self::Enter(Step::get(input)?, Visit::ToEmpty),
            b'p' => Self::Put(Step::get(input)?),
            b't' => Self::Touch(Step::get(input)?, Attributes::get(input)?),
            b'd' => Self::Delete(Step::get(input)?),
            _ => return Err(unexpected()),
        })
    }
}

/// A journal is read twice, so that nothing is deleted until all that is new is in place.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Pass {
    Place,
    /// It also gives each folder its attributes, which any change inside would disturb.
    Finish {
        deletes: bool,
    },
}

pub(super) struct Commit<'a> {
    pub(super) root: &'a Dir,
    pub(super) staging: &'a Dir,
    pub(super) pass: Pass,
    pub(super) report: &'a mut Report,
}

impl Commit<'_> {
    /// A full disk ends it, and the next run goes on. Any other failure is that of one name.
    pub(super) fn run(mut self, journal: &mut impl Read) -> io::Result<()> {
        // `None` for a folder that could not be entered, or need not be.
        let (mut open, mut path) = (Vec::<(Option<Dir>, Visit)>::new(), PathBuf::new());
        loop {
            let edit = Edit::get(journal)?;
            let folder = open.last().map_or(Some(self.root), |(folder, _)| folder.as_ref());
            let (Edit::Enter(name, _)
            | Edit::Put(name)
            | Edit::Touch(name, _)
            | Edit::Delete(name)) = &edit
            else {
                match open.pop() {
                    None => return Ok(()),
                    Some((Some(folder), Visit::Listed(attributes))) if self.pass != Pass::Place => {
                        self.settle(&path, folder.set_attributes(attributes))?;
                    }
                    Some(_) => {}
                }
                path.pop();
                continue;
            };
            path.push(name);
            let done = folder.map_or(Ok(None), |folder| self.edit(folder, &edit, &path));
            let entered = self.settle(&path, done)?.flatten();
            match edit {
                Edit::Enter(_, visit) => open.push((entered, visit)),
                _ => _ = path.pop(),
            }
        }
    }

    /// Only the second pass can replace a folder that has something in it.
    fn settle<T>(&mut self, path: &Path, done: io::Result<T>) -> io::Result<Option<T>> {
        match done {
            Ok(value) => return Ok(Some(value)),
            Err(error) if is_disk_full(&error) => return Err(error),
            Err(error)
                if self.pass == Pass::Place && error.kind() == io::ErrorKind::DirectoryNotEmpty => {
            }
            Err(error) => {
                self.report.fail(path, format_args!("cannot be changed: {}", describe(&error)))
            }
        }
        Ok(None)
    }

    /// Gives the folder that it has entered, if any.
    fn edit(&self, folder: &Dir, edit: &Edit, path: &Path) -> io::Result<Option<Dir>> {
        let deletes = self.pass == Pass::Finish { deletes: true };
        match edit {
            Edit::Enter(_, Visit::ToEmpty) if !deletes => {}
            Edit::Enter(name, visit) => return enter(folder, name, *visit),
            Edit::Put(name) => self.put(folder, name, &staged_name(path))?,
            Edit::Touch(name, attributes) if self.pass != Pass::Place => {
                attributes.give_to(&folder.open_file(name)?)?
            }
            Edit::Delete(name) if deletes => folder.remove(name)?,
            Edit::Touch(..) | Edit::Delete(_) | Edit::Leave => {}
        }
        Ok(None)
    }

    fn put(&self, folder: &Dir, name: &Step, staged: &str) -> io::Result<()> {
        match self.staging.move_to(staged, folder, name) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(()),
            Err(error) if error.kind() == io::ErrorKind::IsADirectory => {
                folder.remove(name)?;
                self.staging.move_to(staged, folder, name)
            }
            moved => moved,
        }
    }
}

fn enter(parent: &Dir, name: &Step, visit: Visit) -> io::Result<Option<Dir>> {
    match (parent.find(name)?.map(|found| found.kind), visit) {
        (Some(FileType::Directory), _) | (Some(_), Visit::OnTheWay) => {}
        (_, Visit::ToEmpty) => return Ok(None),
        (None, Visit::OnTheWay) => parent.create_dir(name, 0o777)?,
        (_, Visit::Listed(_)) => {
            parent.remove(name)?;
            parent.create_dir(name, 0o700)?;
        }
    }
    let folder = parent.open_dir(name)?;
    let mode = folder.attributes()?.mode;
    // Its owner may write until the end. Others may do only what they may both before and after.
    let meanwhile = match visit {
        Visit::Listed(attributes) => (mode & attributes.mode) | (mode & 0o1000) | 0o700,
        Visit::ToEmpty => mode | 0o700,
        Visit::OnTheWay => mode,
    };
    if meanwhile != mode {
        // In another user's folder this fails, and what follows may work all the same.
        _ = folder.set_mode(meanwhile);
    }
    Ok(Some(folder))
}

pub(super) fn is_disk_full(error: &io::Error) -> bool {
    matches!(error.kind(), io::ErrorKind::StorageFull | io::ErrorKind::QuotaExceeded)
}
