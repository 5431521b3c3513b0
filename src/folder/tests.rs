//! A dishonest far end, and files that change at one exact moment. `tests/e2e/folders` has the rest.

use std::{
    collections::BTreeMap,
    fs,
    io::{self, Read, Write},
    os::unix::fs::{MetadataExt, symlink},
    path::{Path, PathBuf},
    sync::atomic::AtomicU64,
    time::Duration,
};

use tempfile::TempDir;
use walkdir::WalkDir;

use super::{
    Local, Options, OwnFiles, PushNumbers, Report, Request, Served, Stamp, Wire, chunks::Piece,
    digest::Digester, dir::Attributes, request::Kind, wire::Put,
};

/// A `root` with a link to a folder beside it, which nothing may read or change.
struct World(TempDir);

const SECRET: &str = "nobody may read this";

impl World {
    fn new() -> Self {
        // In memory, since each commit syncs its whole file system.
        let world = Self(TempDir::new_in("/dev/shm").unwrap());
        for (path, content) in
            [("outside/secret", SECRET), ("root/own/key", SECRET), ("root/old", "old")]
        {
            world.write(path, content);
        }
        symlink("../outside", world.path("root/link")).unwrap();
        symlink("../outside/secret", world.path("root/alias")).unwrap();
        fs::hard_link(world.path("outside/secret"), world.path("root/twin")).unwrap();
        world
    }

    fn path(&self, path: &str) -> PathBuf {
        self.0.path().join(path)
    }

    fn write(&self, path: &str, content: &str) {
        fs::create_dir_all(self.path(path).parent().unwrap()).unwrap();
        fs::write(self.path(path), content).unwrap();
    }

    fn own(&self) -> OwnFiles {
        OwnFiles { paths: vec![self.path("root/own")], home: None }
    }

    fn served(&self) -> Served {
        let numbers = Some(PushNumbers::in_store(&self.path("store")));
        Served {
            root: self.path("root"),
            is_writable: true,
            own: self.own(),
            numbers,
            patience: Duration::ZERO,
        }
    }

    /// All that must never change.
    fn guarded(&self) -> BTreeMap<PathBuf, (u32, i64, Option<Vec<u8>>)> {
        let entries =
            ["outside", "root/own"].into_iter().flat_map(|path| WalkDir::new(self.path(path)));
        let state = |path: PathBuf| {
            let details = path.symlink_metadata().unwrap();
            (path.clone(), (details.mode(), details.mtime_nsec(), fs::read(path).ok()))
        };
        entries.map(|entry| state(entry.unwrap().into_path())).collect()
    }

    fn pull(&self, path: &str, mut said: &[u8]) -> io::Result<Report> {
        let wire = &mut Wire { input: &mut said, output: &mut io::sink() };
        as_client(&self.path("root"), &self.own(), &request(path), |local| {
            local.pull(true, wire, &mut drop)
        })
    }

    fn pack(&self, source: &str, request: &Request) -> Vec<u8> {
        let mut packed = Vec::new();
        as_client(&self.path(source), &OwnFiles::default(), request, |local| {
            local.pack(&mut packed)
        })
        .unwrap();
        packed
    }
}

fn as_client<T>(
    path: &Path,
    own: &OwnFiles,
    request: &Request,
    work: impl FnOnce(Local<'_>) -> T,
) -> T {
    work(Local { path, own, request, progress: &AtomicU64::new(0), patience: Duration::ZERO })
}

fn request(path: &str) -> Request {
    Request::new(path.as_bytes(), Options { deletes: true, ..Options::default() }).unwrap()
}

/// A list with its files, from words such as `(folder`, `ffile`, `llink` and `)`.
fn list(words: &str) -> Vec<u8> {
    let attributes = Attributes { mode: 0o777, modified: (1, 2) };
    let (mut list, mut files) = (vec![b'H'], Vec::new());
    attributes.put(&mut list).unwrap();
    for word in words.split(' ').chain([")"]) {
        let (tag, name) = word.split_at(1);
        list.extend(tag.bytes());
        if tag != ")" {
            list.put_bytes(name.as_bytes()).unwrap();
            attributes.put(&mut list).unwrap();
        }
        if tag == "l" {
            list.put_bytes(b"../outside").unwrap();
        }
        if tag == "f" {
            list.extend([4, 0]);
            let mut digester = Digester::default();
            digester.add(Piece::Data(b"evil"));
            files.push(b'B');
            attributes.put(&mut files).unwrap();
            files.extend(b"\x04\x00D\x04evilF".iter().chain(&digester.digest()));
        }
    }
    [list, files].concat()
}

fn packed(path: &str, list: &[u8]) -> Vec<u8> {
    let mut bytes = Vec::new();
    request(path).put(Kind::Packed, &mut bytes).unwrap();
    [&bytes, list].concat()
}

#[test]
fn no_list_writes_outside_the_folder_in_either_direction() {
    let world = World::new();
    world.pull("", &list("(a fb )")).unwrap();
    assert_eq!(fs::read(world.path("root/a/b")).unwrap(), b"evil");
    for words in [
        "f../outside/secret",
        "f/etc",
        "(.. (outside fsecret ) )",
        ") (outside fsecret )",
        "(link fsecret )",
        "(link )",
        "falias",
        "ftwin",
        "lnew (new fsecret )",
        "(new fsecret ) lnew",
        "(new ) lnew (new fsecret )",
        "lnew fnew",
        "fnew lnew fnew",
        "(own fkey )",
        "fown",
        "lown",
        "(.outernet-staging fcommit )",
    ] {
        for path in [None, Some(""), Some("link"), Some("link/deeper"), Some("own")] {
            let world = World::new();
            let before = world.guarded();
            _ = match path {
                Some(path) => world.served().unpack("A", &mut &packed(path, &list(words))[..]),
                None => world.pull("", &list(words)),
            };
            assert_eq!(world.guarded(), before, "{words} to {path:?}");
        }
    }
}

#[test]
fn a_push_that_is_damaged_at_any_byte_writes_nothing_outside_and_no_false_file() {
    let whole = packed("", &list("lnew (link fsecret ) (a. fb )"));
    for place in 0..whole.len() {
        for byte in [0, b'.', b'/', b'(', 0xff] {
            let (world, mut damaged) = (World::new(), whole.clone());
            let before = world.guarded();
            damaged[place] = byte;
            _ = world.served().unpack("A", &mut &damaged[..]);
            assert_eq!(world.guarded(), before, "{byte} at {place}");
            assert!(!fs::read(world.path("root/a./b")).is_ok_and(|content| content != b"evil"));
        }
    }
}

#[test]
fn no_pull_reads_through_a_link_or_gets_an_own_file() {
    let world = World::new();
    fs::remove_file(world.path("root/twin")).unwrap();
    let pull = |path: &str, wants: &[u8]| {
        let (mut said, mut heard) = (Vec::new(), Vec::new());
        request(path).put(Kind::Pull, &mut said).unwrap();
        said.write_all(wants).unwrap();
        _ = world.served().serve("A", &mut Wire { input: &mut &said[..], output: &mut heard });
        String::from_utf8_lossy(&heard).into_owned()
    };
    assert!(pull("old", b"W\0\0\0.").contains("D\x03old"));
    for path in ["", "link", "link/secret", "alias", "own", "own/key"] {
        for wants in [&b"W\0\0\0."[..], b"W\x01\0\0.", b"W\0\0\0W\0\0\0."] {
            assert!(!pull(path, wants).contains(SECRET), "{path}");
        }
    }
    assert!(Request::new(b"a/../..", Options::default()).is_err());
}

#[test]
fn a_pull_takes_only_what_it_asked_for() {
    let world = World::new();
    let refusal = |path, said: &[u8]| world.pull(path, said).unwrap_err().to_string();
    assert!(refusal("wanted", b"1\x05other").contains("not asked for"));
    assert!(refusal("a", b"1\x01al\x01b\0\0\0\x01x)").contains("other than the one file"));
    assert!(
        refusal("a", b"1\x01al\x01a\0\0\0\x01xl\x01b\0\0\0\x01x)").contains("more than the one")
    );
    assert!(world.path("root/old").exists() && world.path("root/b").symlink_metadata().is_err());
}

#[test]
fn no_size_or_depth_that_the_other_side_names_is_believed() {
    let world = World::new();
    let huge = b"\xff\xff\xff\xff\xff\xff\xff\x7f";
    for (start, wanted) in [
        (&b"H\0\0\0f"[..], "too large"),
        (b"H\0\0\0l\x01a\0\0\0", "too large"),
        (b"!", "too large"),
        (b"H\0\0\0f\x01a\0\0\0\x01\0)B\0\0\0\x01\0D", "too large"),
        (b"H\0\0\0f\x01a\0\0\0\x01\0)B\0\0\0\x01\0Z", "more of a file than its size"),
    ] {
        let error = world.pull("", &[start, huge].concat()).unwrap_err().to_string();
        assert!(error.contains(wanted), "{start:?}: {error}");
    }
    let endless = [&b"H\0\0\0"[..], &b"(\x01a\0\0\0".repeat(1000)].concat();
    assert!(world.pull("", &endless).unwrap_err().to_string().contains("too deep"));
}

#[test]
fn an_older_push_never_lands_on_a_newer() {
    let world = World::new();
    let pushes = [("a", 1, 7), ("bb", 2, 7), ("a", 3, 7), ("c", 2, 8), ("d", 9, 7)];
    let pushes = pushes.map(|(content, number, series)| {
        world.write("source/file", content);
        world.pack("source", &Request { stamp: Stamp { number, series }, ..request("site") })
    });
    // One that is cut short overtakes none.
    world.served().unpack("A", &mut &pushes[4][..pushes[4].len() - 1]).unwrap_err();
    for (origin, push, wanted) in
        [("A", 1, "bb"), ("A", 0, "bb"), ("A", 2, "a"), ("A", 1, "a"), ("B", 1, "bb")]
    {
        world.served().unpack(origin, &mut &pushes[push][..]).unwrap();
        assert_eq!(fs::read_to_string(world.path("root/site/file")).unwrap(), wanted);
    }
    let other = world.served().unpack("A", &mut &pushes[3][..]).unwrap_err();
    assert!(other.to_string().contains("a later push from A"), "{other}");
    let numbers = PushNumbers::in_store(&world.path("store"));
    assert!(numbers.next().unwrap() < numbers.next().unwrap());
}

/// Turns a folder into a link to the outside, once the receiver has read all of the list.
struct Swapping<'a>(&'a World, &'a [u8]);

impl Read for Swapping<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        if self.1.starts_with(b"evil") {
            fs::remove_dir(self.0.path("root/a")).unwrap();
            symlink("../outside", self.0.path("root/a")).unwrap();
        }
        self.1.read(&mut buffer[..1])
    }
}

#[test]
fn a_link_that_appears_meanwhile_is_not_followed() {
    for (path, words) in [("", "(a fsecret )"), ("a/b", "fsecret")] {
        let world = World::new();
        fs::create_dir(world.path("root/a")).unwrap();
        let (before, push) = (world.guarded(), packed(path, &list(words)));
        let mut input = io::BufReader::with_capacity(1, Swapping(&world, &push));
        world.served().unpack("A", &mut input).unwrap();
        assert_eq!(world.guarded(), before);
    }
}

/// Takes a packed push, and has `change` called as each try of the file `log` goes by.
struct Meddling<F>(Vec<u8>, F);

impl<F: FnMut()> Write for Meddling<F> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        if bytes.starts_with(b"log ") {
            (self.1)();
        }
        self.0.write(bytes)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

#[test]
fn a_file_that_grows_goes_as_it_was_and_one_that_is_rewritten_is_tried_three_times() {
    for (versions, wanted) in [
        (&["log one, and more"][..], Some("log one")),
        (&["log second"], Some("log second")),
        (&["log second", "log 3rd", "log the fourth"], None),
    ] {
        let (world, mut rest) = (World::new(), versions.iter());
        world.write("source/log", "log one");
        let change = || rest.next().into_iter().for_each(|next| world.write("source/log", next));
        let (mut packed, own) = (Meddling(Vec::new(), change), OwnFiles::default());
        as_client(&world.path("source"), &own, &request("site"), |local| local.pack(&mut packed))
            .unwrap();
        let report = world.served().unpack("A", &mut &packed.0[..]).unwrap();
        assert_eq!(fs::read_to_string(world.path("root/site/log")).ok().as_deref(), wanted);
        assert_eq!(report.failures, u64::from(wanted.is_none()), "{report:?}");
    }
}
