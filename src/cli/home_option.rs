//! The flag that names a home, and what it means to leave it out.

use std::path::PathBuf;

use super::Failure;
use crate::{
    Network,
    fleet::{Home, HomeLock},
    text::describe,
};

#[derive(clap::Args, Clone)]
pub(super) struct HomeOption {
    /// The folder of this machine's node in a fleet [default: /var/lib/outernet for root, or else ~/.local/state/outernet]
    #[arg(long = "home", value_name = "DIR", env = "OUTERNET_HOME")]
    named: Option<PathBuf>,
}

impl HomeOption {
    /// The home, if it has a node. One that is named must have.
    pub(super) fn existing(&self) -> Result<Option<Home>, Failure> {
        let Some(path) = &self.named else {
            // The members of the service's group can enter the machine's home.
            let mut homes = Home::usual().into_iter().chain([Home::of_machine()]);
            return Ok(homes.find(|home| home.has_node().unwrap_or(false)));
        };
        let home = Home::at(path.clone());
        match home.has_node() {
            Ok(true) => Ok(Some(home)),
            Ok(false) => Err(no_node(&home)),
            Err(error) => Err(Failure::BadInput(format!(
                "cannot read the home {}: {}",
                home.shown(),
                describe(&error)
            ))),
        }
    }

    pub(super) fn required(&self) -> Result<Home, Failure> {
        self.existing()?.map_or_else(|| Err(no_node(&self.place()?)), Ok)
    }

    /// For a command that takes a network file, and has been given none.
    pub(super) fn instead_of_file(&self) -> Result<Home, Failure> {
        let neither = || {
            Failure::BadInput(
                "name a network <FILE>, since this machine has no home in a fleet".into(),
            )
        };
        self.existing()?.ok_or_else(neither)
    }

    /// The network of `file`, or else the one that the home's node runs.
    pub(super) fn network_or(&self, file: Option<&PathBuf>) -> Result<Network, Failure> {
        Ok(match file {
            Some(file) => Network::load(file)?,
            None => self.instead_of_file()?.network()?,
        })
    }

    /// The home, which is made if need be.
    pub(super) fn create(&self) -> Result<Home, Failure> {
        let home = self.place()?;
        home.create()?;
        Ok(home)
    }

    pub(super) fn place(&self) -> Result<Home, Failure> {
        let home = self.named.clone().map(Home::at).or_else(Home::usual);
        home.ok_or_else(|| Failure::BadInput("this user has no home folder; give --home".into()))
    }

    /// `outernet COMMAND` as it must be typed for this home.
    pub(super) fn command(&self, command: &str) -> String {
        let is_from_environment =
            |path: &&PathBuf| std::env::var_os("OUTERNET_HOME").is_some_and(|set| set == **path);
        match self.named.as_ref().filter(|path| !is_from_environment(path)) {
            Some(path) => {
                format!("outernet {command} --home {}", shell_word(&Home::at(path.clone()).shown()))
            }
            None => format!("outernet {command}"),
        }
    }
}

pub(super) fn lock(home: &Home) -> Result<HomeLock, Failure> {
    // What another user wrote there, the service could not read.
    if home.is_shared_by_other() {
        return Err(Failure::BadInput(format!(
            "the service runs the node in {}; use `systemctl`, or `sudo outernet init --service --proxy URL` to change its proxy",
            home.shown()
        )));
    }
    let is_running =
        || Failure::Negative(format!("another outernet is running in {}", home.shown()));
    home.lock()?.ok_or_else(is_running)
}

fn no_node(home: &Home) -> Failure {
    Failure::BadInput(format!(
        "the home {} has no node; `outernet init` founds a fleet there, and `outernet join` joins one",
        home.shown()
    ))
}

fn shell_word(text: &str) -> String {
    if text.chars().all(|c| c.is_ascii_alphanumeric() || "/._-".contains(c)) {
        return text.into();
    }
    format!("'{}'", text.replace('\'', r"'\''"))
}
