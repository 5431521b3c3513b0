//! Random trees and random edits, with rsync as the judge.

use std::{
    ffi::OsStr,
    fs::{self, File, Permissions},
    os::unix::{
        ffi::OsStrExt,
        fs::{FileExt, PermissionsExt, symlink},
    },
    path::Path,
    time::{Duration, UNIX_EPOCH},
};

use fastrand::Rng;

use super::FOLDERS;
use crate::support::{Lab, eventually};

const NAMES: [&[u8]; 10] = [
    b"a",
    b"A",
    b"b c",
    b"-r",
    b"line\nend",
    b"\xff\xfe",
    b"*\\?",
    b"...",
    "é".as_bytes(),
    &[b'n'; 255],
];

/// Changes one name, at any depth.
fn edit(folder: &Path, random: &mut Rng) {
    let path = folder.join(OsStr::from_bytes(random.choice(NAMES).unwrap()));
    let kind = path.symlink_metadata().ok().map(|details| details.file_type());
    if kind.is_some_and(|kind| kind.is_dir()) && random.u8(..5) > 0 {
        return edit(&path, random);
    }
    if kind.is_some_and(|kind| kind.is_file()) && random.bool() {
        return edit_file(&path, random);
    }
    _ = fs::remove_dir_all(&path).or_else(|_| fs::remove_file(&path));
    match random.u8(..8) {
        0 => {}
        1 => symlink(random.choice(["a", "..", "/nowhere", "../b c"]).unwrap(), path).unwrap(),
        2..5 => {
            fs::create_dir(&path).unwrap();
            fs::set_permissions(&path, Permissions::from_mode(0o700 | random.u32(..0o100)))
                .unwrap();
            (0..random.u8(..4)).for_each(|_| edit(&path, random));
        }
        _ => {
            File::create(&path).unwrap();
            (0..random.u8(..3)).for_each(|_| edit_file(&path, random));
        }
    }
}

fn edit_file(path: &Path, random: &mut Rng) {
    let file = File::options().write(true).open(path).unwrap();
    let size = file.metadata().unwrap().len();
    let length = 1 << random.u8(..20);
    let bytes: Vec<_> = (0..random.usize(..length)).map(|_| random.u8(..)).collect();
    match random.u8(..6) {
        0 => {
            return file
                .set_permissions(Permissions::from_mode(0o600 | random.u32(..0o200)))
                .unwrap();
        }
        1 => file.set_len(random.u64(..size + 300_000)).unwrap(),
        2 => file.write_all_at(&bytes, size + random.u64(..1_000_000)).unwrap(),
        3 => file.write_all_at(&bytes, random.u64(..=size)).unwrap(),
        _ => {
            let (old, place) = (fs::read(path).unwrap(), random.usize(..=size as usize));
            fs::write(path, [&old[..place], &bytes, &old[place..]].concat()).unwrap();
        }
    }
    file.set_modified(UNIX_EPOCH + Duration::from_nanos(random.u64(..1 << 61))).unwrap();
}

#[test]
#[ignore = "needs rsync; run with --ignored"]
fn rsync_finds_no_difference_after_any_push_or_pull() {
    for seed in 0..4 {
        let seal = if seed % 2 == 0 { "" } else { "tls = { dir = 'certs', sealed = true }" };
        let (lab, mut random) = (Lab::chain(3, &format!("{FOLDERS}{seal}")), Rng::with_seed(seed));
        lab.run(if seal.is_empty() {
            "mkdir site"
        } else {
            "mkdir site && outernet certs net.toml"
        })
        .exits(0);
        let _nodes = lab.up();
        eventually("A reaches C", || lab.run("outernet trace C").status == Some(0));
        for round in 0..25 {
            for side in ["site", "conf"] {
                (0..random.u8(..15)).for_each(|_| edit(&lab.path(side), &mut random));
            }
            let command = if random.bool() { "push site C/conf" } else { "pull C/read site" };
            let checksum = if random.bool() { "--checksum" } else { "" };
            let run = lab.run(&format!("outernet {command} --delete --force {checksum}"));
            assert_eq!(run.status, Some(0), "seed {seed}, round {round}: {run:?}");
            let judge = "rsync -n -rlpt --checksum --delete --modify-window=-1 --itemize-changes site/ conf/";
            assert_eq!(lab.run(judge).exits(0), "", "seed {seed}, round {round}: {command}");
        }
    }
}
