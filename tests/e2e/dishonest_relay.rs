//! A relay that holds its real key, and does what it can against the sealed sessions that it carries.

use std::{
    io::{self, Read, Write},
    net::{Shutdown, SocketAddr, TcpListener, TcpStream},
    sync::{
        Arc, Mutex,
        atomic::{AtomicBool, AtomicUsize, Ordering::SeqCst},
    },
    thread,
};

use rustls::{
    ClientConfig, ClientConnection, RootCertStore, ServerConfig, ServerConnection, StreamOwned,
    crypto::{CryptoProvider, aws_lc_rs},
    pki_types::{CertificateDer, PrivateKeyDer, pem::PemObject},
};

use crate::support::{Lab, Process, TIMEOUT, eventually};

const SEAL: &str = "seal-of-a-session-between-its-first-and-its-last-node-version-01";
const SECRET: &str = "swordfish";

/// A reaches C through LIAR, or else through R. D is another node behind LIAR.
const NETWORK: &str = "
links = [['A:1', 'LIAR:1'], ['LIAR:2', 'C:1'], ['LIAR:3', 'D:1'], ['A:2', 'R:1'], ['R:2', 'C:2']]
tls = { dir = 'certs', sealed = true }
limits.heartbeat = '200ms'
nodes.A.address = '@0'
nodes.LIAR.address = '@10'
nodes.R.address = '@20'
nodes.C.address = '@30'
nodes.C.app = { inbox = 'in', from = ['A'] }
nodes.C.store = 'C'
nodes.C.terminals = [9]
nodes.C.routes = [{ to = 'T', port = 9 }]
nodes.D = { address = '@40', app.inbox = 'astray' }
";

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Trick {
    ChangesAByte,
    RepeatsARecord,
    Reorders,
    /// Closes both sides cleanly in mid-stream.
    Truncates,
    /// Carries nothing more, and keeps both sides open.
    Swallows,
    AnswersItself,
    /// Shakes hands as the last node, with its own certificate.
    PassesForTheEnd,
    SteersToAnotherNode,
    /// Says that there is no such destination, and never will be.
    RefusesForGood,
    /// Carries it honestly.
    None,
}

struct Liar {
    trick: Trick,
    roots: RootCertStore,
    certificate: Vec<CertificateDer<'static>>,
    key: PrivateKeyDer<'static>,
    own: SocketAddr,
    c: SocketAddr,
    d: SocketAddr,
    played: AtomicUsize,
    /// What has come from A on each path.
    seen: Mutex<Vec<Vec<u8>>>,
    has_stopped: AtomicBool,
}

/// Stops accepting when dropped.
struct Running(Arc<Liar>);

impl Drop for Running {
    fn drop(&mut self) {
        self.0.has_stopped.store(true, SeqCst);
        _ = TcpStream::connect(self.0.own);
    }
}

fn provider() -> Arc<CryptoProvider> {
    Arc::new(aws_lc_rs::default_provider())
}

/// Reads a byte at a time, since raw bytes may follow.
fn read_line(stream: &mut impl Read) -> io::Result<String> {
    let (mut line, mut byte) = (String::new(), [0]);
    while stream.read_exact(&mut byte).map(|()| byte != *b"\n")? {
        line.push(byte[0].into());
    }
    Ok(line)
}

fn read_record(stream: &mut TcpStream) -> io::Result<Vec<u8>> {
    let mut record = vec![0; 5];
    stream.read_exact(&mut record)?;
    record.resize(5 + usize::from(u16::from_be_bytes([record[3], record[4]])), 0);
    stream.read_exact(&mut record[5..])?;
    Ok(record)
}

impl Liar {
    fn start(lab: &Lab, trick: Trick) -> Running {
        let certificate = |name| CertificateDer::from_pem_file(lab.path(name)).unwrap();
        let mut roots = RootCertStore::empty();
        roots.add(certificate("certs/outernet-ca.crt")).unwrap();
        let liar = Arc::new(Self {
            trick,
            roots,
            certificate: vec![certificate("certs/LIAR.crt")],
            key: PrivateKeyDer::from_pem_file(lab.path("certs/LIAR.key")).unwrap(),
            own: lab.address(11),
            c: lab.address(31),
            d: lab.address(41),
            played: 0.into(),
            seen: Mutex::default(),
            has_stopped: false.into(),
        });
        let (listener, shared) = (TcpListener::bind(liar.own).unwrap(), liar.clone());
        thread::spawn(move || {
            let is_running = |_: &TcpStream| !shared.has_stopped.load(SeqCst);
            for socket in listener.incoming().flatten().take_while(is_running) {
                let liar = shared.clone();
                thread::spawn(move || liar.serve(socket));
            }
        });
        Running(liar)
    }

    fn accept(&self, socket: TcpStream, alpn: &[&str]) -> StreamOwned<ServerConnection, TcpStream> {
        let mut config = ServerConfig::builder_with_provider(provider())
            .with_safe_default_protocol_versions()
            .unwrap()
            .with_no_client_auth()
            .with_single_cert(self.certificate.clone(), self.key.clone_key())
            .unwrap();
        config.send_tls13_tickets = 0;
        config.alpn_protocols = alpn.iter().map(|&name| name.into()).collect();
        StreamOwned::new(ServerConnection::new(config.into()).unwrap(), socket)
    }

    fn connect(
        &self,
        socket: TcpStream,
        node: &str,
        alpn: &[&str],
    ) -> StreamOwned<ClientConnection, TcpStream> {
        let mut config = ClientConfig::builder_with_provider(provider())
            .with_safe_default_protocol_versions()
            .unwrap()
            .with_root_certificates(self.roots.clone())
            .with_client_auth_cert(self.certificate.clone(), self.key.clone_key())
            .unwrap();
        config.alpn_protocols = alpn.iter().map(|&name| name.into()).collect();
        let name = format!("{node}.outernet").try_into().unwrap();
        StreamOwned::new(ClientConnection::new(config.into(), name).unwrap(), socket)
    }

    /// A connection of its own link to C or D.
    fn link(&self, node: &str) -> io::Result<StreamOwned<ClientConnection, TcpStream>> {
        let socket = TcpStream::connect(if node == "C" { self.c } else { self.d })?;
        socket.set_read_timeout(Some(TIMEOUT))?;
        Ok(self.connect(socket, node, &[]))
    }

    /// A path to the seal of `node`, for which it names `origin`.
    fn path(&self, node: &str, origin: &str) -> io::Result<TcpStream> {
        let mut link = self.link(node)?;
        let with = format!("stream tls=off within=5000 from={origin}");
        link.write_all(format!("VIA:A LIAR\nWITH:{with}\nTO:{node}/{SEAL}\n").as_bytes())?;
        assert_eq!(third_reply(&mut link), format!("101 {node}:0 tls=off"));
        Ok(link.sock)
    }

    fn serve(&self, socket: TcpStream) -> io::Result<()> {
        socket.set_nodelay(true)?;
        let mut link = self.accept(socket, &[]);
        if read_line(&mut link)?.starts_with("LINK:") {
            loop {
                link.write_all(b"BEAT\n")?;
                read_line(&mut link)?;
            }
        }
        assert!(read_line(&mut link)?.contains(" tls=off"));
        assert_eq!(read_line(&mut link)?, format!("TO:C/{SEAL}"));
        if self.trick == Trick::RefusesForGood {
            self.played.fetch_add(1, SeqCst);
            return link.write_all(b"100\n100\n301 LIAR:2 C:0 failure=final -- it has gone\n");
        }
        link.write_all(b"100\n100\n100 LIAR:2 C:0 tls=off\n")?;
        let mut near = link.sock;
        let far = match self.trick {
            Trick::AnswersItself => {
                self.played.fetch_add(1, SeqCst);
                near.write_all(&b"100\n".repeat(100))?;
                return io::copy(&mut near, &mut io::sink()).map(drop);
            }
            Trick::PassesForTheEnd => {
                self.played.fetch_add(1, SeqCst);
                let mut inside = Vec::new();
                _ = self.accept(near, &["outernet-seal/1"]).read_to_end(&mut inside);
                self.seen.lock().unwrap().push(inside);
                return Ok(());
            }
            Trick::SteersToAnotherNode => {
                self.played.fetch_add(1, SeqCst);
                self.path("D", "A")?
            }
            _ => self.path("C", "A")?,
        };
        let (mut back, mut to_near) = (far.try_clone()?, near.try_clone()?);
        thread::spawn(move || {
            _ = io::copy(&mut back, &mut to_near);
            to_near.shutdown(Shutdown::Both)
        });
        let carried = self.carry(&mut near, &far);
        far.shutdown(Shutdown::Both).and(carried)
    }

    /// Passes records on, and plays its trick on one in the middle of the messages.
    fn carry(&self, near: &mut TcpStream, mut far: &TcpStream) -> io::Result<()> {
        let mut seen = self.seen.lock().unwrap();
        let (path, mut carried) = (seen.len(), 0);
        seen.push(Vec::new());
        drop(seen);
        loop {
            let mut record = read_record(near)?;
            self.seen.lock().unwrap()[path].extend(&record);
            let is_the_one = (carried..carried + record.len()).contains(&50_000);
            carried += record.len();
            if is_the_one {
                self.played.fetch_add(1, SeqCst);
                match self.trick {
                    Trick::ChangesAByte => record[10] ^= 1,
                    Trick::RepeatsARecord => far.write_all(&record)?,
                    Trick::Reorders => far.write_all(&read_record(near)?)?,
                    Trick::Truncates => return near.shutdown(Shutdown::Both),
                    Trick::Swallows => return io::copy(near, &mut io::sink()).map(drop),
                    _ => {}
                }
            }
            far.write_all(&record)?;
        }
    }

    fn has_seen_the_secret(&self) -> bool {
        let seen = self.seen.lock().unwrap().concat();
        seen.windows(SECRET.len()).any(|window| window == SECRET.as_bytes())
    }
}

/// The reply to the `TO` of an offer, without the notices before it.
fn third_reply(link: &mut impl Read) -> String {
    let lines = std::iter::repeat_with(|| read_line(link).unwrap());
    lines.filter(|line| !line.starts_with('+')).nth(2).unwrap()
}

fn start(trick: Trick, more: &str, nodes: &str) -> (Lab, Running, Process) {
    let lab = Lab::with(&format!("{NETWORK}{more}"));
    lab.run("outernet certs net.toml").exits(0);
    let liar = Liar::start(&lab, trick);
    let flags: String = nodes.split(' ').map(|node| format!(" --node {node}")).collect();
    let nodes = lab.start(&format!("exec outernet up net.toml{flags}"));
    (lab, liar, nodes)
}

fn message(number: usize) -> String {
    format!("{number} {}", SECRET.repeat(2000))
}

const TRICKS: [Trick; 9] = [
    Trick::ChangesAByte,
    Trick::RepeatsARecord,
    Trick::Reorders,
    Trick::Truncates,
    Trick::Swallows,
    Trick::AnswersItself,
    Trick::PassesForTheEnd,
    Trick::SteersToAnotherNode,
    Trick::RefusesForGood,
];

#[test]
fn with_a_second_relay_the_work_completes() {
    for trick in TRICKS {
        let (lab, liar, _nodes) = start(trick, "", "A R C D");
        let mut client = lab.session(0, "C");
        let messages: Vec<_> = (0..20).map(message).collect();
        client.say(messages.iter().map(|body| format!("DATA\n{body}.\n")).collect::<String>());
        client.hear(&["100"; 20]);
        assert!(lab.inbox("in") == messages && lab.inbox("astray").is_empty(), "{trick:?}");
        assert!(liar.0.played.load(SeqCst) > 0 && !liar.0.has_seen_the_secret(), "{trick:?}");
    }
}

#[test]
fn with_no_other_path_nothing_false_is_delivered_or_confirmed() {
    for trick in TRICKS {
        let (lab, liar, _nodes) = start(trick, "limits.link_timeout = '1s'", "A C D");
        let mut client = lab.connect(0);
        client.ask("VIA:\nTO:C\n", &["100"]);
        let opened = client.line();
        let mut confirmed = Vec::new();
        if opened.starts_with("100 ") {
            for body in (0..6).map(message) {
                client.say(format!("DATA\n{body}.\n"));
                match &client.line()[..3] {
                    "100" => confirmed.push(body),
                    "400" => assert!(!lab.inbox("in").contains(&body), "{trick:?}"),
                    code => assert_eq!(code, "401", "{trick:?}"),
                }
            }
        } else {
            assert!(opened.starts_with("400 A:"), "{trick:?}: {opened}");
        }
        let arrived = lab.inbox("in");
        let sent_once = (0..6).map(message).filter(|body| arrived.contains(body));
        assert!(sent_once.count() == arrived.len() && lab.inbox("astray").is_empty(), "{trick:?}");
        assert!(confirmed.iter().all(|body| arrived.contains(body)), "{trick:?}");
        assert!(liar.0.played.load(SeqCst) > 0 && !liar.0.has_seen_the_secret(), "{trick:?}");
    }
}

#[test]
fn a_refusal_that_the_relay_has_made_up_does_not_end_a_queue() {
    let (lab, liar, _nodes) = start(Trick::RefusesForGood, "nodes.A.store = 'A'", "A C");
    lab.run("printf kept | outernet send --queue C").exits(0);
    eventually("the queue has tried again", || liar.0.played.load(SeqCst) > 4);
    assert_eq!(lab.queue("A")[0]["state"], "waiting");
    let _relay = lab.up_node("R");
    eventually("it arrives", || lab.inbox("in") == ["kept"]);
}

#[test]
fn it_cannot_pass_for_another_node_or_replay_one() {
    let (lab, liar, nodes) = start(Trick::None, "", "A C");
    let liar = &liar.0;
    lab.session(0, "C").ask("DATA\ntrue.\n", &["100"]);

    // Unsealed, with an origin that the file allows on this link.
    let _receiver = lab.receiver(39);
    for (words, to) in [("", "C"), ("", "T"), ("status ", "C"), ("hold end=C ", "C")] {
        let mut link = liar.link("C").unwrap();
        link.write_all(format!("VIA:A LIAR\nWITH:{words}within=5000 from=A\nTO:{to}\n").as_bytes())
            .unwrap();
        let kind = if words.starts_with("hold") { " failure=temporary" } else { "" };
        let refusal = third_reply(&mut link);
        assert!(refusal.starts_with("405 C:"), "{refusal}");
        assert!(
            refusal.ends_with(&format!("{kind} -- it takes only sealed sessions")),
            "{refusal}"
        );
    }

    // A seal in the name of A.
    let mut seal = liar.connect(liar.path("C", "A").unwrap(), "C", &["outernet-seal/1"]);
    assert!(seal.read(&mut [0]).is_err());
    nodes.log.wait_for("refused a seal from A: TLS: C refused A's certificate");

    // A seal in its own name, with another origin inside, or a destination further on.
    for (origin, to, due) in [
        ("A", "C", "405 C:0 -- LIAR has sealed a session of another origin"),
        ("LIAR", "C", "405 C:0 -- the application takes nothing from LIAR"),
        ("LIAR", "R", "-- a sealed session must end here"),
    ] {
        let mut seal = liar.connect(liar.path("C", "LIAR").unwrap(), "C", &["outernet-seal/1"]);
        let hello = [1, fastrand::u64(..), 0, 3_600_000, 0].map(u64::to_be_bytes).concat();
        let offer = format!("VIA:LIAR\nWITH:within=5000 from={origin}\nTO:{to}\n");
        let length = u32::try_from(offer.len()).unwrap().to_be_bytes();
        seal.write_all(&[&hello, &b"D"[..], &length, offer.as_bytes()].concat()).unwrap();
        let mut lines = std::iter::repeat_with(|| read_line(&mut seal).unwrap());
        let reply = lines.find(|line| line.contains(" C:")).unwrap();
        assert!(reply.contains(due), "{reply}");
    }

    // All that A has sent, once more.
    let mut path = liar.path("C", "A").unwrap();
    path.write_all(&liar.seen.lock().unwrap()[0]).unwrap();
    _ = io::copy(&mut path, &mut io::sink());
    nodes.log.wait_for_nth(2, "refused a seal from A");
    assert_eq!(lab.inbox("in"), ["true"]);
}
