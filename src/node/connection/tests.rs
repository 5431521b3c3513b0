//! Sessions over streams that are no sockets.

use std::{io, net::SocketAddr, sync::Arc, time::Duration};

use rustix::process::{Pid, test_kill_process};
use tokio::{
    io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader},
    sync::mpsc,
    time::{sleep, timeout},
};

use crate::{
    Network,
    app::{App, Apps},
    node::{Node, Running, Setup, attach},
    protocol::Port,
    transport::{BoxFuture, Dialler, Duplex, MemoryStream, Stream},
};

/// Hands the far end of each dial to the test.
struct Targets(mpsc::UnboundedSender<MemoryStream>);

impl Dialler for Targets {
    fn dial(&self, _: Port, _: Vec<SocketAddr>) -> BoxFuture<io::Result<Stream>> {
        let (near, far) = MemoryStream::pair(64);
        self.0.send(far).unwrap();
        Box::pin(async { Ok(Box::new(near) as Stream) })
    }
}

async fn node_with(app: &str) -> (Running, mpsc::UnboundedReceiver<MemoryStream>) {
    let file = format!("limits.link_timeout = '4s'\nnodes.A = {{ address = 'a:1', app = {app} }}");
    let network = Arc::new(Network::parse(&file).unwrap());
    let (spec, limits) = (network.nodes[0].clone(), network.limits.clone());
    let apps = Apps::from(
        App::prepare(&spec.app.as_ref().unwrap().spec, &spec, &network, None).await.unwrap(),
    );
    let setup = Setup { spec, network, limits, apps, credentials: None, store: None };
    let (dials, targets) = mpsc::unbounded_channel();
    (Running(Node::new(setup, Targets(dials), None)), targets)
}

async fn open(node: &Running, mode: &str) -> BufReader<MemoryStream> {
    let (near, far) = MemoryStream::pair(64);
    attach(&node.0, Port::LOCAL, Box::new(far), None);
    let mut client = BufReader::new(near);
    client.write_all(format!("WITH:{mode}\nTO:A\n").as_bytes()).await.unwrap();
    let mut replies = [0; 8];
    client.read_exact(&mut replies).await.unwrap();
    assert_eq!(&replies, b"100\n101\n");
    client
}

#[tokio::test(start_paused = true)]
async fn a_tunnel_passes_on_the_last_bytes_and_then_a_clean_end_or_a_cut() {
    let (node, mut targets) = node_with("{ tcp = 'target:1' }").await;
    for (is_cut, by_client) in [(false, true), (true, true), (false, false), (true, false)] {
        let client = open(&node, "stream").await.into_inner();
        let target = targets.recv().await.unwrap();
        let (mut writer, mut reader) = if by_client { (client, target) } else { (target, client) };
        writer.write_all(b"last words").await.unwrap();
        writer.abort_on_close(is_cut);
        drop(writer);

        let mut heard = Vec::new();
        let failure = reader.read_to_end(&mut heard).await.err().map(|error| error.kind());
        assert_eq!(heard, b"last words");
        assert_eq!(failure, is_cut.then_some(io::ErrorKind::ConnectionReset));
    }
}

#[tokio::test]
async fn a_silent_program_ends_when_its_caller_has_gone() {
    let app = "{ exec = ['sh', '-c', 'echo $$; exec sleep 600'], answer = true }";
    let (node, _) = node_with(app).await;
    let mut client = open(&node, "answer").await;
    client.write_all(b"DATA\n.\n").await.unwrap();
    let mut lines = client.lines();
    assert!(lines.next_line().await.unwrap().unwrap().starts_with("OUT "));
    let program =
        Pid::from_raw(lines.next_line().await.unwrap().unwrap().parse().unwrap()).unwrap();
    assert!(test_kill_process(program).is_ok());

    lines.into_inner().into_inner().abort_on_close(true);
    let gone = async {
        while test_kill_process(program).is_ok() {
            sleep(Duration::from_millis(10)).await;
        }
    };
    timeout(Duration::from_secs(20), gone).await.expect("the program has outlived its caller");
}
