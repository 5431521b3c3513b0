//! `--proxy`: finding the machine's proxy, and asking it for a connection by HTTP or SOCKS5.

use std::{env, io};

use fast_socks5::{
    AuthenticationMethod, Socks5Command, SocksError,
    client::{Config, Socks5Stream},
    util::target_addr::TargetAddr,
};
use http::Uri;
use hyper_util::client::proxy::matcher::{Intercept, Matcher};
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::TcpStream,
};

use super::{Failure, output};
use crate::{
    fleet::Home,
    network::Relay,
    protocol::{Endpoint, Host},
    text::printable,
    transport::{BoxFuture, Proxy, Stream, connect, describe_failure, proxy_for, use_proxy},
};

/// As the flag's value, it has a home forget its proxy.
const NONE: &str = "none";

const LONGEST_ANSWER: usize = 16 * 1024;

struct MachineProxy {
    address: Endpoint,
    is_socks: bool,
    /// It has the password.
    details: Intercept,
    /// For one from `HTTPS_PROXY`, which leaves out loopback and what `NO_PROXY` names.
    matcher: Option<Matcher>,
}

/// Has links go through the proxy that is `named`, or else that the `home` remembers or inherits.
pub(super) fn install(named: Option<&str>, home: Option<&Home>) -> Result<(), Failure> {
    let proxy = match (named, home) {
        (Some(NONE), _) | (None, None) => None,
        (Some(url), _) => Some(MachineProxy::parse(url, "OUTERNET_PROXY or --proxy")?),
        (None, Some(home)) => match (home.proxy()?, inherited()) {
            (Some(url), _) => {
                Some(MachineProxy::parse(&url, &format!("the file `proxy` in {}", home.shown()))?)
            }
            (None, Some(url)) => {
                let exceptions = variable("NO_PROXY").unwrap_or_default();
                let matcher = Some(Matcher::builder().all(url.as_str()).no(exceptions).build());
                // It was set for other programs, which may know more kinds of proxy.
                let proxy = MachineProxy::parse(&url, "HTTPS_PROXY").ok();
                if proxy.is_none() {
                    output::note(
                        "warning: HTTPS_PROXY is no http:// or socks5:// proxy, so links are dialled directly",
                    );
                }
                proxy.map(|proxy| MachineProxy { matcher, ..proxy })
            }
            (None, None) => None,
        },
    };
    if let (Some(url), Some(home)) = (named, home) {
        home.save_proxy(Some(url).filter(|url| *url != NONE))?;
    }
    if let Some(proxy) = proxy {
        use_proxy(proxy);
    }
    Ok(())
}

/// The same for a service, which does not get this shell's variables. So the home remembers an
/// inherited proxy too, if one of the `relays` needs it.
pub(super) fn install_for_service(
    named: Option<&str>,
    home: &Home,
    relays: &[Relay],
) -> Result<(), Failure> {
    install(named, Some(home))?;
    if relays.iter().any(|relay| proxy_for(&relay.address).is_some()) && home.proxy()?.is_none() {
        home.save_proxy(inherited().as_deref())?;
    }
    Ok(())
}

/// The URL that other programs of this user take for their proxy.
fn inherited() -> Option<String> {
    variable("HTTPS_PROXY")
}

fn variable(name: &str) -> Option<String> {
    [name, &name.to_lowercase()]
        .iter()
        .find_map(|name| env::var(name).ok().filter(|value| !value.is_empty()))
}

impl MachineProxy {
    /// The error names the URL's `place`, and does not repeat it.
    fn parse(url: &str, place: &str) -> Result<Self, Failure> {
        let parsed = || {
            // In a password, one of these would make the user's name the host.
            let authority = url.split_once("://").map_or(url, |(_, rest)| rest);
            if authority.trim_end_matches('/').contains(['/', '?', '#']) {
                return None;
            }
            let details = Matcher::builder()
                .all(url)
                .build()
                .intercept(&Uri::from_static("https://relay"))?;
            let uri = details.uri();
            let (is_socks, usual_port) = match uri.scheme_str()? {
                "http" => (false, 80),
                "socks5" | "socks5h" => (true, 1080),
                _ => return None,
            };
            let host_and_port = uri.authority()?.as_str();
            let address = if host_and_port == uri.host()? {
                Endpoint { host: host_and_port.parse().ok()?, port: usual_port }
            } else {
                host_and_port.parse().ok()?
            };
            Some(Self { address, is_socks, details, matcher: None })
        };
        parsed().ok_or_else(|| {
            Failure::BadInput(format!(
                "{place} names no proxy: write http://HOST:PORT or socks5://HOST:PORT, with any \
                 USER:PASSWORD@ before the host, and percent-encoded"
            ))
        })
    }

    async fn ask_by_http(&self, stream: &mut TcpStream, target: &Endpoint) -> io::Result<()> {
        let login = self.details.basic_auth().and_then(|login| login.to_str().ok());
        let login =
            login.map(|login| format!("Proxy-Authorization: {login}\r\n")).unwrap_or_default();
        stream
            .write_all(
                format!("CONNECT {target} HTTP/1.1\r\nHost: {target}\r\n{login}\r\n").as_bytes(),
            )
            .await?;
        // Not a byte more is read, since that would be the target's.
        let mut head = Vec::new();
        while !head.ends_with(b"\n\r\n") && !head.ends_with(b"\n\n") && head.len() < LONGEST_ANSWER
        {
            head.push(stream.read_u8().await?);
        }
        let mut headers = [httparse::EMPTY_HEADER; 128];
        let mut answer = httparse::Response::new(&mut headers);
        let is_whole = answer.parse(&head).is_ok_and(|status| status.is_complete());
        let reason = printable(answer.reason.unwrap_or_default().as_bytes(), 100);
        match answer.code.filter(|_| is_whole) {
            Some(200..300) => Ok(()),
            Some(code) => Err(io::Error::other(format!("it answered {code} {reason}"))),
            None => Err(io::Error::other("its answer is no HTTP")),
        }
    }

    async fn ask_by_socks(&self, stream: &mut TcpStream, target: &Endpoint) -> io::Result<()> {
        let login = self.details.raw_auth().map(|(user, password)| {
            AuthenticationMethod::Password { username: user.into(), password: password.into() }
        });
        let target = match &target.host {
            Host::Ip(address) => TargetAddr::Ip((*address, target.port).into()),
            Host::Name(name) => TargetAddr::Domain(name.to_string(), target.port),
        };
        let asked = async {
            let mut socks = Socks5Stream::use_stream(stream, login, Config::default()).await?;
            socks.request(Socks5Command::TCPConnect, target).await
        };
        asked.await.map(drop).map_err(|error| match error {
            SocksError::AuthenticationRejected(_) | SocksError::AuthMethodUnacceptable(_) => {
                io::Error::other("it wants another user or password")
            }
            error => io::Error::other(printable(error.to_string().as_bytes(), 100)),
        })
    }
}

impl Proxy for MachineProxy {
    fn applies_to(&self, target: &Endpoint) -> bool {
        let Some(matcher) = &self.matcher else { return true };
        let uri = format!("https://{target}").parse::<Uri>();
        !target.host.is_loopback() && uri.is_ok_and(|uri| matcher.intercept(&uri).is_some())
    }

    fn connect(&'static self, target: Endpoint) -> BoxFuture<io::Result<Stream>> {
        Box::pin(async move {
            let mut stream = connect(&self.address).await.map_err(|error| {
                let why = match error.kind() {
                    io::ErrorKind::NotFound => "its name does not resolve".into(),
                    kind => kind.to_string(),
                };
                io::Error::other(format!("no connection to the proxy: {why}"))
            })?;
            let asked = if self.is_socks {
                self.ask_by_socks(&mut stream, &target).await
            } else {
                self.ask_by_http(&mut stream, &target).await
            };
            asked.map_err(|error| {
                io::Error::other(format!("refused by the proxy: {}", describe_failure(&error)))
            })?;
            Ok(Box::new(stream) as Stream)
        })
    }
}
