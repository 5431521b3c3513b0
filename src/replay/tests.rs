use std::fmt::Write;

use fastrand::Rng;
use proptest::prelude::*;

use super::*;
use crate::testing::seeded;

fn offline(file: &str) -> Result<String, ReplayError> {
    Ok(String::from_utf8(Batch::from_bytes(file.as_bytes())?.replay_offline()?).unwrap())
}

fn over_sockets(file: &str) -> String {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
    String::from_utf8(
        runtime.block_on(Batch::from_bytes(file.as_bytes()).unwrap().replay()).unwrap(),
    )
    .unwrap()
}

#[test]
fn transcripts_are_exact_in_both_modes() {
    for (file, transcript) in [
        ("1\nA 2\n#-1\n", "#-1\n"),
        ("1\nA 2\n#1\nTO:A-1\nTO:A_\n#-1\n", "#1\n301\n301\n#-1\n"),
        ("1\nA 2\n#1\nTO:A\nTO:A\n#-1\n0\n", "#2\nTO:A\n#1\n100\n#2\nQUIT\nTO:A\n#1\n100\n#-1\n"),
        (
            "2\nA 2\nME 0\n#1\nTO:A\nTO:ME\nDATA\nx.\nQUIT\n#-1\n",
            "#2\nTO:A\n#1\n100\n#2\nQUIT\n#1\n101\n101\n200\n#-1\n",
        ),
        (
            "1\nA 2\n#1\nTO:A\nDATA\n#-1\nQUIT\\.\n.\n#-1\n",
            "#2\nTO:A\n#1\n100\n#2\nDATA\n#-1\nQUIT\\.\n.\n#1\n100\n#-1\n",
        ),
        ("\n1\n\nA\t2 \n\n#1 \n\nTO:A \nVIA:\n#-1 \n\n0\n\n", "#1\n300\n301\n300\n#-1\n"),
        (
            "2\nA 1\nB * * * *\nB 1\nA * * * *\n1\nA w x y z\n",
            "Scenario # 1\n1 -- circular routing detected by A\n\n",
        ),
        (
            "1\nA\u{a0}1\nA\u{a0}\u{a0}a;b/c = * *\n2\nA a;b/c = é z\nA a%3Bb/c = y z\n",
            "Scenario # 1\n1 -- delivered to A\n2 -- unable to route at A\n\n",
        ),
        (
            "1 9.0.0.0 255.0.0.0 2 1.1.1.1 255.0.0.0 7.7.7.7 2.0.0.0 255.0.0.0 8.8.8.8 3 1.1.1.1 2.1.1.1 9.1.1.1",
            "null\n8 8 8 8\ndirect delivery\n",
        ),
    ] {
        assert_eq!(offline(file).unwrap(), transcript, "{file}");
        assert_eq!(over_sockets(file), transcript, "{file}");
    }
}

#[test]
fn a_broken_file_gives_the_line_and_the_cause() {
    for (file, line, cause) in [
        ("1\nA 1\n#2\nQUIT\nDATA\nno end\n#-1\n0\n", 5, "never ends"),
        ("99999999999\nA 1\n#1\n#-1\n", 1, "only 1 come before"),
        ("999999999999999999999999\nA 1\n#-1\n", 1, "too large"),
        ("1\nA 1\nB 2\n#1\n#-1\n", 3, "too small"),
        ("1\nA-1 1\n#1\n#-1\n", 2, "a name is letters and digits"),
        ("1\nA_1 1\nA_1 * * * *\n1\nA_1 w x y z\n", 2, "is no MTA name"),
        ("2\nA 1\nA 2\n#-1\n", 3, "twice; the first is on line 2"),
        ("1\nA 32768\n#-1\n", 2, "is no port"),
        ("1\nA 1\n#0\n#-1\n", 3, "is no header"),
        ("1\nA 1\n#1\nQUIT\n", 4, "before the #-1"),
        ("1\nA 1\n#-1\n0\n1\n", 4, "more text follows"),
        ("1\nA 1\nB a b c d\n0\n", 3, "no MTA `B`"),
        ("1\nA 1\nA a b c d\n1\nC a b c d\n", 5, "no MTA `C`"),
        ("1\nA 1\nA a b c\n0\n", 3, "with 5 fields, but this line has 4"),
        ("1\nA 1\nA a b c d\n9999999999\nA a b c d\n", 5, "before message 2 of"),
        ("1\n1 0 0 0 255 0 0 0\n0\n1\n1 2 256 4\n", 5, "256 in a query is no octet"),
        ("1\n1 0 0 0 255 0 0 0\n0\n1\n1 2 x 4\n", 5, "found `x`"),
        ("1\n1 0 0 0 255 0 0 0\n0\n0\n5\n", 5, "more follows"),
    ] {
        let Err(ReplayError::File(error)) = offline(file) else { panic!("{file} was accepted") };
        assert!(error.to_string().contains(cause), "{error}");
        assert_eq!(error.line(), Some(line), "{error}");
    }
}

#[test]
fn a_body_larger_than_the_sockets_buffers_gets_through() {
    let file = format!("1\nA 2\n#1\nTO:A\nDATA\n{}.\n#-1\n", "0123456\\.\n".repeat(2_000_000));
    assert!(over_sockets(&file) == offline(&file).unwrap());
}

/// Enough to be played in parts.
const MANY: usize = 70_001;

fn each(line: impl Fn(usize) -> String) -> String {
    (1..=MANY).map(line).collect()
}

#[test]
fn a_long_case_keeps_its_order_and_the_next_case_follows_it() {
    let messages = each(|n| format!("A {} x y z\n{}", n % 3, "\n".repeat(n % 2)));
    let verdict =
        |n: usize| if n.is_multiple_of(3) { "delivered to" } else { "unable to route at" };
    let verdicts = each(|n| format!("{n} -- {} A\n", verdict(n)));
    let file = format!("1\nA 1\nA 0 * * *\n{MANY}\n{messages}");
    let due = format!("Scenario # 1\n{verdicts}\nScenario # 2\n{verdicts}\n");
    assert!(offline(&file.repeat(2)).unwrap() == due);

    let queries = each(|n| format!("{} 0 0 {}\n", n % 3, n % 256));
    let answers = each(|n| ["direct delivery\n", "9 99 0 255\n", "null\n"][n % 3].into());
    let case = format!("0 0 0 0 255 0 0 0\n1\n1 0 0 0 255 0 0 0 9 99 0 255\n{MANY}\n{queries}");
    assert!(offline(&format!("2\n{case}{case}")).unwrap() == answers.repeat(2));
}

#[test]
fn a_long_case_gives_its_first_fault() {
    let formats =
        [("1\nA 1\nA * * * *\n", "A w x y z\n"), ("1\n0 0 0 0 0 0 0 0\n0\n", "1 2 3 4\n")];
    for (head, sound) in formats {
        for broken in [&[MANY][..], &[5, MANY - 5], &[MANY / 2 + 1, MANY]] {
            let items = each(|n| if broken.contains(&n) { "?\n" } else { sound }.into());
            let Err(ReplayError::File(error)) = offline(&format!("{head}{MANY}\n{items}")) else {
                panic!("{broken:?} was accepted")
            };
            assert_eq!(error.line(), Some(4 + broken[0]), "{error}");
        }
        let short = format!("{head}{}\n{}", usize::MAX, sound.repeat(MANY));
        assert!(offline(&short).unwrap_err().to_string().contains("the file ends here"));
    }
}

#[test]
fn more_commands_than_are_sent_at_once_all_get_their_replies() {
    let random = &mut Rng::with_seed(1);
    let steps = ["TO:A\n", "TO:B\n", "TO:C\n", "TO:D\n", "QUIT\n", "DATA\nsome words.\n"];
    let commands: String = (0..10_000).map(|_| pick(random, &steps)).collect();
    let file = format!("3\nA 0\nB 2\nC 3\n#1\n{commands}#-1\n");
    assert!(over_sockets(&file) == offline(&file).unwrap());
}

#[tokio::test(flavor = "multi_thread")]
async fn connections_that_are_made_at_once_do_not_take_each_others_ends() {
    let (loopback, mut pairs) = (Loopback::new().await.unwrap(), tokio::task::JoinSet::new());
    for loopback in vec![loopback; 50] {
        pairs.spawn(async move { loopback.pair().await.unwrap() });
    }
    let pairs = tokio::time::timeout(std::time::Duration::from_secs(60), pairs.join_all());
    for (dialled, accepted) in pairs.await.unwrap() {
        assert_eq!(dialled.local_addr().unwrap(), accepted.peer_addr().unwrap());
    }
}

#[test]
fn expect_forgives_only_what_it_promises_to() {
    let check = |format, expected: &str, got: &str| {
        compare(format, &Source::new("e", expected.into()).unwrap(), got.as_bytes())
    };
    assert_eq!(
        check(Format::Outernet, "\r\n#1 \r\n100\r\n#-1\r\n\r\n", "#1\n100\n#-1\n"),
        Comparison::Same
    );
    assert_eq!(
        check(Format::Outernet, "#1\n100", "#1\n100\n#-1\n"),
        Comparison::SameButForLastMark
    );
    assert_eq!(
        check(Format::Portal, "1 2 3 4 direct delivery null", "1 2 3 4\ndirect delivery\nnull\n"),
        Comparison::Same
    );
    let diff = "--- e\n+++ transcript\n@@ -1,3 +1,2 @@\n a\n-\n b\n";
    assert_eq!(check(Format::Mta, "a\n\nb\n", "a\nb\n"), Comparison::Differs(2, diff.into()));
}

fn pick<'a>(random: &mut Rng, choices: &[&'a str]) -> &'a str {
    choices[random.usize(..choices.len())]
}

fn outernet_file(random: &mut Rng) -> String {
    let mut file = format!("4\nA 0\nB 1\nC 2\nD {}\n#1\n", random.u16(..4));
    let steps = [
        "#1\n",
        "#2\n",
        "#3\n",
        "TO:A\n",
        "TO:B\n",
        "TO:C\n",
        "TO:D\n",
        "TO:E\n",
        "QUIT\n",
        "100\n",
        "\n",
        "DATA\n.\n",
        "DATA\na\\.\n#2\n\\\\.\n",
        "DATA\nQUIT\n.\n",
    ];
    (0..80).for_each(|_| file += pick(random, &steps));
    file + "#-1\n"
}

fn mta_file(random: &mut Rng) -> String {
    let names = ["A", "B", "C", "D", "E"];
    let mut rows = |count| {
        (0..count).fold(format!("{count}\n"), |mut text, _| {
            let [c, o] = [(); 2].map(|()| pick(random, &["x", "y", "*", "*"]));
            writeln!(text, "{} {c} * * {o}", pick(random, &names)).unwrap();
            text
        })
    };
    format!("5\n{}{}", names.map(|name| format!("{name} {}", rows(3))).concat(), rows(20))
}

fn portal_file(random: &mut Rng) -> String {
    let rows: String = (1..9)
        .map(|hop| format!("{} 0 0 0 {} 0 0 0 9 9 9 {hop}\n", random.u8(..8), random.u8(..8)))
        .collect();
    let queries: String = (0..20).map(|_| format!("{} 1 1 1\n", random.u8(..))).collect();
    format!("1\n128 0 0 0 192 0 0 0\n8\n{rows}20\n{queries}")
}

proptest! {
    #![proptest_config(seeded(60))]

    #[test]
    fn socket_and_offline_replay_agree(seed: u64) {
        let random = &mut Rng::with_seed(seed);
        for file in [outernet_file(random), mta_file(random), portal_file(random)] {
            prop_assert_eq!(over_sockets(&file), offline(&file).unwrap(), "{}", file);
        }
    }
}
