//! The released Rust API. This stops compiling if an item, a signature or a trait is taken away.

use std::{
    error::Error,
    fmt::{Debug, Display},
    hash::Hash,
    io,
    panic::{RefUnwindSafe, UnwindSafe},
    path::Path,
    time::Duration,
};

use outernet::{
    Batch, Client, ClientError, Code, Daemon, DaemonBuilder, Delivery, FileError, Hop, Mailbox,
    Message, Network, Receipt, ReplayError, Reply, SendOptions, StartError,
};

fn gives<T>(_: impl Future<Output = T> + Send) {}
fn gives_locally<T>(_: impl Future<Output = T>) {}
fn shared<T: Debug + Send + Sync + Unpin + 'static>() {}
fn value<T: Clone + Debug + Display + Eq + Send + Sync + UnwindSafe + RefUnwindSafe>() {}
fn cloned<T: Clone>() {}
fn copied<T: Copy>() {}
fn key<T: Copy + Hash>() {}
fn error<T: Error + Send + Sync + 'static>() {}
fn sendable<T: Debug + Send + Unpin + 'static>() {}

#[expect(dead_code, reason = "compiling it is the check")]
fn signatures(
    (network, other): (Network, Network),
    (mut builder, daemon): (DaemonBuilder, Daemon),
    (mut client, batch): (Client, Batch),
    (delivery, unwanted): (Delivery, Delivery),
    (failure, start, replay): (ClientError, StartError, ReplayError),
) {
    _ = [shared::<Network>, shared::<Batch>, shared::<Mailbox>, shared::<Delivery>]
        .map(|check| check());
    _ = [shared::<Daemon>, shared::<DaemonBuilder>, sendable::<Client>].map(|check| check());
    _ = [shared::<Message>, shared::<Receipt>, shared::<SendOptions>].map(|check| check());
    _ = [cloned::<Message>, copied::<SendOptions>].map(|check| check());
    _ = [value::<Code>, value::<Hop>, value::<Reply>, key::<Code>].map(|check| check());
    _ = [error::<ClientError>, error::<StartError>, error::<ReplayError>, error::<FileError>]
        .map(|check| check());

    let _: fn() -> std::process::ExitCode = outernet::run_command_line;
    let _: [Result<Network, FileError>; 3] =
        [Network::load("a"), Network::load(Path::new("a")), Network::parse("")];
    let _: fn(&FileError) -> Option<usize> = FileError::line;

    gives::<Result<Daemon, StartError>>(Daemon::start(network));
    gives::<()>(daemon.shutdown());
    let _: DaemonBuilder = Daemon::builder(other).node("A");
    let mut mailbox: Mailbox = builder.mailbox("A");
    gives::<Result<Daemon, StartError>>(builder.start());
    gives::<Option<Delivery>>(mailbox.recv());
    let _: (&[u8], &str, Vec<&str>) =
        (delivery.body(), delivery.destination(), delivery.path().collect());
    let _: [Option<&[u8]>; 2] = [delivery.id(), delivery.name()];
    let _: (Option<String>, bool) = (delivery.origin(), delivery.wants_answer());
    gives::<io::Result<()>>(delivery.answer(b""));
    let _: (Vec<u8>, ()) = (delivery.accept(), unwanted.reject(1));

    gives_locally::<Result<Client, ClientError>>(Client::connect("a:1"));
    gives_locally::<Result<Reply, ClientError>>(client.trace("A"));
    gives_locally::<Result<Reply, ClientError>>(client.send("A", &b""[..]));
    let (mut stdout, stderr) = (Vec::new(), tokio::io::sink());
    gives::<Result<u8, ClientError>>(client.call("A", &b""[..], &mut stdout, stderr));
    let messages = [Message::new("a").with_id("a"), Message::file("a").with_name("a")];
    let _: [Message; 3] = [
        Message::new(Vec::new()).with_id(Vec::new()),
        Message::new(&b""[..]).with_name(String::new()),
        Message::file(Path::new("a")),
    ];
    let options = SendOptions::default().queue().retry_for(Duration::ZERO);
    gives_locally::<Vec<Receipt>>(client.send_all("A", messages, options));
    let _: fn(&Receipt) -> (&[u8], bool) = |receipt| (receipt.id(), receipt.may_have_arrived());
    let _: fn(&Receipt) -> Result<&Reply, &ClientError> = Receipt::outcome;
    let _: fn(&mut Client, Duration) = Client::set_timeout;
    let _: fn(&ClientError) -> bool = ClientError::may_have_arrived;

    let _: [Result<Batch, FileError>; 2] = [Batch::load("a"), Batch::from_bytes(b"")];
    gives::<Result<Vec<u8>, ReplayError>>(batch.replay());
    let _: Result<Vec<u8>, ReplayError> = batch.replay_offline();

    let reply = Reply::from(Code::Forwarded);
    let _: (Code, &[Hop], Option<&str>) = (reply.code(), reply.path(), reply.reason());
    let _: (&str, Option<u16>) = (reply.path()[0].node(), reply.path()[0].port());

    let _: [fn(io::Error) -> ClientError; 4] =
        [ClientError::Connection, ClientError::Message, ClientError::NoReply, ClientError::Output];
    let _: [ClientError; 4] = [
        ClientError::Usage(String::new()),
        ClientError::Refused(reply),
        ClientError::NotTried,
        failure,
    ];
    let _: fn(io::Error) -> ReplayError = ReplayError::from;
    let _: [fn(FileError) -> StartError; 2] = [StartError::File, StartError::from];
    let _: [fn(FileError) -> ReplayError; 2] = [ReplayError::File, ReplayError::from];
    let _: [ReplayError; 2] = [ReplayError::Sockets(io::ErrorKind::Other.into()), replay];
    match start {
        StartError::Listen { node, port, address, cause, .. } => {
            let _: (String, u16, String, io::Error) = (node, port, address, cause);
        }
        StartError::Application { node, cause, .. } => {
            let _: (String, io::Error) = (node, cause);
        }
        _ => {}
    }
}

#[test]
fn the_codes_keep_their_numbers() {
    use Code::*;
    for (code, number) in [
        (Forwarded, 100),
        (Delivered, 101),
        (Queued, 102),
        (Noted, 103),
        (SessionEnded, 200),
        (UnknownCommand, 300),
        (NoRoute, 301),
        (NoSession, 302),
        (SamePort, 303),
        (Loop, 304),
        (Unreachable, 400),
        (Unconfirmed, 401),
        (ApplicationFailed, 402),
        (OverLimit, 403),
        (Unsupported, 404),
        (Forbidden, 405),
    ] {
        assert_eq!(
            (code.number(), code as u16, code.is_accepted()),
            (number, number, matches!(number, 100 | 101))
        );
    }
}
