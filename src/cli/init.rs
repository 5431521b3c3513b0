//! `outernet init`: founds a fleet, with this machine as its owner.

use super::{
    Failure,
    home_option::{HomeOption, lock},
    output, proxy, service,
};
use crate::{
    fleet::{Applied, Home},
    network::Relay,
    protocol::{Endpoint, Name},
    routing::short_name,
    text::{Source, quoted},
};

#[derive(clap::Args)]
pub(super) struct Init {
    #[command(flatten)]
    home: HomeOption,
    /// A machine that every node can reach, and its address; may be repeated
    #[arg(long = "relay", value_name = "NAME=ADDR", value_parser = relay)]
    relays: Vec<Relay>,
    /// This machine's own address, if every node can reach that
    #[arg(long, value_name = "ADDR", value_parser = public_address)]
    public: Option<Endpoint>,
    /// The name of this machine's node
    #[arg(long, default_value = "HQ", value_parser = short_name)]
    name: Name,
    /// Install and start a systemd service that runs the node
    #[arg(long)]
    service: bool,
    /// Have that service dial through this http:// or socks5:// proxy, or `none`
    #[arg(long, value_name = "URL", requires = "service")]
    proxy: Option<String>,
}

fn relay(text: &str) -> Result<Relay, String> {
    let wrong = || format!("{} is no relay: write NAME=HOST, as in R1=r1.example", quoted(text));
    let (name, address) = text.split_once('=').ok_or_else(wrong)?;
    Ok(Relay { name: short_name(name)?, address: public_address(address)? })
}

/// With no port it has that of HTTPS, which firewalls and proxies let through.
fn public_address(text: &str) -> Result<Endpoint, String> {
    if text.contains(':') && !text.ends_with(']') {
        text.parse()
    } else {
        format!("{text}:443").parse()
    }
}

impl Init {
    pub(super) fn run(self) -> Result<(), Failure> {
        if self.service {
            return service::install(self.home.place()?, |home| {
                self.found(home)?;
                let named = self.proxy.clone().or_else(|| std::env::var("OUTERNET_PROXY").ok());
                proxy::install_for_service(named.as_deref(), home, &self.relays)
            });
        }
        self.found(&self.home.place()?)
    }

    fn found(&self, home: &Home) -> Result<(), Failure> {
        home.create()?;
        if home.has_node()? {
            // With no other flag, it only makes a service of the node.
            if self.service && self.relays.is_empty() && self.public.is_none() {
                return Ok(());
            }
            let name = home.membership()?.name;
            return Err(Failure::BadInput(format!(
                "{} is the home of {name} already, and nothing is overwritten",
                home.shown()
            )));
        }
        let _lock = lock(home)?;
        let (file, text) = (home.network_file(), self.network_file());
        let is_kept = file.exists();
        if !is_kept && self.relays.is_empty() && self.public.is_none() {
            return Err(Failure::BadInput(
                "nodes need an address to dial: give --relay NAME=HOST, or --public HOST for this machine".into(),
            ));
        }
        let source = if is_kept {
            home.edited()?
        } else {
            Source::new("the new network.toml", text.clone().into())?
        };
        let applied = Applied::check(source, home)?;
        let owner = applied.owner();
        home.found(owner, &text)?;

        let relays = applied.public_nodes().map(|(name, _)| name).filter(|name| *name != owner);
        let relays: String = relays.map(|name| format!("{name} ")).collect();
        output::result(format!(
            "{owner} is the owner of a new fleet. {} {}.\n\
             Back up {}, since its key can run anything on every node.\n\n\
             Next:\n{}  {} {relays}edge-01\n",
            if is_kept { "It keeps the file that was there," } else { "Its file is" },
            file.display(),
            home.shown(),
            if self.service { String::new() } else { format!("  {} &\n", self.home.command("up")) },
            self.home.command("invite"),
        ))
    }

    fn network_file(&self) -> String {
        let Self { name, relays, public, .. } = self;
        let list = |names: &mut dyn Iterator<Item = &Name>| {
            format!("{:?}", names.map(Name::as_str).collect::<Vec<_>>())
        };
        let mut text = format!(
            "# The whole fleet. After a change, run `outernet apply`.\n\n\
             # Its key signs what the other nodes run.\nowner = \"{name}\"\n\n[nodes.{name}]\n"
        );
        if let Some(address) = public {
            text += &format!("public = \"{address}\"\n");
        }
        if !relays.is_empty() {
            text += &format!("dials = {}\n", list(&mut relays.iter().map(|relay| &relay.name)));
        }
        text += &format!(
            "# On a device: outernet send --queue {name}/files FILE\n\
             apps.files = {{ inbox = \"files\", keep_names = true, from = [\"@devices\"] }}\n"
        );
        for Relay { name, address } in relays {
            text += &format!("\n[nodes.{name}]\npublic = \"{address}\"\n");
        }
        let mut dialled = public.iter().map(|_| name).chain(relays.iter().map(|relay| &relay.name));
        text + &format!(
            "\n# For each machine that is invited and has no table. With no `from`, only {name} may use an application.\n\
             [groups.devices]\ndials = {}\n\
             apps.uptime = {{ exec = [\"uptime\"], answer = true }}\n\
             apps.ssh = {{ tcp = \"127.0.0.1:22\" }}\n",
            list(&mut dialled)
        )
    }
}
