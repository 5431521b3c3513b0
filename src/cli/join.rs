//! `outernet join`: makes this machine a member of a fleet, and then runs its node.

use std::io::{self, BufRead, IsTerminal, Read};

use tokio::runtime::Builder;
use tracing::level_filters::LevelFilter;

use super::{
    Failure, block_on,
    home_option::lock,
    log::{self, LogFormat},
    proxy, service,
    up::{RunOptions, Up},
};
use crate::{
    fleet::{Home, Token},
    node::fleet::{JoinError, join},
};

#[derive(clap::Args)]
pub(super) struct Join {
    /// What `outernet invite` printed for this machine; `-` reads it from standard input
    #[arg(value_name = "TOKEN", env = "OUTERNET_INVITE", hide_env_values = true, required = true)]
    words: Vec<String>,
    /// Install and start a systemd service that runs the node, and return
    #[arg(long, conflicts_with_all = ["admin", "log_format", "log_deliveries", "record"])]
    service: bool,
    #[command(flatten)]
    options: RunOptions,
}

impl Join {
    pub(super) fn run(self) -> Result<(), Failure> {
        let mut text = self.words.join(" ");
        if text == "-" {
            text.clear();
            let mut input = io::stdin().lock().take(2 * Token::LONGEST as u64);
            if io::stdin().is_terminal() {
                input.read_line(&mut text)
            } else {
                input.read_to_string(&mut text)
            }?;
        }
        let token = text
            .trim_start_matches('\u{feff}')
            .parse()
            .map_err(|why: &str| Failure::BadInput(why.into()))?;
        if !self.service {
            return Up::after_joining(token, self.options).run();
        }
        let RunOptions { home, proxy, .. } = self.options;
        service::install(home.place()?, |home| only_join(home, token, proxy.as_deref()))
    }
}

fn only_join(home: &Home, token: Token, named_proxy: Option<&str>) -> Result<(), Failure> {
    home.create()?;
    let lock = lock(home)?;
    proxy::install_for_service(named_proxy, home, &token.relays)?;
    let _log = log::start(LogFormat::default(), LevelFilter::INFO, false);
    block_on(Builder::new_current_thread(), async { Ok(join(home, &lock, token).await?) })
}

impl From<JoinError> for Failure {
    fn from(error: JoinError) -> Self {
        match error {
            JoinError::Home(error) => error.into(),
            JoinError::Failed(why) => Self::Negative(why),
        }
    }
}
