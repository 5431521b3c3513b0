//! A throwaway OpenSSH server on loopback, whose keys and settings all lie in the lab's folder.

use std::fs;

use rustix::process::geteuid;

use super::{Lab, Namespace, Process};

/// sshd starts itself again for each connection, so it needs its whole path.
const PROGRAM: &str = "/usr/sbin/sshd";

/// For every host. With `-F`, ssh reads no other settings, and `-J` passes that flag on.
const CLIENT: &str = "\
IdentityFile ssh/user
IdentitiesOnly yes
IdentityAgent none
UserKnownHostsFile ssh/known_hosts
GlobalKnownHostsFile none
StrictHostKeyChecking yes
UpdateHostKeys no
BatchMode yes
ExitOnForwardFailure yes
Ciphers aes128-gcm@openssh.com
";

pub(crate) struct Sshd {
    _process: Process,
}

impl Sshd {
    /// Listens at `@offset`, and lets this user in with `ssh -F ssh/config NAME`. Each server has
    /// its own host key, so a login shows which was reached. `None` if OpenSSH is not installed.
    pub(crate) fn start(lab: &Lab, name: &str, offset: u16) -> Option<Self> {
        Self::run(lab, name, offset, |command| format!("exec {command}"))
    }

    /// The same on the loopback of `host`.
    pub(crate) fn start_in(
        lab: &Lab,
        host: &Namespace<'_>,
        name: &str,
        offset: u16,
    ) -> Option<Self> {
        Self::run(lab, name, offset, |command| host.script(command))
    }

    fn run(lab: &Lab, name: &str, offset: u16, script: impl Fn(&str) -> String) -> Option<Self> {
        if !fs::exists(PROGRAM).unwrap() {
            return None;
        }
        if geteuid().is_root() {
            // The empty folder that it confines itself to, which only its service would make.
            fs::create_dir_all("/run/sshd").unwrap();
        }
        let make_key = |owner| lab.run(&format!("ssh-keygen -q -t ed25519 -N '' -f ssh/{owner}"));
        if !lab.path("ssh").exists() {
            lab.write("ssh/config", CLIENT);
            lab.write("ssh/known_hosts", "");
            make_key("user").exits(0);
        }
        make_key(name).exits(0);

        let (address, home) = (lab.address(offset), lab.path(""));
        let (host, port, home) = (address.ip(), address.port(), home.display());
        let append = |file, text: String| lab.write(file, lab.read(file) + &text);
        append("ssh/known_hosts", format!("{name} {}", lab.read(&format!("ssh/{name}.pub"))));
        append(
            "ssh/config",
            format!("Host {name}\n HostName {host}\n Port {port}\n HostKeyAlias {name}\n"),
        );
        // `StrictModes` refuses keys under /tmp. `HOME` keeps the user's own shell files out.
        let settings = format!(
            "ListenAddress {address}\nHostKey {home}ssh/{name}\nPidFile none\n\
             AuthorizedKeysFile {home}ssh/user.pub\nAuthenticationMethods publickey\n\
             StrictModes no\nMaxStartups 100\nPermitUserRC no\nPermitOpen {host}:*\nSetEnv HOME={home}\n"
        );
        lab.write(&format!("ssh/{name}.conf"), settings);
        let process =
            Process::spawn(lab.shell(&script(&format!("{PROGRAM} -De -f ssh/{name}.conf"))));
        process.log.wait_for("Server listening on");
        Some(Self { _process: process })
    }
}
