//! Real processes killed under pipelined load, and their inboxes compared with the replies.

use std::{
    collections::{BTreeMap, HashMap},
    env,
    io::{BufRead, Write},
    net::TcpStream,
    sync::mpsc::{self, SyncSender},
    thread,
};

use fastrand::Rng;

use crate::support::{Lab, Peer, TIMEOUT, eventually};

const NODES: [&str; 4] = ["A", "B", "C", "D"];
pub(crate) const INBOXES: &str = "nodes.C.app.inbox = \"C\"\nnodes.D.app.inbox = \"D\"";

struct Sent {
    body: String,
    destination: &'static str,
    code: Option<u16>,
}

/// Holds one connection, with three sessions written before any reply is read.
fn converse(
    lab: &Lab,
    name: &str,
    random: &mut Rng,
    confirmed: &SyncSender<()>,
) -> (Vec<Sent>, bool) {
    let (mut wire, mut commands) = (String::new(), Vec::new());
    for session in 0..3 {
        let destination = random.choice(["C", "D"]).unwrap();
        wire += &format!("TO:{destination}\n");
        commands.push(None);
        for number in 0..8 {
            let lines = 1 << random.u32(..13);
            let body = format!("{name}/{session}/{number}\n{}", "QUIT.\n".repeat(lines));
            wire += &format!("DATA\n{}.\n", body.replace('.', "\\."));
            commands.push(Some(Sent { body, destination, code: None }));
        }
    }
    let mut stream = None;
    eventually("A is back", || {
        stream = TcpStream::connect(lab.address(0)).ok();
        stream.is_some()
    });
    let mut client = Peer::new(stream.unwrap());
    let (mut writer, mut wanted) = (client.stream().try_clone().unwrap(), true);
    thread::scope(|scope| {
        scope.spawn(move || _ = writer.write_all(wire.as_bytes()));
        for (command, line) in
            commands.iter_mut().zip((&mut client.0).lines().map_while(Result::ok))
        {
            let Some(sent) = command else { continue };
            sent.code = Some(line.parse().unwrap());
            wanted &= sent.code != Some(100) || confirmed.send(()).is_ok();
        }
    });
    (commands.into_iter().flatten().collect(), wanted)
}

/// Kills a random node each time some more messages are confirmed.
#[expect(clippy::print_stdout, reason = "the figures of a long run are its result")]
pub(crate) fn survives_kills(lab: &Lab) {
    let kills = env::var("OUTERNET_KILLS").map_or(20, |kills| kills.parse().unwrap());
    let mut nodes = NODES.map(|name| Some(lab.up_node(name)));
    let conversations: Vec<Vec<Sent>> = thread::scope(|scope| {
        let (confirmed, confirmations) = mpsc::sync_channel(0);
        let sender = |seed| {
            let confirmed = confirmed.clone();
            scope.spawn(move || {
                let (mut random, mut all, mut wanted) = (Rng::with_seed(seed), Vec::new(), true);
                while wanted {
                    let sent;
                    (sent, wanted) =
                        converse(lab, &format!("{seed}/{}", all.len()), &mut random, &confirmed);
                    all.push(sent);
                }
                all
            })
        };
        let senders = [1, 2, 3, 4].map(sender);
        let mut random = Rng::with_seed(0);
        for _ in 0..kills {
            (0..random.u8(10..60)).for_each(|_| confirmations.recv_timeout(TIMEOUT).unwrap());
            let victim = random.usize(..NODES.len());
            nodes[victim] = None;
            nodes[victim] = Some(lab.up_node(NODES[victim]));
        }
        drop(confirmations);
        senders.into_iter().flat_map(|sender| sender.join().unwrap()).collect()
    });
    nodes.into_iter().flatten().for_each(|node| _ = node.stop().exits(0));

    let mut stored = HashMap::new();
    for inbox in ["C", "D"] {
        for (name, body) in lab.list(inbox).into_iter().zip(lab.inbox(inbox)) {
            assert!(!name.starts_with('.'), "{name} was left behind");
            assert!(stored.insert(body, (inbox, name)).is_none(), "a message was stored twice");
        }
    }
    let mut tally = BTreeMap::<_, u32>::new();
    for conversation in conversations {
        let mut newest = None;
        for Sent { body, destination, code } in conversation {
            let (found, name) = (stored.remove(&body), body.lines().next().unwrap());
            assert!(
                found.as_ref().is_none_or(|(inbox, _)| *inbox == destination),
                "{name} went astray"
            );
            *tally.entry((code, found.is_some())).or_default() += 1;
            match (code, found) {
                (Some(100), Some((_, file))) => {
                    assert!(newest.replace(file.clone()) < Some(file), "{name} overtook another")
                }
                (Some(401) | None, _) | (Some(302 | 400), None) => {}
                (code, found) => panic!("{name} was answered {code:?}, and stored as {found:?}"),
            }
        }
    }
    assert!(stored.is_empty(), "something is stored that nobody sent whole");
    assert!(tally.keys().any(|(code, _)| *code != Some(100)), "no kill was felt");
    println!("{kills} kills; (reply, stored): {tally:?}");
}

#[test]
fn nothing_confirmed_is_lost_when_nodes_are_killed() {
    survives_kills(&Lab::chain(4, INBOXES));
}
