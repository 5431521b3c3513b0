//! The ways to get a [`Network`] from a file.

use std::path::Path;

use bytesize::ByteSize;

use super::{
    build,
    members::Members,
    model::Network,
    parse::read_toml,
    roster::{Roster, everyone, with_stand_ins},
};
use crate::text::{FileError, Source};

impl Network {
    pub(crate) const LARGEST_FILE: ByteSize = ByteSize::mib(64);

    /// Reads and checks a network file. Relative paths in it start at its folder.
    pub fn load(path: impl AsRef<Path>) -> Result<Self, FileError> {
        let path = path.as_ref();
        let source = Source::open(path, Self::LARGEST_FILE)?;
        let first_line = source
            .bytes()
            .trim_ascii_start()
            .split(|&byte| byte == b'\n')
            .next()
            .unwrap_or_default();
        // Each batch format starts with a number, and no line of TOML is only numbers.
        if !first_line.is_empty()
            && first_line.iter().all(|byte| byte.is_ascii_digit() || b" \t\r.".contains(byte))
        {
            let offset = source.bytes().len() - source.bytes().trim_ascii_start().len();
            return Err(source.error(
                offset,
                "this is a batch file, and no network file; `outernet convert` makes one from it",
            ));
        }
        build::network(source, path.parent().unwrap_or(path))
    }

    /// Checks the text of a network file. Relative paths in it start at the current folder.
    pub fn parse(text: &str) -> Result<Self, FileError> {
        Self::from_source(Source::read("network", text.as_bytes(), Self::LARGEST_FILE)?)
    }

    pub(crate) fn from_source(source: Source) -> Result<Self, FileError> {
        build::network(source, Path::new(""))
    }

    /// A fleet's network, with its relative paths in `home`.
    pub(crate) fn of_fleet(
        source: Source,
        home: &Path,
        roster: Roster<'_>,
    ) -> Result<Self, FileError> {
        let file = read_toml(&source)?;
        build::assemble(source, file, home, Some(roster))
    }

    /// The fleet as it would be if everyone had joined. It shows the mistakes in the tables that
    /// no member uses yet.
    pub(crate) fn rehearse(
        source: Source,
        home: &Path,
        members: &Members,
    ) -> Result<Self, FileError> {
        let file = read_toml(&source)?;
        let members = with_stand_ins(members, everyone(&file, members));
        build::assemble(source, file, home, Some(Roster { members: &members, own: None }))
    }

    /// The built-in copy of `config/demo.toml`, with its stores in `folder`, or else with none.
    pub(crate) fn demo(folder: Option<&Path>) -> Result<Self, FileError> {
        let text = include_str!("../../config/demo.toml");
        let text =
            if folder.is_some() { text.into() } else { text.replace("\nstore =", "\n# store =") };
        build::network(Source::new("demo.toml", text.into())?, folder.unwrap_or(Path::new("")))
    }
}
