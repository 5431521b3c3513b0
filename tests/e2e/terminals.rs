//! Ports where people sit.

use crate::support::{Lab, Peer};

pub(crate) fn hub(more: &str) -> Lab {
    let routes = r#"[{ to = "L", port = 1 }, { to = "R", port = 2 }, { to = "R2", port = 2 }]"#;
    Lab::chain(1, &format!("nodes.A.terminals = [1, 2]\nnodes.A.routes = {routes}\n{more}"))
}

#[test]
fn two_terminals_see_each_others_messages() {
    let lab = hub("");
    let _node = lab.up();
    let (mut left, mut right) = (lab.receiver(1), lab.receiver(2));
    left.ask("TO:L\nTO:R\nDATA\nping\\.\n.\nQUIT\n", &["303", "100", "100", "200"]);
    right.hear(&["TO:R", "DATA", "ping\\.", ".", "QUIT"]);
    right.ask("100\n100\n200\n200\nTO:L\nDATA\npong.\n", &["300", "100", "100"]);
    left.hear(&["TO:L", "DATA", "pong."]);
}

#[test]
fn with_no_receiver_the_log_says_how_to_be_one_and_silence_makes_one() {
    let lab = hub("");
    let node = lab.up();
    let mut program = lab.connect(2);
    program.ask("VIA:\n", &["100"]);
    lab.connect(0).ask("TO:R\n", &["400"]);
    node.log.wait_for(&lab.fill("nc 127.0.0.1 %2"));

    let mut person = lab.connect(2);
    crate::support::eventually("it is a receiver", || {
        lab.run("outernet trace R").status == Some(0)
    });
    person.hear(&["TO:R", "QUIT"]);
}

#[test]
fn sessions_share_the_wire_and_a_new_receiver_is_told_the_name() {
    let lab = hub("");
    let _node = lab.up();
    let (mut oldest, mut next) = (lab.receiver(2), lab.receiver(2));
    let [mut one, mut two]: [Peer; 2] = ["R", "R2"].map(|name| lab.session(0, name));
    one.say("DATA\nheld until ");
    two.ask("DATA\ntwo.\n", &["100"]);
    one.ask("complete.\n", &["100"]);
    oldest.half_close();
    assert_eq!(oldest.rest(), "TO:R\nTO:R2\nDATA\ntwo.\nTO:R\nDATA\nheld until complete.\n");
    one.ask("DATA\nlater.\n", &["100"]);
    next.hear(&["TO:R", "DATA", "later."]);
}

#[test]
fn a_receiver_that_sends_via_stays_one() {
    let lab = hub("");
    let _node = lab.up();
    let mut receiver = lab.receiver(2);
    receiver.ask("VIA:\nTO:A\n", &["100", "101 A:0"]);
    lab.session(0, "R").ask("DATA\nstill here.\n", &["100"]);
    receiver.hear(&["TO:R", "DATA", "still here."]);
}

#[test]
fn what_a_client_puts_before_its_first_line_is_named_in_the_log() {
    let lab = hub("");
    let node = lab.up();
    for (start, hint) in [(&b"\xff\xfb\x1f"[..], "telnet"), (b"\xef\xbb\xbf", "byte order mark")] {
        let refusal = if hint == "telnet" { "300 -- telnet options*" } else { "300" };
        lab.connect(0).ask([start, b"TO:A\r\nTO:A\r\n"].concat(), &[refusal, "101"]);
        node.log.wait_for(hint);
    }
}
