//! Connections through exits: choosing one, and keeping streams to it open ahead of need.

use std::{
    collections::{HashMap, VecDeque},
    io,
    net::SocketAddr,
    sync::Arc,
    time::Duration,
};

use parking_lot::Mutex;
use tokio::time::{Instant, sleep};
use tokio_util::task::AbortOnDropHandle;

use super::open;
use crate::{
    cli::node_options::NodeOptions,
    protocol::{
        CONNECTED, EXIT_GREETING, Endpoint, ExitRefusal, Host, Obstacle, decode_exit_line,
        write_line,
    },
    routing::{Reach, choose_exit},
    transport::{BufferedStream, describe_failure, within},
};

/// A `tcp` application may wait for its client to speak first.
const FOR_THE_GREETING: Duration = Duration::from_secs(30);

/// For each exit. A new stream takes about five round trips, and a browser makes six requests at a time.
const MOST_READY: usize = 32;

/// One that has not been used by then is closed, so that an idle browser costs a device nothing.
const LONGEST_UNUSED: Duration = Duration::from_secs(20);

/// How long a stream may take to answer, before another shows whether its exit is still there.
const BEFORE_A_PROBE: Duration = Duration::from_secs(1);

/// How long the node's list of exits is taken to hold.
const LIST_LASTS: Duration = Duration::from_secs(2);

pub(super) type Opened = Result<BufferedStream, ExitRefusal>;

/// A stream that waits for its target, or that is still being opened.
struct Ready {
    since: Instant,
    opening: AbortOnDropHandle<Opened>,
}

/// The exits that the node may use, and when it said so.
struct Known {
    asked: Instant,
    exits: Vec<(String, Reach)>,
}

pub(super) struct Exits {
    pub(super) node: Arc<NodeOptions>,
    /// By exit, oldest first.
    ready: Mutex<HashMap<String, VecDeque<Ready>>>,
    known: tokio::sync::Mutex<Option<Known>>,
}

impl Exits {
    pub(super) fn new(node: NodeOptions) -> Self {
        Self { node: node.into(), ready: Mutex::default(), known: None.into() }
    }

    /// The exit for a target, by its address.
    pub(super) async fn choose(&self, target: &Endpoint) -> Result<String, ExitRefusal> {
        let Host::Ip(address) = target.host else {
            return Err(Obstacle::Forbidden
                .because("only an address can pick its exit; for a name, give DEST"));
        };
        let mut known = self.known.lock().await;
        let list = match known.take().filter(|list| list.asked.elapsed() < LIST_LASTS) {
            Some(list) => list,
            None => self.ask_node().await?,
        };
        let chosen = choose_exit(&known.insert(list).exits, SocketAddr::new(address, target.port));
        chosen.map(Into::into).map_err(|why| Obstacle::NoNetwork.because(why))
    }

    async fn ask_node(&self) -> Result<Known, ExitRefusal> {
        let asked = self.node.client().report("").await;
        let (_, report) =
            asked.map_err(|error| Obstacle::NoNetwork.because(self.node.explain(&error)))?;
        let exits = report
            .exits
            .into_iter()
            .filter_map(|(exit, reach)| Some((exit, Reach::parse(&reach)?)));
        Ok(Known { asked: Instant::now(), exits: exits.collect() })
    }

    pub(super) async fn connect(&self, exit: &str, target: &Endpoint) -> Opened {
        // One that has waited may have been cut meanwhile, and nothing of the client's has gone out.
        if let Some(ready) = self.take_ready(exit)
            && let Ok(Ok(stream)) = ready.opening.await
        {
            tokio::select! {
                asked = ask_exit(&self.node, stream, exit, target) => if let Ok(opened) = asked {
                    return opened;
                },
                Err(refusal) = self.probe(exit) => return Err(refusal),
            }
        }
        let asked = ask_exit(&self.node, open_at_exit(&self.node, exit).await?, exit, target).await;
        asked.map_err(|error| no_answer(exit, &error))?
    }

    /// A sealed stream waits long for a lost path, where a new one is refused at once.
    async fn probe(&self, exit: &str) -> Result<(), ExitRefusal> {
        loop {
            sleep(BEFORE_A_PROBE).await;
            if let Err(refusal) = open_at_exit(&self.node, exit).await {
                self.ready.lock().remove(exit);
                return Err(refusal);
            }
        }
    }

    /// Opens another in its place, and more while the callers are quicker than that.
    fn take_ready(&self, exit: &str) -> Option<Ready> {
        let mut all = self.ready.lock();
        let ready = all.entry(exit.into()).or_default();
        let oldest = ready.pop_front();
        let more =
            if oldest.as_ref().is_some_and(|oldest| oldest.opening.is_finished()) { 1 } else { 3 };
        for _ in 0..more.min(MOST_READY - ready.len()) {
            let (node, exit) = (self.node.clone(), exit.to_owned());
            let opening = tokio::spawn(async move { open_at_exit(&node, &exit).await });
            ready.push_back(Ready {
                since: Instant::now(),
                opening: AbortOnDropHandle::new(opening),
            });
        }
        oldest
    }

    /// Never ends.
    pub(super) async fn close_unused(&self) {
        loop {
            sleep(LONGEST_UNUSED / 8).await;
            self.ready.lock().retain(|_, ready| {
                ready.retain(|stream| stream.since.elapsed() < LONGEST_UNUSED);
                !ready.is_empty()
            });
        }
    }
}

/// A stream on which `exit` waits for a target.
pub(super) async fn open_at_exit(node: &NodeOptions, exit: &str) -> Opened {
    let mut stream = open(node, exit).await?;
    match within(FOR_THE_GREETING, "no greeting", stream.decode(decode_exit_line)).await {
        Ok(line) if line == EXIT_GREETING => Ok(stream),
        Err(error) if error.kind() != io::ErrorKind::TimedOut => Err(no_answer(exit, &error)),
        _ => {
            Err(Obstacle::Failed
                .because(format_args!("{exit} is no exit, since it has no `reach`")))
        }
    }
}

/// The outer error is that of a stream which has ended with no answer.
pub(super) async fn ask_exit(
    node: &NodeOptions,
    mut stream: BufferedStream,
    exit: &str,
    target: &Endpoint,
) -> io::Result<Opened> {
    write_line(target, stream.queue());
    let answer =
        within(node.client().timeout(), "no answer", stream.decode_while_writing(decode_exit_line))
            .await?;
    if answer == CONNECTED {
        return Ok(Ok(stream));
    }
    let ExitRefusal { obstacle, reason } = ExitRefusal::parse(&answer);
    Ok(Err(obstacle.because(format_args!("refused by {exit}: {reason}"))))
}

fn no_answer(exit: &str, error: &io::Error) -> ExitRefusal {
    Obstacle::NoNetwork.because(format_args!("no answer from {exit}: {}", describe_failure(error)))
}
