//! `outernet graph`: a drawing of a network file.

use std::path::PathBuf;

use super::{Failure, home_option::HomeOption, output};

#[derive(clap::Args)]
pub(super) struct Graph {
    /// A network file [default: what the home's node runs]
    file: Option<PathBuf>,
    #[command(flatten)]
    home: HomeOption,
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
        let graph = crate::view::Graph::of(&self.home.network_or(self.file.as_ref())?);
        output::result(match self.format {
            Format::Svg => graph.svg(),
            Format::Dot => graph.dot(),
            Format::Mermaid => graph.mermaid(),
        })
    }
}
