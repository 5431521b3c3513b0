//! What a client asks of a `folder` application.

use std::io::{self, Read, Write};

use super::{
    dir::{DEEPEST, Step},
    numbers::Stamp,
    wire::{Get, Put, malformed, unexpected},
};
use crate::text::quoted;

const LONGEST_PATH: usize = 4096;
const MOST_PATTERNS: usize = 256;
const LONGEST_PATTERN: usize = 256;

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(crate) struct Options {
    pub(crate) deletes: bool,
    /// It deletes even if the source is empty.
    pub(crate) is_forced: bool,
    pub(crate) compares_contents: bool,
    pub(crate) is_dry_run: bool,
    /// Patterns as in `.gitignore`.
    pub(crate) excluded: Vec<String>,
}

#[derive(Clone, Debug)]
pub(crate) struct Request {
    /// Inside the application's folder.
    pub(super) path: Vec<Step>,
    /// The path ends with a slash, so a single file goes into it.
    pub(super) is_folder: bool,
    pub(super) options: Options,
    pub(crate) stamp: Stamp,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Kind {
    Push = b'>' as isize,
    Pull = b'<' as isize,
    /// A push that brings every file unasked, as one message.
    Packed = b'#' as isize,
}

impl Request {
    pub(crate) fn new(path: &[u8], options: Options) -> Result<Self, String> {
        let parts = path.split(|&byte| byte == b'/').filter(|part| !matches!(*part, b"" | b"."));
        let step = |part| {
            Step::new(part)
                .ok_or_else(|| format!("a path inside a folder cannot have {}", quoted(part)))
        };
        let steps = parts.map(step).collect::<Result<Vec<_>, _>>()?;
        if path.len() > LONGEST_PATH || steps.len() > DEEPEST {
            return Err(format!("a path may have {LONGEST_PATH} bytes and {DEEPEST} levels"));
        }
        if options.excluded.len() > MOST_PATTERNS
            || options.excluded.iter().any(|it| it.len() > LONGEST_PATTERN)
        {
            return Err(format!(
                "--exclude takes at most {MOST_PATTERNS} patterns, of {LONGEST_PATTERN} bytes each"
            ));
        }
        Ok(Self {
            is_folder: steps.is_empty() || path.ends_with(b"/"),
            path: steps,
            options,
            stamp: Stamp::default(),
        })
    }

    pub(super) fn put(&self, kind: Kind, output: &mut dyn Write) -> io::Result<()> {
        let Options { deletes, is_forced, compares_contents, is_dry_run, excluded } = &self.options;
        output.put_tag(kind as u8)?;
        output.put_number(self.path.len() as u64)?;
        self.path.iter().try_for_each(|step| step.put(output))?;
        for flag in [self.is_folder, *deletes, *is_forced, *compares_contents, *is_dry_run] {
            output.put_number(flag.into())?;
        }
        self.stamp.put(output)?;
        output.put_number(excluded.len() as u64)?;
        excluded.iter().try_for_each(|pattern| output.put_bytes(pattern.as_bytes()))
    }

    pub(super) fn get(input: &mut (impl Read + ?Sized)) -> io::Result<(Kind, Self)> {
        let tag = input.get_tag()?;
        let kind =
            [Kind::Push, Kind::Pull, Kind::Packed].into_iter().find(|kind| *kind as u8 == tag);
        let kind = kind.ok_or_else(unexpected)?;
        let depth = input.get_at_most(DEEPEST as u64)?;
        let path = (0..depth).map(|_| Step::get(input)).collect::<io::Result<_>>()?;
        let is_folder = input.get_flag()?;
        let mut options = Options {
            deletes: input.get_flag()?,
            is_forced: input.get_flag()?,
            compares_contents: input.get_flag()?,
            is_dry_run: input.get_flag()?,
            excluded: Vec::new(),
        };
        let stamp = Stamp::get(input)?;
        for _ in 0..input.get_at_most(MOST_PATTERNS as u64)? {
            let pattern = String::from_utf8(input.get_bytes(LONGEST_PATTERN)?);
            options.excluded.push(pattern.map_err(|_| malformed("a pattern that is no text"))?);
        }
        Ok((kind, Self { path, is_folder, options, stamp }))
    }
}
