//! `outernet join`: makes this machine a member of a fleet, and then runs its node.

use std::io::{self, BufRead, IsTerminal, Read};

use super::{
    Failure,
    up::{RunOptions, Up},
};
use crate::fleet::Token;

#[derive(clap::Args)]
pub(super) struct Join {
    /// What `outernet invite` printed for this machine; `-` reads it from standard input
    #[arg(value_name = "TOKEN", env = "OUTERNET_INVITE", hide_env_values = true, required = true)]
    words: Vec<String>,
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
        Up::after_joining(token, self.options).run()
    }
}
