use std::collections::VecDeque;

use proptest::{collection::vec, prelude::*, sample::select};

use super::{port_1, red, reply};
use crate::{
    Network,
    engine::{Action, Answer, ClientCheck, Decoded, Downstream, Event, Output, Topology},
    protocol::{Capabilities, Code, Frame, Notice, Reply},
    testing::seeded,
};

impl Output for Vec<String> {
    fn reply(&mut self, reply: &Reply) {
        self.push(reply.to_string());
    }

    fn confirm(&mut self, code: Code, count: u64) {
        self.extend((0..count).map(|_| code.to_string()));
    }

    fn notice(&mut self, notice: Notice) {
        self.push(format!("{notice:?}"));
    }

    fn event(&mut self, _: Event<'_>) {}
}

/// A driver whose outlets accept every session, and answer bodies only when told to.
struct Rig {
    network: Network,
    state: Downstream,
    input: Vec<u8>,
    replies: Vec<String>,
    body: Vec<u8>,
    unanswered: VecDeque<Vec<u8>>,
}

impl Rig {
    fn new() -> Self {
        let (input, replies, body, unanswered) = Default::default();
        let state = Downstream::new(port_1(Capabilities::ALL), 64, 10);
        Self { network: red(), state, input, replies, body, unanswered }
    }

    fn feed(&mut self, bytes: impl AsRef<[u8]>) {
        let input = [&self.input, bytes.as_ref()].concat();
        let (router, mut rest) = (self.network.router(0), &input[..]);
        while let Decoded::Frame(frame) = self.state.decode(&mut rest) {
            let out = &mut self.replies;
            let action = match frame {
                Frame::Command(command) => self.state.command(&router, command, out),
                Frame::Body { chunk, last } => self.state.chunk(router.name, chunk, last, out),
            };
            match action {
                Action::Open { route, .. } | Action::Reopen(route, _) => {
                    assert!(self.unanswered.is_empty(), "an outlet changed with bodies in flight");
                    let opened = self.state.opened(router.name, *route, reply("100"), None, out);
                    assert!(matches!(opened, Action::None | Action::BeginBody(None)));
                }
                Action::Write { chunk, last, .. } => {
                    self.body.extend_from_slice(chunk);
                    self.unanswered.extend(last.then(|| std::mem::take(&mut self.body)));
                }
                Action::AbortBody | Action::AbortAndClose => self.body.clear(),
                Action::None | Action::BeginBody(_) | Action::Close => {}
            }
        }
        self.input = rest.into();
    }

    /// Answers the oldest whole body: 402 if it says `no`.
    fn answer(&mut self) {
        if let Some(body) = self.unanswered.pop_front() {
            let refused = Answer::Refused(reply("402"));
            self.pass_back(if body == b"no" { refused } else { Answer::Confirmed(1) });
        }
    }

    fn pass_back(&mut self, answer: Answer) {
        self.state.answered(self.network.router(0).name, answer, &mut self.replies);
        self.feed("");
    }
}

#[test]
fn own_replies_wait_behind_bodies_and_a_to_waits_for_them_all() {
    let mut rig = Rig::new();
    rig.feed("TO:ON\nDATA\n1.\nwhat\nDATA\nno.\nTO:RED\nQUIT\n");
    assert_eq!((&rig.replies[..], &rig.input[..]), (&["100".into()][..], &b"TO:RED\nQUIT\n"[..]));
    rig.answer();
    assert_eq!(rig.replies, ["100", "100", "300"]);
    rig.answer();
    assert_eq!(rig.replies, ["100", "100", "300", "402", "101", "200"]);
}

#[test]
fn an_early_402_goes_early_only_to_a_client_that_can_take_it() {
    for (lines, is_early) in
        [("", false), ("VIA:OLD\n", false), ("VIA:\n", true), ("VIA:NEW\nWITH:\n", true)]
    {
        let mut rig = Rig::new();
        rig.feed(format!("{lines}TO:ON\nDATA\nhalf"));
        rig.replies.clear();
        rig.pass_back(Answer::Refused(reply("402")));
        assert_eq!(rig.replies.len(), usize::from(is_early), "{lines}");
        rig.feed(" and the rest.\n");
        assert!(matches!(&rig.replies[..], [only] if only.starts_with("402")), "{lines}");
    }
}

#[test]
fn a_drain_finishes_the_body_in_flight_and_refuses_the_next() {
    let mut rig = Rig::new();
    rig.feed("TO:ON\nDATA\nhal");
    rig.state.drain();
    rig.feed("f.\nDATA\nnext.\nTO:ON\nQUIT\n");
    rig.answer();
    assert_eq!(rig.replies, ["100", "100", "400", "400", "302"]);
}

#[test]
fn finishing_withdraws_an_unfinished_body_and_still_owes_the_whole_ones() {
    let mut rig = Rig::new();
    rig.feed("TO:ON\nDATA\n1.\nDATA\nhalf");
    assert_eq!((rig.state.finish(), rig.state.is_settled()), (Action::AbortAndClose, false));
    rig.answer();
    assert!(rig.state.is_settled() && rig.replies == ["100", "100"]);
}

#[test]
fn a_client_that_has_gone_ends_its_call_and_not_its_messages() {
    for (lines, due) in [("", ClientCheck::Orphan), ("WITH:answer\n", ClientCheck::EndCall)] {
        let mut rig = Rig::new();
        rig.feed(format!("{lines}TO:RED\nDATA\n1.\n"));
        assert_eq!(rig.state.check_client(true, true), due);
        assert_eq!(rig.state.check_client(false, true), ClientCheck::Nothing);
    }
}

proptest! {
    #![proptest_config(seeded(500))]

    #[test]
    fn replies_do_not_depend_on_cuts_late_answers_or_lost_outlets(
        commands in vec(select(vec![
            "TO:ON\n", "TO:RED\n", "TO:NOBODY\n", "QUIT\n", "what\n", "VIA:\n",
            "DATA\nyes.\n", "DATA\nno.\n", "DATA\r\n.\r\n", "DATA\nover the limit of ten.\n",
        ]), 0..40),
        steps in vec((1..20_usize, 0..3_u8), 1000),
    ) {
        let mut prompt = Rig::new();
        for command in &commands {
            prompt.feed(command);
            prompt.answer();
        }
        prop_assert_eq!(prompt.replies.len(), commands.len());

        let (mut slow, wire) = (Rig::new(), commands.concat());
        let mut rest = wire.as_bytes();
        for (size, event) in steps {
            slow.feed(rest.split_off(..size.min(rest.len())).unwrap());
            match event {
                0 => slow.answer(),
                1 => slow.state.mark_stale(),
                _ => {}
            }
        }
        prop_assert_eq!(slow.replies, prompt.replies);
    }
}
