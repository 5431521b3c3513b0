//! The side that has the source: it lists that, and sends the contents that are wanted.

use std::{
    fs::{File, Metadata},
    io::{self, BufReader, BufWriter, Read, Seek, Write},
    os::unix::fs::MetadataExt,
    path::PathBuf,
    sync::atomic::{AtomicU64, Ordering::Relaxed},
    thread,
    time::Duration,
};

use tempfile::{SpooledTempFile, spooled_tempfile};

use super::{
    chunks::Piece,
    delta::{Delta, Signature},
    digest::{Digest, Digester},
    dir::{Attributes, Dir, Step},
    list::{Entry, Item, Source, Walk, cannot_read},
    report::Report,
    scope::Scope,
    wire::{Get, Put, Wire, malformed, unexpected},
};

/// A longer list goes to a file.
pub(super) const IN_MEMORY: usize = 2 << 20;

/// The numbers of chunks fill no buffer, and the receiver should copy while this side still reads.
const FLUSH_EVERY: u64 = 4 << 20;

/// For a file that is rewritten while it is read.
const TRIES: usize = 3;
const BETWEEN_TRIES: Duration = Duration::from_millis(100);

/// The tags of a file's contents. After any piece, `BEGIN` may start it again.
pub(super) const BEGIN: u8 = b'B';
pub(super) const DATA: u8 = b'D';
pub(super) const HOLE: u8 = b'Z';
pub(super) const CHUNK: u8 = b'C';
pub(super) const FINISH: u8 = b'F';
pub(super) const FAILED: u8 = b'X';

/// A file that the receiver asks for.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Want {
    /// Among the files of the list. So only what was listed can be asked for.
    pub(super) number: u64,
    /// An earlier try has left a start of this length and digest.
    pub(super) start: Option<(u64, Digest)>,
    /// A signature of the old version will come when it is this file's turn.
    pub(super) has_base: bool,
}

impl Want {
    /// `None` ends them.
    pub(super) fn put(want: Option<&Self>, output: &mut dyn Write) -> io::Result<()> {
        let Some(Self { number, start, has_base }) = want else { return output.put_tag(b'.') };
        output.put_tag(b'W')?;
        output.put_number(*number)?;
        output.put_number((*has_base).into())?;
        output.put_number(start.map_or(0, |(length, _)| length))?;
        start.iter().try_for_each(|(_, digest)| output.write_all(digest))
    }

    pub(super) fn get(input: &mut (impl Read + ?Sized)) -> io::Result<Option<Self>> {
        match input.get_tag()? {
            b'.' => return Ok(None),
            b'W' => {}
            _ => return Err(unexpected()),
        }
        let (number, has_base, length) =
            (input.get_number()?, input.get_flag()?, input.get_number()?);
        let start = if length > 0 { Some((length, input.get_array()?)) } else { None };
        Ok(Some(Self { number, start, has_base }))
    }
}

/// Why a file was not sent.
enum Trouble {
    Unreadable(io::Error),
    Rewritten,
    Stream(io::Error),
}

impl From<io::Error> for Trouble {
    /// For an error of the file.
    fn from(error: io::Error) -> Self {
        if error.kind() == io::ErrorKind::UnexpectedEof {
            Self::Rewritten
        } else {
            Self::Unreadable(error)
        }
    }
}

struct Sender<'a, 'w> {
    wire: &'a mut Wire<'w>,
    /// Counts the bytes of contents, for whoever watches.
    progress: &'a AtomicU64,
    report: Report,
    buffer: Vec<u8>,
}

/// Sends all that the receiver wants, or all there is if it `is_packed`. The report has only what
/// was left out here.
pub(super) fn send(
    source: &Source,
    scope: &Scope,
    (with_digests, is_packed): (bool, bool),
    wire: &mut Wire<'_>,
    progress: &AtomicU64,
) -> io::Result<Report> {
    let (mut list, mut report) = (BufWriter::new(spooled_tempfile(IN_MEMORY)), Report::default());
    let outputs: [&mut dyn Write; 2] = [wire.output, &mut list];
    let (path, buffer) = Default::default();
    Walk { scope, with_digests, outputs, report: &mut report, path, buffer }.write(source)?;
    wire.output.flush()?;
    let files = count_files(&mut rewound(&mut list)?)?;

    let mut sender = Sender { wire, progress, report, buffer: Vec::new() };
    if is_packed {
        let all = (0..files).map(|number| Ok(Want { number, ..Want::default() }));
        sender.send_files(source, &mut rewound(&mut list)?, all)?;
    } else {
        let mut wants = hear_wants(sender.wire, files)?;
        let mut wants = rewound(&mut wants)?;
        let wanted = std::iter::from_fn(|| Want::get(&mut wants).transpose());
        sender.send_files(source, &mut rewound(&mut list)?, wanted)?;
    }
    sender.wire.output.flush()?;
    Ok(sender.report)
}

pub(super) fn rewound(
    spool: &mut BufWriter<SpooledTempFile>,
) -> io::Result<BufReader<&mut SpooledTempFile>> {
    spool.rewind()?;
    Ok(BufReader::new(spool.get_mut()))
}

fn count_files(list: &mut impl Read) -> io::Result<u64> {
    let (mut files, mut depth) = (0, 1);
    while depth > 0 {
        match Item::get(list)? {
            Item::Named(_, Entry::File { .. }) => files += 1,
            Item::Named(_, Entry::Enter(_)) => depth += 1,
            Item::Named(..) => {}
            Item::Leave => depth -= 1,
        }
    }
    Ok(files)
}

/// All of them are read first, since the receiver reads nothing until it has said them.
fn hear_wants(wire: &mut Wire<'_>, files: u64) -> io::Result<BufWriter<SpooledTempFile>> {
    let (mut wants, mut next) = (BufWriter::new(spooled_tempfile(IN_MEMORY)), 0);
    while let Some(want) = Want::get(wire.input)? {
        if !(next..files).contains(&want.number) {
            return Err(malformed("a wish for a file that was not listed"));
        }
        next = want.number + 1;
        Want::put(Some(&want), &mut wants)?;
    }
    Want::put(None, &mut wants)?;
    Ok(wants)
}

impl Sender<'_, '_> {
    fn send_files(
        &mut self,
        source: &Source,
        list: &mut impl Read,
        wants: impl Iterator<Item = io::Result<Want>>,
    ) -> io::Result<()> {
        // The folders above the next item. They are opened only for a file that is wanted.
        let (mut steps, mut opened, mut files) = (Vec::<Step>::new(), Vec::<Dir>::new(), 0);
        for want in wants {
            let want = want?;
            let name = loop {
                match Item::get(list)? {
                    Item::Named(name, Entry::File { .. }) => {
                        files += 1;
                        if files > want.number {
                            break name;
                        }
                    }
                    Item::Named(name, Entry::Enter(_)) => steps.push(name),
                    Item::Named(..) => {}
                    Item::Leave => {
                        steps.pop();
                        opened.truncate(steps.len());
                    }
                }
            };
            let mut open = || {
                for step in &steps[opened.len()..] {
                    opened.push(opened.last().unwrap_or(&source.folder).open_dir(step)?);
                }
                opened.last().unwrap_or(&source.folder).open_file(&name)
            };
            if let Err(why) = self.send_file(&mut open, &want)? {
                self.wire.output.put_tag(FAILED)?;
                self.wire.output.put_text(&why)?;
                self.report.fail(&steps.iter().chain([&name]).collect::<PathBuf>(), why);
            }
        }
        Ok(())
    }

    /// The inner error says why this one file cannot go.
    fn send_file(
        &mut self,
        open: &mut dyn FnMut() -> io::Result<File>,
        want: &Want,
    ) -> io::Result<Result<(), String>> {
        let mut signature = None;
        if want.has_base {
            self.wire.output.flush()?;
            signature = Some(Signature::get(self.wire.input)?);
        }
        // A second try overwrites the start that the receiver had.
        let mut start = want.start;
        for _ in 0..TRIES {
            match open()
                .map_err(Trouble::Unreadable)
                .and_then(|file| self.try_file(&file, start.take(), signature.as_ref()))
            {
                Ok(()) => return Ok(Ok(())),
                Err(Trouble::Unreadable(error)) => return Ok(Err(cannot_read(&error))),
                Err(Trouble::Stream(error)) => return Err(error),
                Err(Trouble::Rewritten) => thread::sleep(BETWEEN_TRIES),
            }
        }
        Ok(Err(format!("was rewritten while it was read, {TRIES} times")))
    }

    fn try_file(
        &mut self,
        file: &File,
        start: Option<(u64, Digest)>,
        signature: Option<&Signature>,
    ) -> Result<(), Trouble> {
        let before = file.metadata()?;
        let size = before.len();
        let mut digester = Digester::default();
        if let Some((length, digest)) = start.filter(|(length, _)| *length <= size) {
            let own = Digester::of_file(file, length, &mut self.buffer)?;
            if own.digest() == digest {
                digester = own;
            }
        }
        let output = &mut *self.wire.output;
        let mut begin = || {
            output.put_tag(BEGIN)?;
            Attributes::of(&before).put(output)?;
            output.put_number(size)?;
            output.put_number(digester.length())
        };
        begin().map_err(Trouble::Stream)?;

        let mut delta = Delta::new(file, digester.length()..size, signature, &mut self.buffer)?;
        while let Some((piece, number)) = delta.next()? {
            let place = digester.length();
            digester.add(piece);
            let sent = put_piece(output, piece, number).map_err(Trouble::Stream)?;
            if number.is_some() && place / FLUSH_EVERY != digester.length() / FLUSH_EVERY {
                output.flush().map_err(Trouble::Stream)?;
            }
            self.report.bytes += sent;
            self.progress.fetch_add(sent, Relaxed);
        }
        let digest = digester.digest();
        if !is_one_version(file, &before, digest, &mut self.buffer)? {
            return Err(Trouble::Rewritten);
        }
        output.put_tag(FINISH).and_then(|()| output.write_all(&digest)).map_err(Trouble::Stream)
    }
}

/// Gives the bytes of content that it has written. With its number as a `chunk`, it needs none.
fn put_piece(output: &mut dyn Write, piece: Piece<'_>, chunk: Option<u32>) -> io::Result<u64> {
    let (tag, number) = match (piece, chunk) {
        (Piece::Hole(length), _) => (HOLE, length),
        (Piece::Data(_), Some(number)) => (CHUNK, number.into()),
        (Piece::Data(bytes), None) => {
            output.put_tag(DATA)?;
            return output.put_bytes(bytes).map(|()| bytes.len() as u64);
        }
    };
    output.put_tag(tag)?;
    output.put_number(number).map(|()| 0)
}

/// Whether what was read, with this `digest`, is the file as it was `before`. It may have grown.
fn is_one_version(
    file: &File,
    before: &Metadata,
    digest: Digest,
    buffer: &mut Vec<u8>,
) -> io::Result<bool> {
    let now = file.metadata()?;
    let is_unwritten = now.len() == before.len() && now.modified()? == before.modified()?;
    if is_unwritten && (now.ctime(), now.ctime_nsec()) == (before.ctime(), before.ctime_nsec()) {
        return Ok(true);
    }
    let may_be_intact = is_unwritten || now.len() > before.len();
    Ok(may_be_intact && Digester::of_file(file, before.len(), buffer)?.digest() == digest)
}
