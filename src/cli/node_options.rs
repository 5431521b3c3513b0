//! The flags of the commands that talk to a node, and their failures in words.

use std::{
    io,
    net::{Ipv4Addr, Ipv6Addr, SocketAddr},
    path::PathBuf,
    time::Duration,
};

use super::{Failure, home_option::HomeOption};
use crate::{
    Client, ClientError,
    client::{Address, PathTimeout},
    text::{describe, parse_duration},
};

const DEFAULT_PORT: u16 = 7100;

/// The node that a command talks to.
#[derive(clap::Args, Clone)]
pub(super) struct NodeOptions {
    /// Any port of a node, or the path of its socket [default: the home's node, or else 127.0.0.1:7100 or [::1]:7100]
    #[arg(long, value_name = "ADDR", env = "OUTERNET_VIA")]
    via: Option<Address>,
    /// The longest wait for a reply, such as 30s [default: 11m]
    #[arg(long, value_name = "TIME", value_parser = parse_duration)]
    timeout: Option<Duration>,
    #[command(flatten)]
    home: HomeOption,
}

impl NodeOptions {
    /// Takes the home's node, if there is one and no other is named.
    pub(super) fn find_node(&mut self) -> Result<(), Failure> {
        if self.via.is_none() {
            self.via = self.home.existing()?.map(|home| Address::Socket(home.socket()));
        }
        Ok(())
    }

    /// That of this machine's node in a fleet.
    pub(super) fn home_path(&self) -> Option<PathBuf> {
        Some(self.home.existing().ok()??.path().into())
    }

    fn address(&self) -> Address {
        let default = || Address::Tcp(SocketAddr::from((Ipv4Addr::LOCALHOST, DEFAULT_PORT)).into());
        self.via.clone().unwrap_or_else(default)
    }

    pub(super) fn client(&self) -> Client {
        let mut client = Client::new(self.address());
        if self.via.is_none() {
            client.set_fallback(Address::Tcp(
                SocketAddr::from((Ipv6Addr::LOCALHOST, DEFAULT_PORT)).into(),
            ));
        }
        self.timeout.into_iter().for_each(|timeout| client.set_timeout(timeout));
        client
    }

    pub(super) fn client_with_default_timeout(&self, timeout: Duration) -> Client {
        let mut client = self.client();
        client.set_timeout(self.timeout.unwrap_or(timeout));
        client
    }

    /// Says what went wrong, naming the node that could not be reached.
    pub(super) fn explain(&self, error: &ClientError) -> String {
        match error {
            ClientError::Connection(cause) if PathTimeout::of(cause).is_none() => {
                let advice = match cause.kind() {
                    io::ErrorKind::ConnectionRefused | io::ErrorKind::NotFound => {
                        "; start one with `outernet up`, or name one with --via"
                    }
                    io::ErrorKind::InvalidData => "; it is no node, or this port is a TLS link",
                    _ => "",
                };
                let (address, cause) = (self.address(), describe(cause));
                format!("no connection to a node at {address}: {cause}{advice}")
            }
            _ => error.to_string(),
        }
    }
}
