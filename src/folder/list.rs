//! The list of a source: its form, and the walk that makes it.
//!
//! A folder's items stand between its `Enter` and its `Leave`, in any order, so that neither side
//! has to hold or sort them.

use std::{
    ffi::OsString,
    io::{self, Read, Write},
    os::unix::ffi::{OsStrExt, OsStringExt},
    path::PathBuf,
};

use rustix::fs::FileType;

use super::{
    digest::{Digest, Digester},
    dir::{Attributes, DEEPEST, Dir, Found, Step},
    report::Report,
    scope::{IS_OWN, Scope},
    wire::{Get, Put, malformed, unexpected},
};
use crate::text::describe;

const LONGEST_LINK: usize = 4096;

/// The first words of a list. The list ends with the `Leave` that belongs to this.
#[derive(Clone, Debug)]
pub(super) enum Head {
    Folder(Attributes),
    /// The one item has this name.
    Single(Step),
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) enum Item {
    Named(Step, Entry),
    Leave,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) enum Entry {
    Enter(Attributes),
    File {
        attributes: Attributes,
        size: u64,
        digest: Option<Digest>,
    },
    Link {
        attributes: Attributes,
        target: OsString,
    },
    /// It is there, so the target keeps its own.
    LeftOut {
        why: String,
        is_failure: bool,
    },
}

impl Head {
    fn put(&self, output: &mut dyn Write) -> io::Result<()> {
        match self {
            Self::Folder(attributes) => output.put_tag(b'H').and_then(|()| attributes.put(output)),
            Self::Single(name) => output.put_tag(b'1').and_then(|()| name.put(output)),
        }
    }

    pub(super) fn get(input: &mut (impl Read + ?Sized)) -> io::Result<Self> {
        match input.get_tag()? {
            b'H' => Attributes::get(input).map(Self::Folder),
            b'1' => Step::get(input).map(Self::Single),
            _ => Err(unexpected()),
        }
    }
}

impl Item {
    pub(super) fn put(&self, output: &mut dyn Write) -> io::Result<()> {
        let Self::Named(name, entry) = self else { return output.put_tag(b')') };
        output.put_tag(match entry {
            Entry::Enter(_) => b'(',
            Entry::File { .. } => b'f',
            Entry::Link { .. } => b'l',
            Entry::LeftOut { .. } => b'x',
        })?;
        name.put(output)?;
        match entry {
            Entry::Enter(attributes) => attributes.put(output),
            Entry::File { attributes, size, digest } => {
                attributes.put(output)?;
                output.put_number(*size)?;
                output.put_number(digest.is_some().into())?;
                digest.iter().try_for_each(|digest| output.write_all(digest))
            }
            Entry::Link { attributes, target } => {
                attributes.put(output)?;
                output.put_bytes(target.as_bytes())
            }
            Entry::LeftOut { why, is_failure } => {
                output.put_text(why)?;
                output.put_number((*is_failure).into())
            }
        }
    }

    pub(super) fn get(input: &mut (impl Read + ?Sized)) -> io::Result<Self> {
        let tag = input.get_tag()?;
        if tag == b')' {
            return Ok(Self::Leave);
        }
        let name = Step::get(input)?;
        let entry = match tag {
            b'(' => Entry::Enter(Attributes::get(input)?),
            b'f' => Entry::File {
                attributes: Attributes::get(input)?,
                size: input.get_number()?,
                digest: if input.get_flag()? { Some(input.get_array()?) } else { None },
            },
            b'l' => {
                let (attributes, target) =
                    (Attributes::get(input)?, input.get_bytes(LONGEST_LINK)?);
                if target.is_empty() || target.contains(&0) {
                    return Err(malformed("a link with no target"));
                }
                Entry::Link { attributes, target: OsString::from_vec(target) }
            }
            b'x' => Entry::LeftOut { why: input.get_text()?, is_failure: input.get_flag()? },
            _ => return Err(unexpected()),
        };
        Ok(Self::Named(name, entry))
    }
}

/// A folder, or one name in it.
pub(super) struct Source {
    pub(super) folder: Dir,
    pub(super) single: Option<Step>,
}

/// Writes the list of a source.
pub(super) struct Walk<'a> {
    pub(super) scope: &'a Scope,
    pub(super) with_digests: bool,
    /// The receiver, and the sender's own copy, by which it finds what is wanted.
    pub(super) outputs: [&'a mut dyn Write; 2],
    pub(super) report: &'a mut Report,
    pub(super) path: PathBuf,
    pub(super) buffer: Vec<u8>,
}

impl Walk<'_> {
    pub(super) fn write(mut self, Source { folder, single }: &Source) -> io::Result<()> {
        match single {
            Some(name) => {
                Head::Single(name.clone()).put(self.outputs[0])?;
                self.visit(folder, name.clone(), DEEPEST)?;
            }
            None => {
                Head::Folder(folder.attributes()?).put(self.outputs[0])?;
                self.visit_all(folder, 0)?;
            }
        }
        self.emit(&Item::Leave)
    }

    fn emit(&mut self, item: &Item) -> io::Result<()> {
        self.outputs.iter_mut().try_for_each(|output| item.put(output))
    }

    /// A list that silently lacked a name would have that deleted, so a failure here ends it.
    fn visit_all(&mut self, folder: &Dir, depth: usize) -> io::Result<()> {
        folder.names()?.try_for_each(|name| self.visit(folder, name?, depth))
    }

    fn visit(&mut self, folder: &Dir, name: Step, depth: usize) -> io::Result<()> {
        self.path.push(&name);
        let looked = match folder.find(&name) {
            // It has gone since its name was read.
            Ok(None) => Ok(None),
            Ok(Some(found))
                if self.scope.is_excluded(&self.path, found.kind == FileType::Directory) =>
            {
                Ok(None)
            }
            Ok(Some(found)) => self.look_at(folder, &name, found, depth).map(Some),
            Err(error) => Err(error),
        };
        let failed =
            |error| Some((Entry::LeftOut { why: cannot_read(&error), is_failure: true }, None));
        if let Some((entry, inside)) = looked.unwrap_or_else(failed) {
            match &entry {
                Entry::LeftOut { why, is_failure: true } => self.report.fail(&self.path, why),
                Entry::LeftOut { why, .. } => self.report.note(&self.path, why),
                _ => {}
            }
            self.emit(&Item::Named(name, entry))?;
            if let Some(inside) = inside {
                self.visit_all(&inside, depth + 1)?;
                self.emit(&Item::Leave)?;
            }
        }
        self.path.pop();
        Ok(())
    }

    fn look_at(
        &mut self,
        folder: &Dir,
        name: &Step,
        found: Found,
        depth: usize,
    ) -> io::Result<(Entry, Option<Dir>)> {
        let Found { kind, attributes, size, .. } = found;
        let left_out =
            |why: &str| Entry::LeftOut { why: format!("left out, since {why}"), is_failure: false };
        let entry = match kind {
            _ if self.scope.is_own(folder, name) => left_out(IS_OWN),
            FileType::Directory if depth == DEEPEST => {
                return Err(io::Error::other(format!("it is over {DEEPEST} folders deep")));
            }
            FileType::Directory => {
                return Ok((Entry::Enter(attributes), Some(folder.open_dir(name)?)));
            }
            FileType::Symlink => Entry::Link { attributes, target: folder.read_link(name)? },
            FileType::RegularFile if self.with_digests => {
                let digester = Digester::of_file(&folder.open_file(name)?, size, &mut self.buffer)?;
                Entry::File { attributes, size, digest: Some(digester.digest()) }
            }
            FileType::RegularFile => Entry::File { attributes, size, digest: None },
            _ => left_out("it is a device, a socket or a pipe"),
        };
        Ok((entry, None))
    }
}

pub(super) fn cannot_read(error: &io::Error) -> String {
    format!("cannot be read: {}", describe(error))
}

/// Reads a request and a list as far as they go. Each item is one step, and is written as it was read.
#[cfg(any(test, fuzzing))]
pub(crate) fn exercise_list(mut input: &[u8]) {
    use std::path::Component;

    _ = super::request::Request::get(&mut &*input);
    _ = Head::get(&mut &*input);
    while let Ok(item) = Item::get(&mut input) {
        let mut written = Vec::new();
        item.put(&mut written).expect("memory takes it");
        match (&item, Item::get(&mut &written[..]).expect("it can be read again")) {
            // Its words are made harmless each time.
            (Item::Named(_, Entry::LeftOut { why, .. }), _) => {
                assert!(!why.contains(char::is_control))
            }
            (_, again) => assert_eq!(again, item),
        }
        if let Item::Named(name, _) = item {
            let steps: Vec<_> = name.as_ref().components().collect();
            assert!(matches!(steps[..], [Component::Normal(step)] if step == name.as_ref()));
        }
    }
}
