//! `outernet convert`: a network file for one case of a batch file.

use std::{num::NonZero, path::PathBuf};

use super::{Failure, output, replay::read_batch};
use crate::{Batch, FileError, Network, lab::convert::network_file, replay::Format, text::counted};

#[derive(clap::Args)]
pub(super) struct Convert {
    /// A batch file in any of the three formats; `-` is standard input
    #[arg(value_name = "BATCH")]
    file: PathBuf,
    /// The case to convert, counted from 1
    #[arg(long, value_name = "N", default_value = "1", value_parser = case_number)]
    case: NonZero<usize>,
    /// The file's format [default: found from its content]
    #[arg(long, value_enum)]
    format: Option<Format>,
}

fn case_number(text: &str) -> Result<NonZero<usize>, &'static str> {
    text.parse().map_err(|_| "cases are counted from 1")
}

impl Convert {
    pub(super) fn run(self) -> Result<(), Failure> {
        let source = read_batch(&self.file)?;
        let (name, number) = (source.name().to_owned(), self.case.get());
        let (mut count, mut chosen) = (0, None);
        Batch::new(source, self.format)?.read_cases(&mut |case| {
            count += 1;
            if count == number {
                chosen = Some(case);
            }
        })?;
        let lacking = || {
            FileError::whole_file(
                &name,
                format_args!("has {}, so there is no case {number}", counted(count, "case")),
            )
        };
        let text = network_file(chosen.ok_or_else(lacking)?);
        // The formats allow longer names, and more nodes, than a network file does.
        Network::parse(&text).map_err(|error| {
            FileError::whole_file(
                &name,
                format_args!("case {number} does not fit a network file: {error}"),
            )
        })?;
        output::result(text)
    }
}
