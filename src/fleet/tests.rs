use std::{collections::BTreeSet, sync::Arc, time::Duration};

use super::*;
use crate::{
    identity::SecretKey,
    network::{Former, Members, Relay},
    protocol::{Name, PublicKey},
    text::Source,
};

const FILE: &str = "owner = 'HQ'
[nodes]
HQ = { dials = ['R1', 'R2'], apps.files = { inbox = 'secret-folder', from = ['@devices'] } }
R1.public = 'r1:443'
R2.public = 'r2:443'
camera = { groups = ['devices'], apps.look = { exec = ['secret-program'], from = ['screen'] } }
[groups.devices]
dials = ['R2', 'R1']
apps.uptime = { exec = ['uptime'], answer = true }
";

fn name(text: &str) -> Name {
    Name::parse(text.as_bytes()).unwrap()
}

fn owner() -> SecretKey {
    SecretKey::from_seed([1; 32])
}

fn home() -> Home {
    Home::at("/nowhere".into())
}

fn plan(applied: Arc<Applied>, members: Members, before: Option<&Plan>) -> Plan {
    Plan::new(applied, members, &home(), (&name("HQ"), &Former::default()), before).unwrap()
}

fn applied(file: &str) -> Arc<Applied> {
    Applied::check(Source::new("network.toml", file.into()).unwrap(), &home()).unwrap().into()
}

/// The members after `invited` has got a token, which expires at 10, and its one-use key.
fn invite(plan: &Plan, invited: &str) -> (Members, PublicKey) {
    let lifetime = Duration::from_secs(10);
    let request =
        InviteRequest { names: vec![name(invited)], groups: vec![], lifetime, replaces: true };
    let mut members = plan.members.clone();
    let tokens = members.invite(&request, plan, &home(), 0).unwrap();
    (members, tokens[0].key.public())
}

fn with(before: &Plan, new: &str) -> Plan {
    let (mut members, invited) = invite(before, new);
    members.enrol(invited, SecretKey::generate().unwrap().public(), 0).unwrap();
    members.serial += 1;
    plan(before.applied.clone(), members, Some(before))
}

fn fleet(names: &[&str]) -> Plan {
    let founded = plan(applied(FILE), Members::of_owner(name("HQ"), owner().public()), None);
    names.iter().fold(founded, |plan, new| with(&plan, new))
}

fn view_of(plan: &Plan, member: &str) -> View {
    View::open(plan.signed_view(&name(member), &owner()), owner().public(), &name(member)).unwrap()
}

#[test]
fn a_view_has_only_those_that_its_member_talks_to_and_none_of_their_settings() {
    let plan = fleet(&["R1", "R2", "camera", "screen", "other"]);
    let known = |member| {
        let members = view_of(&plan, member).content().unwrap().members;
        members.keys().map(Name::as_str).collect::<Vec<_>>().join(" ")
    };
    assert_eq!(known("other"), "HQ R1 R2 other");
    assert_eq!([known("screen"), known("camera")], ["HQ R1 R2 camera screen"; 2]);
    assert_eq!(known("R1"), "HQ R1 R2 camera other screen");
    for member in ["other", "screen", "R1"] {
        assert!(!view_of(&plan, member).text().contains("secret"), "{member}");
    }
    assert!(!view_of(&plan, "other").text().contains("camera"));
}

#[test]
fn the_members_file_gives_back_what_was_written() {
    let plan = fleet(&["R1", "007", "true", "camera"]);
    let (mut members, _) = invite(&plan, "waiting");
    members.end(&name("true"), &plan.owner).unwrap();
    let camera = members.members.get_mut(&name("camera")).unwrap();
    camera.knows = plan.applied.relays().collect();
    camera.runs = Some("digest".into());
    for members in [members, fleet(&[]).members] {
        let text = Source::new(Members::FILE, members.to_toml().unwrap().into()).unwrap();
        assert_eq!(Members::from_source(&text).unwrap(), members);
    }
}

#[test]
fn a_plan_that_follows_another_has_the_views_of_one_made_afresh() {
    let (mut random, mut now) = (fastrand::Rng::with_seed(1), fleet(&[]));
    for _ in 0..60 {
        let chosen = random.choice(["R1", "R2", "camera", "screen", "a", "b"]).unwrap();
        now = if random.u8(..3) > 0 {
            with(&now, chosen)
        } else {
            let mut members = now.members.clone();
            members.end(&name(chosen), &now.owner).unwrap();
            plan(now.applied.clone(), members, Some(&now))
        };
        let fresh = plan(now.applied.clone(), now.members.clone(), None);
        for member in now.others() {
            assert_eq!(now.digest(member), fresh.digest(member), "{member} after {chosen}");
            let view = view_of(&now, member.as_str());
            assert_eq!(now.digest(member), Some(&*view.digest()));
            let membership = Membership::new(member.clone(), owner().public(), None);
            view.content().unwrap().network(&home(), &membership).unwrap();
        }
    }
}

#[test]
fn a_view_that_is_altered_or_is_anothers_is_refused() {
    let text = fleet(&["R1", "a"]).signed_view(&name("a"), &owner());
    for at in 0..text.len() {
        let mut bytes = text.clone().into_bytes();
        bytes[at] ^= 1;
        let altered = String::from_utf8(bytes).unwrap();
        assert!(View::open(altered, owner().public(), &name("a")).is_err(), "{at}");
    }
    assert_eq!(
        View::open(text.clone(), owner().public(), &name("b")).unwrap_err(),
        "the view is not for b"
    );
    assert!(View::open(text, SecretKey::from_seed([2; 32]).public(), &name("a")).is_err());
}

#[test]
fn a_view_from_a_later_version_still_gives_its_removed_keys() {
    let removed = BTreeSet::from([PublicKey([9; 32])]);
    let membership = Membership::new(name("a"), owner().public(), None);
    let today = view_of(&fleet(&["R1", "a"]), "a");
    let today = today.text().split_once("\n\n").unwrap().1;
    for later in [today.replace("\"version\":1", "\"version\":2"), today.replace("answer", "novel")]
    {
        let text = View::sign(&owner(), 7, &name("a"), &removed, &later);
        let view = View::open(text, owner().public(), &name("a")).unwrap();
        assert_eq!((view.number, &view.removed), (7, &removed));
        let why = view.content().and_then(|it| it.network(&home(), &membership)).unwrap_err();
        assert!(why.contains("is too old for its view; upgrade it"), "{why}");
    }
}

#[test]
fn a_token_serves_one_key_until_it_ends() {
    let (key, other) = (PublicKey([5; 32]), PublicKey([6; 32]));
    let (open, invited) = invite(&fleet(&[]), "a");
    assert_eq!(open.clone().enrol(invited, key, 10).unwrap_err(), "this token has expired");
    assert!(open.clone().enrol(invited, owner().public(), 0).is_err());
    let mut withdrawn = open.clone();
    assert_eq!(withdrawn.end(&name("a"), &name("HQ")), Ok(true));
    assert_eq!(withdrawn.enrol(invited, key, 0).unwrap_err(), "this token has been withdrawn");

    let mut used = open;
    assert_eq!(used.enrol(invited, key, 9), Ok(Enrolment::New(name("a"))));
    assert_eq!(used.enrol(invited, key, 99), Ok(Enrolment::Repeated(name("a"))));
    assert!(used.enrol(invited, other, 9).unwrap_err().contains("used by another machine"));
    used.end(&name("a"), &name("HQ")).unwrap();
    assert!(used.enrol(invited, key, 9).unwrap_err().contains("removed since"));
}

#[test]
fn merging_views_in_any_order_loses_no_member_and_takes_no_key_back() {
    let backup = fleet(&["R1", "gone", "replaced"]);
    let before = with(&with(&backup, "new"), "replaced");
    let mut members = before.members.clone();
    members.end(&name("gone"), &name("HQ")).unwrap();
    members.serial += 1;
    let newest = plan(before.applied.clone(), members, None);
    let views = [&backup, &before, &newest].map(|plan| view_of(plan, "R1"));
    for order in [[0, 1, 2], [2, 1, 0], [1, 2, 0], [2, 0, 1]] {
        let mut restored = backup.members.clone();
        order.iter().for_each(|&index| restored.merge(&views[index]));
        assert_eq!(restored, newest.members, "{order:?}");
    }
}

#[test]
fn a_change_strands_those_that_it_leaves_no_known_relay_or_no_path() {
    let mut old = fleet(&["R1", "R2", "a"]);
    old.members.members.get_mut("a").unwrap().knows = relays_dialled(&old.network, &name("a"));
    let after = |file: String| {
        let new = plan(applied(&file), old.members.clone(), None);
        listed(changes::stranded(&old, &new, &old.members), &Default::default())
    };
    let false_relay = Relay { name: name("R1"), address: "made.up:1".parse().unwrap() };
    let knows = &old.members.members["a"].knows;
    let claimed = [knows.clone(), knows.clone(), vec![false_relay]].concat();
    assert_eq!(&old.applied.credible(&claimed, &[]), knows);
    assert_eq!(after(FILE.replace("r1:443", "typo:443")), "");
    assert_eq!(after(FILE.replace(":443", ":444")), "a");
    assert_eq!(after(FILE.replace("dials = ['R2', 'R1']", "")), "a");
    assert_eq!(after(FILE.replace("['R1', 'R2']", "['R1']")), "R2");
}
