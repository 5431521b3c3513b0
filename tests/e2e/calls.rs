//! Named applications, and the answers that programs give.

use std::io::Read;

use outernet::{Client, ClientError, Daemon, Network};

use crate::support::{Lab, Process, eventually};

/// A chain of three, where C has `apps.run`, which runs its message in a shell and answers.
pub(crate) fn with_shell(more: &str) -> Lab {
    let lab =
        Lab::chain(3, &format!("nodes.C.apps.run = {{ exec = ['sh'], answer = true }}\n{more}"));
    if more.contains("tls.dir") {
        lab.run("outernet certs net.toml").exits(0);
    }
    lab
}

/// What every two-way feature must work over.
pub(crate) const LINKS: [&str; 2] =
    ["", "tls.dir = 'certs'\nnodes.C.outbound = true\nnodes.B.single_port = true"];

#[test]
fn each_named_application_takes_its_own_messages() {
    let lab = Lab::chain(2, "nodes.B.app.inbox = 'in'\nnodes.B.apps.logs.inbox = 'logs'");
    let _nodes = lab.up();
    lab.connect(0).ask(
        "VIA:\nTO:B/logs\nDATA\none.\nTO:B/nope\nDATA\ntwo.\nTO:B\nDATA\nthree.\n",
        &[
            "100",
            "100 A:2 B:0",
            "100",
            "301 A:2 B:0 -- it has no application nope",
            "100",
            "100*",
            "100",
        ],
    );
    assert_eq!([lab.inbox("logs"), lab.inbox("in")], [vec!["one", "two"], vec!["three"]]);
}

#[test]
fn call_gives_both_outputs_and_the_status() {
    for links in LINKS {
        let lab = with_shell(links);
        let nodes = lab.up();
        for (script, status) in [("", 0), ("exit 7", 7), ("kill -9 $$", 137)] {
            let called =
                lab.run(&format!("echo 'echo out.; echo err >&2; {script}' | outernet call C/run"));
            assert_eq!(called.log, "err\n");
            assert_eq!(called.exits(status), "out.\n");
        }
        lab.run(
            "head -c 20000000 /dev/urandom > big; echo cat big | outernet call C/run | cmp big",
        )
        .exits(0);
        assert!(!nodes.stop().out.contains("out."));
    }
}

#[test]
fn netcat_sees_the_output_and_then_the_reply() {
    let lab = with_shell("");
    let _nodes = lab.up();
    let mut client = lab.connect(0);
    client.say("WITH:answer\nTO:C/run\nDATA\necho hi.\nDATA\nexit 3.\nTO:A\nQUIT\n");
    let failure = "402 C:0 -- sh exited with status 3";
    client.hear(&["100", "100", "OUT 3", "hi", "EXIT 0", "101", "EXIT 3", failure, "300", "200"]);
    client.half_close();
    assert_eq!(client.rest(), "");
}

#[test]
fn what_cannot_answer_is_named_and_ends_the_old_session() {
    let more = "nodes.C.apps.quiet.exec = ['true']\nnodes.B.terminals = [3]\n\
                nodes.B.routes = [{ to = 'DESK', port = 3 }]";
    let lab = with_shell(more);
    let _nodes = lab.up();
    for (destination, words) in [
        (
            "C/quiet",
            "not supported at C: only a program with `answer = true` gives an answer (404)",
        ),
        ("C/nope", "unable to route at C: it has no application nope (301)"),
        ("DESK", "port 3 of B: a terminal carries only messages, and cannot do `answer` (404)"),
    ] {
        lab.run(&format!("outernet call {destination}")).fails(255, &[words]);
        let pipelined = format!("TO:A\nWITH:answer\nTO:{destination}\nDATA\nastray.\n");
        lab.connect(0).ask(pipelined, &["101", "100", "*", "302"]);
    }
    lab.connect(0).ask("WITH:answer stream\n", &["404 -- A cannot do both `answer` and `stream`"]);
}

#[test]
fn a_node_that_dies_at_any_point_of_an_answer_gives_255() {
    for links in LINKS {
        let lab = with_shell(links);
        for (round, bytes) in [0, 1, 65_536, 3_000_000].into_iter().enumerate() {
            let mut nodes = Vec::from(["A", "B", "C"].map(|name| lab.up_node(name)));
            eventually("C can be reached", || lab.run("outernet trace C").status == Some(0));
            // The program ends, with status 0, only after the node has gone.
            let wait = format!("while test -e ready{round}; do sleep 0.05; done");
            lab.write("script", format!("head -c {bytes} /dev/zero; : > ready{round}; {wait}"));
            let call = Process::spawn(lab.shell("exec outernet call C/run script > /dev/null"));
            eventually("the program runs", || lab.path(&format!("ready{round}")).exists());
            drop(nodes.remove([1, 0, 2, 1][round]));
            std::fs::remove_file(lab.path(&format!("ready{round}"))).unwrap();
            call.wait().fails(255, &["any output is incomplete"]);
        }
    }
}

#[test]
fn a_program_that_times_out_has_no_status_and_one_that_nobody_hears_is_stopped() {
    let lab = with_shell("limits.exec_timeout = '500ms'");
    let nodes = lab.up();
    let called = lab.run("echo 'echo part; sleep 100' | outernet call C/run");
    assert!(called.log.contains("timed out"), "{}", called.log);
    assert_eq!(called.exits(255), "part\n");

    lab.set_network(&lab.read("net.toml").replace("500ms", "1h"));
    nodes.reload(1);
    let pid = lab.run("echo 'echo $$; exec yes' | outernet call C/run | head -1").exits(0);
    eventually("the program has gone", || {
        !std::fs::exists(format!("/proc/{}", pid.trim())).unwrap()
    });
}

#[test]
fn a_silent_program_is_stopped_when_its_caller_is_killed() {
    for links in LINKS {
        let lab = with_shell(&format!("limits.exec_timeout = '1h'\n{links}"));
        let _nodes = lab.up();
        lab.write("script", "echo $$ > new; mv new pid; exec sleep 600");
        let call = Process::spawn(lab.shell("exec outernet call C/run script"));
        eventually("the program runs", || lab.path("pid").exists());
        drop(call);
        let program = format!("/proc/{}", lab.read("pid").trim());
        eventually("the program has gone", || !std::fs::exists(&program).unwrap());
    }
}

#[test]
fn a_large_answer_waits_for_a_slow_reader() {
    const SIZE: u64 = 200 << 20;
    let lab = with_shell("");
    let nodes = lab.up();
    lab.run("mkfifo pipe").exits(0);
    lab.write("script", format!("head -c {SIZE} /dev/zero"));
    let call = Process::spawn(lab.shell("exec outernet call C/run script > pipe"));
    let (mut pipe, mut piece, mut total) =
        (std::fs::File::open(lab.path("pipe")).unwrap(), [0; 512], 0);
    while total < SIZE - 1_000_000 {
        total += pipe.read(&mut piece).unwrap() as u64;
    }
    for process in [&nodes, &call] {
        // The pages of a debug build's own code come to several times as much.
        let data = process.memory("VmHWM") - process.memory("RssFile");
        assert!(data < 8.0, "{data} MiB");
    }
    assert_eq!(total + std::io::copy(&mut pipe, &mut std::io::sink()).unwrap(), SIZE);
    call.wait().exits(0);
}

#[tokio::test]
async fn a_program_that_uses_the_library_can_call_and_answer() {
    let lab = Lab::chain(2, "");
    let mut builder = Daemon::builder(Network::load(lab.path("net.toml")).unwrap());
    let mut mailbox = builder.mailbox("B");
    let _daemon = builder.start().await.unwrap();
    tokio::spawn(async move {
        while let Some(delivery) = mailbox.recv().await {
            let answered = delivery.answer(&delivery.body().repeat(50_000)).await;
            assert_eq!(answered.is_ok(), delivery.wants_answer());
            match (delivery.body(), delivery.origin().as_deref()) {
                (b"yes", Some("A")) => _ = delivery.accept(),
                _ => delivery.reject("no"),
            }
        }
    });
    let mut client = Client::connect(&lab.address(0).to_string()).await.unwrap();
    let (mut out, mut err) = (Vec::new(), Vec::new());
    assert_eq!(client.call("B", &b"yes"[..], &mut out, &mut err).await.unwrap(), 0);
    assert!(out == b"yes".repeat(50_000) && err.is_empty());
    let refused = client.call("B", &b"what"[..], &mut out, &mut err).await;
    assert!(
        matches!(refused, Err(ClientError::Refused(reply)) if reply.to_string() == "402 A:2 B:0 -- no")
    );
    client.send("B", &b"yes"[..]).await.unwrap();
}

#[test]
#[ignore = "needs the git history; run with --ignored"]
fn a_released_node_is_named_as_what_cannot_answer() {
    let lab = Lab::chain(3, "");
    let _nodes = [
        crate::released::up_with(&lab, &crate::released::FIRST_RELEASE, "--node B"),
        lab.start("exec outernet up net.toml --node A --node C"),
    ];
    lab.run("outernet call C").fails(255, &["port 2 of A: B carries only messages", "(404)"]);
    lab.run("outernet call --via @10 C").fails(255, &["it is an older node"]);
}
