use proptest::{collection::vec, prelude::*, sample::select};

use super::*;
use crate::{protocol::Port, testing::seeded};

/// Route `n`, counted from 1, goes to port `n`.
fn table(patterns: &[impl AsRef<str>]) -> Table {
    let mut table = Table::default();
    for (pattern, number) in patterns.iter().zip(1..) {
        let pattern = Pattern::parse(pattern.as_ref()).unwrap();
        table.push(pattern, Port::new(number).unwrap(), RouteSource::Written(number));
    }
    table
}

fn port(table: &Table, destination: &str) -> Option<u16> {
    table.lookup(Destination::parse(destination)?).map(|(port, _)| port.number())
}

#[test]
fn one_table_holds_all_three_kinds() {
    let table = table(&["GREEN", "C=US;P=UT", "0.0.0.0/0"]);
    let ports = ["GREEN", "green", "/prmd=UT/C=US/O=X/", "C=us;P=UT", "1.2.3.4", "1.2.3", ""];
    assert_eq!(
        ports.map(|to| port(&table, to)),
        [Some(1), None, Some(2), None, Some(3), None, None]
    );
}

#[test]
fn a_hyphen_and_an_underscore_make_different_names() {
    let names = ["edge-01", "edge_01", "edge01", "edge-", &"e".repeat(63)];
    assert_eq!(names.map(|to| port(&table(&names), to).unwrap()), [1, 2, 3, 4, 5]);
}

#[test]
fn a_star_in_a_destination_is_an_ordinary_value() {
    let table = table(&["C=US", "C=*"]);
    assert_eq!(port(&table, "C=*"), Some(2));
}

#[test]
fn ipv4_takes_the_own_subnet_then_most_mask_bits_then_the_first() {
    let mut table =
        table(&["0.0.0.0/0", "10.0.0.0/8", "10.0.7.0/255.0.255.0", "10.1.0.0/16", "10.200.0.1"]);
    table.push(Pattern::parse("10.128.0.0/9").unwrap(), Port::LOCAL, RouteSource::OwnSubnet(0));
    let addresses = ["9.0.0.1", "10.2.0.1", "10.1.7.1", "10.1.8.1", "10.200.0.1"];
    assert_eq!(addresses.map(|to| port(&table, to).unwrap()), [1, 2, 3, 4, 0]);
}

#[test]
fn bad_patterns_say_why() {
    for (pattern, why) in [
        ("10.0.0.1/8", "did you mean 10.0.0.0/8"),
        ("10.0.0.0/33", "is no mask"),
        ("C=US;X=1", "is no X.400 label"),
        ("C=US;OU1=net", "only C, A, P and O, so leave out `OU1`"),
        ("A=1;ADMD=2", "given twice"),
        (&"a".repeat(64), "1 to 63"),
        ("-a", "starts with a letter or a digit"),
        ("_a", "starts with a letter or a digit"),
    ] {
        assert!(Pattern::parse(pattern).unwrap_err().contains(why), "{pattern}");
    }
}

#[test]
fn x400_as_rfc_1685_writes_it_is_routed_on_four_attributes() {
    let table = table(&["C=NO; A=x; O=my lab", "A= ;C=NO", "C=NO;A=x", "C=*"]);
    for (to, due) in [
        ("G=Ann;S=Test;O=my lab;OU1=net;A=x;C=NO", 1),
        ("X.400: G=Ann; I=B; S=Test; O=my lab; OU1=a; OU2=b; A=x; C=NO; ", 1),
        ("/G=Ann/S=Test/OU=a/OU=b/O=my lab/ADMD=x/C=NO/", 1),
        ("S=Test; A= ; C=NO", 2),
        ("C=NO; A=x", 3),
        ("c = NO ; a = x", 3),
        ("DDA:RFC-822=ann(a)lab;;O=my lab; PD-PC=7034; A=x; C=NO", 3),
        ("S=Test", 4),
    ] {
        assert_eq!((port(&table, to), why_malformed(to)), (Some(due), None), "{to}");
    }
}

#[test]
fn a_malformed_destination_says_why() {
    for (to, why) in [
        ("", "is empty"),
        ("HQ ", "ends with a blank"),
        ("my+lab", "this has `+`"),
        ("my-lab!", "this has `!`"),
        ("-lab", "starts with a letter or a digit"),
        ("_", "starts with a letter or a digit"),
        ("lab.example", "this has `.`"),
        ("Köln", "U+00F6"),
        ("1.2.3", "four numbers"),
        ("10.0.0.0/8", "no mask"),
        ("C=NO;\u{a0}A=x", "an invisible character (U+00A0)"),
        ("C=NO;Z=1", "`Z` is no X.400 label"),
        ("C=NO;lab", "`lab` is not LABEL=value"),
        ("C=NO;;A=x", "doubled `;`"),
        ("C=NO; c=SE", "given twice"),
    ] {
        assert!(why_malformed(to).unwrap().contains(why), "{to}: {:?}", why_malformed(to));
    }
}

proptest! {
    #![proptest_config(seeded(200))]

    #[test]
    fn a_reason_is_short_and_plain_and_only_for_what_is_malformed(
        parts in vec(select(vec!["C=", "S=", ";", "/", " ", "é", "\x1b", "1.", "a"]), 0..6),
        times in select(vec![1, 500]),
    ) {
        let to: String = parts.iter().map(|part| part.repeat(times)).collect();
        let why = why_malformed(&to);
        prop_assert_eq!(why.is_some(), Destination::parse(&to).is_none());
        let why = why.unwrap_or_default();
        prop_assert!(why.len() < 160 && why.chars().all(|c| matches!(c, ' '..='~')), "{}", why);
    }

    #[test]
    fn the_most_mask_bits_win_among_any_number_of_odd_masks(seed: u64, routes in 0..900_usize) {
        let mut random = fastrand::Rng::with_seed(seed);
        let (mut table, mut subnets) = (Table::default(), Vec::new());
        for number in 1..=routes {
            // Half share one mask, which is then too crowded for the sieve.
            let mask = if random.bool() { 0x0ff0_0f00 } else { random.u32(..) & random.u32(..) };
            let subnet = Subnet::new((random.u32(..) & mask).into(), mask.into()).unwrap();
            table.push(Pattern::Ipv4(subnet), Port::new(number).unwrap(), RouteSource::Written(0));
            subnets.push((subnet, number as u16));
            if number % 300 == 0 {
                prop_assert!(table.lookup(Destination::Ipv4(subnet.first())).is_some());
            }
        }
        for _ in 0..50 {
            let address = Ipv4Addr::from(random.u32(..));
            let matching = subnets.iter().filter(|(subnet, _)| subnet.contains(address));
            let best = matching.min_by_key(|(subnet, _)| subnet.mask().count_zeros());
            prop_assert_eq!(port(&table, &address.to_string()), best.map(|(_, port)| *port));
        }
    }

    #[test]
    fn the_first_matching_x400_route_wins_in_tables_of_any_size(
        rows in vec([(); 4].map(|()| select(vec!["a", "b", "c", "d", "*"])), 0..200),
        address in [(); 4].map(|()| select(vec!["a", "b", "c", "d", "e"])),
    ) {
        let text = |[c, a, p, o]: &[&str; 4]| format!("C={c};A={a};P={p};O={o}");
        let matches = |row: &[&str; 4]| row.iter().zip(address).all(|(&wanted, value)| wanted == "*" || wanted == value);
        let first = rows.iter().position(matches).map(|index| index as u16 + 1);
        prop_assert_eq!(port(&table(&rows.iter().map(text).collect::<Vec<_>>()), &text(&address)), first);
    }
}
