//! The side that has the target: it stages the contents that it lacks, and then commits.

use std::{
    ffi::OsString,
    fs::File,
    io::{self, BufWriter, Read, Write},
    os::unix::ffi::OsStringExt,
    path::{Path, PathBuf},
    sync::atomic::AtomicU64,
};

use tempfile::spooled_tempfile_in;

use super::{
    commit::is_disk_full,
    compare::{Comparison, Findings, Target},
    contents::{Contents, Place},
    delta::Base,
    dir::Dir,
    list::Head,
    report::{NOT_ALL_COPIED, Report},
    request::Options,
    scope::Scope,
    sender::{IN_MEMORY, Want, rewound},
    staging::{Staging, staged_name},
    wire::{Get, Wire},
};

/// Of a path that has as many steps as a request and a list together can give it.
const LONGEST_PATH: usize = 128 * 1024;

pub(super) struct Receiver<'a> {
    pub(super) target: Target<'a>,
    /// Of the target's root, where long lists are spooled.
    pub(super) root_path: &'a Path,
    pub(super) options: &'a Options,
    pub(super) scope: &'a Scope,
    /// Every file comes unasked, and nothing can be said to the sender.
    pub(super) is_packed: bool,
    pub(super) progress: &'a AtomicU64,
    /// Runs when all has arrived, and nothing has changed yet.
    pub(super) before_commit: &'a dyn Fn() -> io::Result<()>,
}

impl Receiver<'_> {
    /// Reads what follows the `head`. A dry run writes its changes to `changes`.
    pub(super) fn receive(
        &self,
        head: &Head,
        staging: &mut Staging<'_>,
        wire: &mut Wire<'_>,
        changes: Changes<'_>,
    ) -> io::Result<Report> {
        let received = self.receive_all(head, staging, wire, changes);
        if received.as_ref().is_err_and(is_disk_full) {
            // The target's own users need that room more than the next try does.
            _ = staging.discard();
        }
        received
    }

    fn receive_all(
        &self,
        head: &Head,
        staging: &mut Staging<'_>,
        wire: &mut Wire<'_>,
        changes: Changes<'_>,
    ) -> io::Result<Report> {
        let Self { options, scope, .. } = *self;
        // A dry run may have no right to write to the target.
        let place = if options.is_dry_run { std::env::temp_dir() } else { self.root_path.into() };
        let [mut journal, mut wants] =
            [(); 2].map(|()| BufWriter::new(spooled_tempfile_in(IN_MEMORY, &place)));
        let comparison = Comparison {
            options,
            scope,
            staging,
            journal: &mut journal,
            wants: &mut wants,
            is_live: !self.is_packed,
        };
        let Findings { mut report, files, has_items, has_edits } =
            comparison.read_list(head, &self.target, wire.input)?;

        if !self.is_packed {
            let mut wants = rewound(&mut wants)?;
            while let Some((want, _)) = next_want(&mut wants)? {
                Want::put(Some(&want), wire.output)?;
            }
            Want::put(None, wire.output)?;
            wire.output.flush()?;
        }
        self.stage_files(&mut rewound(&mut wants)?, files, staging, wire, &mut report)?;

        let deletes = may_delete(&mut report, has_items || options.is_forced);
        if options.is_dry_run {
            changes(&mut rewound(&mut journal)?, wire.output)?;
            return Ok(report);
        }
        (self.before_commit)()?;
        if has_edits {
            staging.commit(&mut rewound(&mut journal)?, deletes, &mut report)?;
        } else {
            staging.discard()?;
        }
        Ok(report)
    }

    fn stage_files(
        &self,
        wants: &mut impl Read,
        files: u64,
        staging: &mut Staging<'_>,
        wire: &mut Wire<'_>,
        report: &mut Report,
    ) -> io::Result<()> {
        let mut contents = Contents { progress: self.progress, bytes: 0, buffer: Vec::new() };
        let mut next = 0;
        loop {
            let wanted = next_want(wants)?;
            if self.is_packed {
                for _ in next..wanted.as_ref().map_or(files, |(want, _)| want.number) {
                    _ = contents.read(wire.input, None, None)?;
                }
            }
            let Some((want, path)) = wanted else { break };
            next = want.number + 1;
            let old = want.has_base.then(|| open_below(self.target.root, &path).ok());
            let base =
                old.map(|old| Base::offer(old, wire.output, &mut contents.buffer)).transpose()?;
            let (folder, name) = (staging.folder()?, staged_name(&path));
            let place =
                Place { folder, name: &name, start: want.start.map_or(0, |(length, _)| length) };
            if let Err(why) = contents.read(wire.input, Some(&place), base.as_ref())? {
                folder.remove(&name)?;
                report.changed -= 1;
                report.fail(&path, why);
            }
        }
        report.bytes = contents.bytes;
        Ok(())
    }
}

/// Takes the changes of a dry run, and the stream to the sender.
pub(super) type Changes<'a> = &'a mut dyn FnMut(&mut dyn Read, &mut dyn Write) -> io::Result<()>;

/// A source that is empty or not whole may be a disk that is not mounted, or a mistake.
fn may_delete(report: &mut Report, is_meant: bool) -> bool {
    let why = match report.failures {
        _ if report.deleted == 0 => return false,
        0 if is_meant => return true,
        0 => "the source is empty; give --force if that is meant",
        _ => NOT_ALL_COPIED,
    };
    report.spare(why);
    false
}

fn next_want(wants: &mut impl Read) -> io::Result<Option<(Want, PathBuf)>> {
    let Some(want) = Want::get(wants)? else { return Ok(None) };
    Ok(Some((want, OsString::from_vec(wants.get_bytes(LONGEST_PATH)?).into())))
}

fn open_below(root: &Dir, path: &Path) -> io::Result<File> {
    let mut steps = path.iter();
    let name = steps.next_back().unwrap_or_default();
    steps.try_fold(root.open_dir(".")?, |folder, step| folder.open_dir(step))?.open_file(name)
}
