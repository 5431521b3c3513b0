//! Where a session came from, and the applications that take only some origins.

use crate::support::{Lab, Peer};

/// The relay R, with the centre HQ, the device D, and the device V that only HQ may use.
fn fleet(more: &str) -> Lab {
    Lab::with(&format!(
        "links = [['HQ:1', 'R:1'], ['D:1', 'R:2'], ['V:1', 'R:3']]\n\
         nodes.HQ = {{ address = '@0', terminals = [2] }}\nnodes.R.address = '@10'\n\
         nodes.D.address = '@20'\nnodes.V.address = '@30'\n\
         nodes.V.apps.who = {{ exec = ['sh', '-c', 'echo $OUTERNET_FROM'], answer = true }}\n\
         nodes.V.apps.safe = {{ inbox = 'in', from = ['HQ'] }}\n{more}"
    ))
}

#[test]
fn an_origin_is_where_the_session_entered_whatever_the_client_says() {
    let lab = fleet("");
    let nodes = lab.up();
    for (port, origin) in [(0, "HQ"), (2, "HQ:2"), (20, "D"), (30, "V")] {
        let lies = "VIA:X Y\nWITH:answer from=R\nTO:V/who\nDATA\n.\n";
        lab.connect(port).ask(lies, &["100", "100", "10*", "OUT *", origin]);
    }
    lab.connect(0).ask(
        "VIA:X\nTO:V/safe\nDATA\nhi.\nVIA:X\nTO:V\nDATA\n.\n",
        &["100", "100*", "100"].repeat(2),
    );
    assert!(lab.list("in")[0].contains("Z-HQ-V"), "{:?}", lab.list("in"));
    nodes.out.wait_for("V got 0 bytes from HQ for V, by way of X HQ R V");
}

#[test]
fn another_origin_gets_405_or_as_a_released_client_402() {
    let lab = fleet("");
    let nodes = lab.up();
    lab.connect(20)
        .ask("WITH:\nTO:V/safe\n", &["100", "405 -- the application takes nothing from D"]);
    lab.connect(2).ask("TO:V\nTO:V/safe\nDATA\nastray.\n", &["100", "402", "302"]);
    lab.run("outernet call --via @20 V/safe").fails(255, &["refused by V", "nothing from D (405)"]);
    nodes.log.wait_for("refused a session for V/safe");
}

/// Whatever the reply to a `TO` for V's safe, which `lines` come before.
fn try_safe(mut device: Peer, lines: &str) -> String {
    device.say(format!("{lines}TO:V/safe\nDATA\nforged.\nQUIT\n"));
    device.half_close();
    device.rest()
}

#[test]
fn a_device_cannot_pass_for_another_by_anything_that_it_sends() {
    // The test stands on D's link, as D would after its handshake.
    for more in ["", "nodes.D.transit = false"] {
        let lab = fleet(more);
        let _nodes = lab.start("exec outernet up net.toml --node HQ --node R --node V");
        for via in ["", "D", "HQ", "HQ D", "HQ R D", "R HQ", "D HQ", "HQ V D", "HQ R"] {
            for with in
                ["", "WITH:from=HQ\n", "WITH:within=999 from=HQ:0\n", "WITH:from=D from=HQ\n"]
            {
                let replies = try_safe(lab.connect(12), &format!("VIA:{via}\n{with}"));
                assert!(replies.contains("\n302"), "VIA:{via} {with} got {replies}");
            }
        }
        // Inside a call, R passes the device's bytes to V unread.
        let mut device = lab.connect(12);
        device.ask("VIA:D\nWITH:answer from=D\nTO:V/who\n", &["100", "100", "100 R:3 V:0"]);
        let replies = try_safe(device, "VIA:HQ R\nWITH:from=HQ\n");
        assert_eq!(replies, "300\n300\n300\nOUT 2\nD\nEXIT 0\n101\n200\n");
        let mut device = lab.connect(12);
        device.ask("VIA:D\nWITH:answer from=D\nTO:V/who\n", &["100", "100", "100 R:3 V:0"]);
        assert_eq!(try_safe(device, "QUIT\nVIA:HQ R\nWITH:from=HQ\n"), "200\n");
        assert!(lab.inbox("in").is_empty());
    }
}

#[test]
fn a_neighbour_is_believed_about_those_behind_it_unless_it_has_no_transit() {
    for (more, reply) in [("", "101 C:0"), ("nodes.B.transit = false", "405 C:0 -- *")] {
        let lab =
            Lab::chain(3, &format!("nodes.C.app = {{ discard = {{}}, from = ['A'] }}\n{more}"));
        let _node = lab.up_node("C");
        lab.connect(21).ask("VIA:A B\nWITH:from=A\nTO:C\n", &["100", "100", reply]);
        // As from a released node.
        lab.connect(21)
            .ask("VIA:A B\nTO:C\n", &["100", "402 C:0 -- the application takes only known*"]);
    }
}

#[test]
fn a_reload_that_drops_an_origin_reaches_its_open_session() {
    let lab = fleet("");
    let nodes = lab.up();
    let mut open = lab.session(0, "V/safe");
    lab.write("net.toml", lab.read("net.toml").replace("from = ['HQ']", "from = []"));
    nodes.reload(1);
    open.ask("DATA\nlate.\n", &["400 HQ:1 R:3 V:0 -- the application takes nothing from HQ"]);
}

#[test]
fn a_neighbour_cannot_claim_a_port_that_no_session_starts_at() {
    let lab =
        Lab::chain(2, "nodes.A.ports.7 = {}\nnodes.B.app = { discard = {}, from = ['A', 'A:7'] }");
    let _node = lab.up_node("B");
    let unknown = "405 B:0 -- the application takes only known origins*";
    for (origin, reply) in [("A", "101*"), ("A:7", "101*"), ("A:2", unknown), ("A:9", unknown)] {
        lab.connect(11).ask(format!("VIA:A\nWITH:from={origin}\nTO:B\n"), &["100", "100", reply]);
    }
}

#[test]
fn the_banner_suggests_only_a_message_that_is_taken() {
    let only =
        |node, origin| format!("nodes.{node}.app = {{ print = {{}}, from = ['{origin}'] }}\n");
    for (more, port, destination) in [
        (String::new(), 3, "C"),
        (only("C", "A"), 0, "C"),
        (only("C", "A:3"), 3, "C"),
        (only("C", "B"), 3, "B"),
        (only("C", "B") + "nodes.B.app.tcp = '@50'", 3, "A"),
        ("nodes.A.allow = ['192.0.2.1']".into(), 0, "C"),
    ] {
        let lab = Lab::chain(3, &format!("nodes.A.terminals = [3]\n{more}"));
        let nodes = lab.up();
        let banner = nodes.out.wait_for("leave out -N");
        let due = format!(
            "Try: printf 'TO:{destination}\\nDATA\\nHELLO\\n.\\nQUIT\\n' | nc -N 127.0.0.1 %{port}\n"
        );
        assert!(banner.contains(&lab.fill(&due)), "{more}\n{banner}");
        lab.connect(port).ask(format!("TO:{destination}\nDATA\nHELLO\n.\n"), &["10*", "10*"]);
    }
    let lab = Lab::chain(2, &(only("A", "B") + &only("B", "B")));
    assert!(!lab.up().out.wait_for("\n\n").contains("Try"));
}
