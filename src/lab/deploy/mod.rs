//! A network file as containers: one for each node, with only its neighbours in reach.

mod compose;
mod kubernetes;
mod names;
mod plan;
mod yaml;

use std::path::PathBuf;

use self::plan::Plan;
use crate::{FileError, Network};

/// In the image.
const USER: u32 = 65532;
const NETWORK_FILE: &str = "/config/network.toml";

/// The label or annotation that has a container replaced when its files change.
const FILES_DIGEST: &str = "outernet.files";

#[derive(Clone, Copy, PartialEq, Eq, clap::ValueEnum)]
pub(crate) enum Platform {
    /// docker-compose.yml
    Compose,
    /// Manifests for `kubectl apply`
    Kubernetes,
}

/// The files of a deployment, and what its user should know.
pub(crate) struct Deployment {
    pub(crate) files: Vec<Output>,
    pub(crate) warnings: Vec<String>,
    /// How to start it, from its folder.
    pub(crate) command: &'static str,
}

pub(crate) struct Output {
    /// Inside the deployment's folder.
    pub(crate) path: PathBuf,
    pub(crate) text: String,
    /// It holds a key. Only the user may read it, or else enter the first folder of its path.
    pub(crate) is_secret: bool,
}

impl Output {
    fn new(path: &str, text: String) -> Self {
        Self { path: path.into(), text, is_secret: false }
    }
}

pub(crate) fn deployment(
    network: &Network,
    platform: Platform,
    image: &str,
) -> Result<Deployment, FileError> {
    let mut plan = Plan::new(network, platform)?;
    let (files, command) = match platform {
        Platform::Compose => {
            (compose::files(&mut plan, image), "docker compose up -d --remove-orphans")
        }
        Platform::Kubernetes => {
            let command = kubernetes::command(&mut plan)
                .map_err(|why| FileError::whole_file(network.source.name(), why))?;
            (kubernetes::files(&plan, image), command)
        }
    };
    Ok(Deployment { files, warnings: plan.warnings, command })
}
