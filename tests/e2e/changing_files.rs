//! Files that change while `send` reads them, and folders that it cannot read.

use std::{
    fs::File,
    io::{BufRead, Read},
    os::unix::fs::FileExt,
};

use crate::support::{Lab, Peer, Process};

/// More than the sockets hold, so the sender is still reading when the test changes the file.
const SIZE: usize = 60_000_000;

/// Runs `command` against a node that the test plays, until the body of `logs/file` has begun.
fn begin_sending(lab: &Lab, command: &str) -> (Process, Peer, File) {
    lab.write("logs/file", vec![b'a'; SIZE]);
    let file = File::options().write(true).open(lab.path("logs/file")).unwrap();
    let node = lab.mock(0);
    let sender = Process::spawn(lab.shell(&format!("exec outernet {command}")));
    let mut peer = node.accept();
    loop {
        let line = peer.line();
        if line.ends_with(" ask") {
            peer.hear(&["."]);
            peer.say("103\n");
        } else if line.starts_with("DATA") {
            break;
        } else {
            peer.say(if line.starts_with("TO:") { "101\n" } else { "100\n" });
        }
    }
    peer.0.read_exact(&mut [0]).unwrap();
    (sender, peer, file)
}

#[test]
fn a_file_that_is_rewritten_or_truncated_while_it_is_sent_never_gets_its_end() {
    let changes: [fn(&File); 3] = [
        |file| file.write_all_at(&vec![b'b'; SIZE], 0).unwrap(),
        |file| file.set_len(SIZE as u64 / 2).unwrap(),
        // As `cp` of a longer file over it does.
        |file| file.write_all_at(&vec![b'b'; SIZE + 1], 0).unwrap(),
    ];
    for command in ["send B logs/file", "send B < logs/file", "send -r B logs"] {
        for change in changes {
            let lab = Lab::new();
            let (sender, mut peer, file) = begin_sending(&lab, command);
            change(&file);
            let mut body = Vec::new();
            // The sender may close or reset.
            _ = peer.0.read_until(b'.', &mut body);
            assert!(!body.ends_with(b"."), "{command}");
            sender.wait().fails(2, &["the file changed while it was being sent"]);
        }
    }
}

#[test]
fn a_log_that_grows_goes_at_the_length_that_was_found() {
    for command in ["send B logs/file", "send -r B logs"] {
        let lab = Lab::new();
        let (sender, mut peer, file) = begin_sending(&lab, command);
        file.write_all_at(b"more", SIZE as u64).unwrap();
        let body = peer.line();
        assert!(body == "a".repeat(SIZE - 1) + ".", "{command}: {} bytes", body.len());
        peer.say("101\n");
        sender.wait().exits(0);
    }
}

#[test]
fn what_cannot_be_read_in_a_tree_is_named_and_the_rest_goes() {
    let lab =
        Lab::chain(2, "nodes.B.store = 'b'\nnodes.B.app = { inbox = 'in', keep_names = true }");
    let _nodes = lab.up();
    for name in ["a", "lost+found/x", "secret", "z/z"] {
        lab.write(&format!("tree/{name}"), name);
    }
    let unprivileged =
        "$([ $(id -u) = 0 ] && echo setpriv --bounding-set=-dac_override,-dac_read_search)";
    lab.run("chmod 0 tree/lost+found tree/secret").exits(0);
    let sent = lab.run(&format!("{unprivileged} outernet send -r B tree"));
    lab.run("chmod 700 tree/lost+found").exits(0);
    for name in ["tree/lost+found: ", "tree/secret: "] {
        let is_it = |line: &str| line.contains(name) && line.contains("permission denied");
        assert!(sent.log.lines().any(is_it), "{}", sent.log);
    }
    assert_eq!(sent.exits(2).lines().count(), 2);
    assert_eq!(lab.list("in/A/tree"), ["a", "z"]);
    assert_eq!(lab.read("in/A/tree/z/z"), "z/z");
}
