//! Fleets. Each story runs on loopback, and again between hosts with HQ and the devices behind NAT.

mod changes;
mod commands;
mod dishonest;
mod envelopes;
mod joining;

use std::fs;

use crate::{
    manual::blocks,
    support::{Fleet, Lab, Sshd, eventually, in_repository},
};

macro_rules! stories {
    ($($file:ident::$story:ident),* $(,)?) => {
        mod on_loopback {
            use super::*;
            $(#[test]
            fn $story() {
                $file::$story(&Fleet::on_loopback(&Lab::new()));
            })*
        }

        mod behind_nat {
            use super::*;
            $(#[test]
            #[ignore = "needs root and nftables; run with --ignored"]
            fn $story() {
                $file::$story(&Fleet::behind_nat(&Lab::new()));
            })*
        }
    };
}

stories! {
    joining::machines_join_in_any_order_and_say_what_they_wait_for,
    joining::one_token_that_is_used_twice_at_once_makes_one_member,
    changes::a_removed_relay_spares_a_tunnel_and_a_removed_device_loses_it,
    changes::a_device_that_is_off_gets_a_change_when_it_is_back,
    changes::a_change_that_would_strand_a_device_is_refused_and_even_forced_does_not,
    changes::an_owner_from_a_backup_learns_what_it_has_missed,
    dishonest::a_relay_can_neither_join_nor_pass_for_the_owner,
    dishonest::a_relay_can_neither_alter_a_view_nor_replay_one,
    dishonest::a_relay_with_an_old_view_brings_no_removed_key_back,
}

#[test]
#[ignore = "needs root and nftables; run with --ignored"]
fn a_crash_of_any_party_at_any_step_of_a_join_is_mended_by_running_it_again() {
    joining::crash_each_party(&Fleet::behind_nat(&Lab::new()), "fsync rename send writev");
}

#[test]
fn a_crash_at_any_rename_of_a_join_is_mended_by_running_it_again() {
    joining::crash_each_party(&Fleet::on_loopback(&Lab::new()), "rename");
}

#[test]
#[ignore = "needs root, nftables, OpenSSH and uptime; run with --ignored"]
fn the_guide_works_behind_nat() {
    let lab = Lab::new();
    let fleet = Fleet::behind_nat(&lab);
    let [guide, reference] = ["docs/first-fleet.md", "docs/fleet.md"].map(|page| {
        let page = fs::read_to_string(in_repository(page)).unwrap();
        let [r1, r2] = fleet.relays.each_ref().map(|relay| relay.trim_end_matches(":443"));
        page.replace("r1.example", r1).replace("r2.example", r2)
    });
    let [addition, file] = [&guide, &reference]
        .map(|page| blocks(page).find(|(language, _)| *language == "toml").unwrap().1);
    let as_table = |text: &str| text.parse::<toml::Table>().unwrap();
    let _sshd = Sshd::start_in(&lab, fleet.host("edge-01").unwrap(), "edge-01", 50).unwrap();
    let (mut running, mut invitations, mut printed) = (Vec::new(), String::new(), String::new());
    for line in
        blocks(&guide).filter(|(language, _)| *language == "sh").flat_map(|(_, it)| it.lines())
    {
        if line == "outernet apply" {
            fleet.edit(|file| file + addition);
        }
        match line {
            "outernet up &" => {
                assert_eq!(as_table(file), as_table(&lab.read("HQ/network.toml")));
                fleet.edit(|file| file.replace("127.0.0.1:22", "@50"));
                running.push(fleet.spawn("HQ", "outernet up"));
            }
            "outernet join TOKEN" => {
                let lines: Vec<_> = invitations.lines().collect();
                // The devices come first, and R1 last.
                for pair in lines.chunks(2).rev() {
                    running.push(fleet.spawn(pair[0].strip_prefix("# on ").unwrap(), pair[1]));
                }
                eventually("all have joined", || {
                    fleet.at_hq("status").out.ends_with("0 of 23 nodes down\n")
                });
                fleet.settle();
            }
            command => {
                lab.write("line", command.replace("ssh -o", "ssh -F ssh/config -o"));
                let out = fleet.run("HQ", "bash line").exits(0);
                if command.starts_with("outernet invite R1") {
                    invitations = out.clone();
                }
                printed += &out;
            }
        }
    }
    assert_eq!(printed.matches("load average").count(), 20, "{printed}");
    assert!(
        printed.contains("edge-07 is removed. Every node that knew of it has heard."),
        "{printed}"
    );
    assert!(printed.contains("\nLinux\n"), "{printed}");
    assert_eq!(lab.read("edge-20/site/index.html"), "Hello\n");
}
