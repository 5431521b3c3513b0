//! `outernet graph`: a drawing of a network file.

use std::path::PathBuf;

use super::{Failure, output};
use crate::Network;

#[derive(clap::Args)]
pub(super) struct Graph {
    /// A network file
    file: PathBuf,
    /// The kind of drawing
    #[arg(long, value_enum, default_value = "svg")]
    format: Format,
}

#[derive(Clone, Copy, clap::ValueEnum)]
enum Format {
    Svg,
    Dot,
    Mermaid,
}

impl Graph {
    pub(super) fn run(self) -> Result<(), Failure> {
        let graph = crate::view::Graph::of(&Network::load(&self.file)?);
        output::result(match self.format {
            Format::Svg => graph.svg(),
            Format::Dot => graph.dot(),
            Format::Mermaid => graph.mermaid(),
        })
    }
}
