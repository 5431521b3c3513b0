//! A file's text with its name, so that an error can say where it is.

use std::{
    fmt,
    fs::File,
    io::{self, Read},
    path::Path,
    sync::OnceLock,
};

use bytesize::ByteSize;
use encoding_rs::{Encoding, UTF_8, UTF_16BE, UTF_16LE};
use memchr::{memchr, memchr_iter, memmem, memrchr};

use super::{Unexpected, describe, printable};

/// A network file or batch file that cannot be used. It displays the place and the cause.
#[derive(Debug, thiserror::Error)]
pub struct FileError(
    /// Boxed, so that the result of reading one line stays small.
    Box<Details>,
);

#[derive(Debug)]
struct Details {
    file: String,
    line: Option<usize>,
    excerpt: String,
    cause: String,
}

impl FileError {
    pub(crate) fn whole_file(file: &str, cause: impl fmt::Display) -> Self {
        let (file, cause) = (file.into(), cause.to_string());
        Self(Box::new(Details { file, line: None, excerpt: String::new(), cause }))
    }

    /// The line at fault, counted from 1, unless the fault is with the whole file.
    pub fn line(&self) -> Option<usize> {
        self.0.line
    }
}

impl fmt::Display for FileError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Details { file, line, excerpt, cause } = &*self.0;
        match line {
            None => write!(f, "{file}: {cause}"),
            Some(line) if excerpt.is_empty() => write!(f, "{file}:{line}: {cause}"),
            Some(line) => write!(f, "{file}:{line}: {cause}\n    line {line} | {excerpt}"),
        }
    }
}

/// Text with no byte order mark, in which every line ends in LF, however it was saved.
#[derive(Clone, Debug, Default)]
pub(crate) struct Source {
    name: String,
    bytes: Vec<u8>,
    line_ends: OnceLock<Vec<usize>>,
}

impl Source {
    pub(crate) fn open(path: &Path, limit: ByteSize) -> Result<Self, FileError> {
        let name = printable(path.as_os_str().as_encoded_bytes(), 4096);
        let file = File::open(path).map_err(|error| unreadable(&name, &error))?;
        Self::read(&name, file, limit)
    }

    pub(crate) fn read(name: &str, reader: impl Read, limit: ByteSize) -> Result<Self, FileError> {
        let mut bytes = Vec::new();
        let read = reader.take(limit.as_u64() + 1).read_to_end(&mut bytes);
        if read.map_err(|error| unreadable(name, &error))? as u64 > limit.as_u64() {
            return Err(FileError::whole_file(name, format!("larger than the limit of {limit}")));
        }
        Self::new(name, bytes)
    }

    pub(crate) fn new(name: &str, mut bytes: Vec<u8>) -> Result<Self, FileError> {
        let (encoding, mark) = Encoding::for_bom(&bytes).unwrap_or(match bytes[..] {
            [1..=127, 0, 1..=127, 0, ..] => (UTF_16LE, 0),
            [0, 1..=127, 0, 1..=127, ..] => (UTF_16BE, 0),
            _ => (UTF_8, 0),
        });
        bytes.drain(..mark);
        let mut is_damaged = false;
        // UTF-8 is left as it is, since a body in a batch file may hold any bytes.
        if encoding != UTF_8 {
            let (text, had_errors) = encoding.decode_without_bom_handling(&bytes);
            is_damaged = had_errors;
            bytes = text.into_owned().into_bytes();
        }
        let source =
            Self { name: name.into(), bytes: with_lf_ends(bytes), line_ends: OnceLock::new() };
        if is_damaged {
            let offset = memmem::find(&source.bytes, "\u{fffd}".as_bytes()).unwrap_or_default();
            return Err(source.error_before(offset, 0, "this is not valid UTF-16"));
        }
        Ok(source)
    }

    /// Turns no-break spaces, which text copied from a web page has, into plain ones.
    pub(crate) fn unbreak_spaces(&mut self) {
        let (space, mut rest) = (memmem::Finder::new("\u{a0}"), &mut self.bytes[..]);
        while let Some(at) = space.find(rest) {
            rest = &mut rest[at..];
            rest[..2].fill(b' ');
        }
    }

    pub(crate) fn name(&self) -> &str {
        &self.name
    }

    pub(crate) fn bytes(&self) -> &[u8] {
        &self.bytes
    }

    pub(crate) fn line_of(&self, offset: usize) -> usize {
        1 + memchr_iter(b'\n', &self.bytes[..self.clamp(offset)]).count()
    }

    /// [`Self::line_of`] for many offsets: the first call builds an index.
    pub(crate) fn indexed_line_of(&self, offset: usize) -> usize {
        let ends = self.line_ends.get_or_init(|| memchr_iter(b'\n', &self.bytes).collect());
        1 + ends.partition_point(|&end| end < offset)
    }

    /// An error at `offset`. It also names the first unexpected character on that line.
    pub(crate) fn error(&self, offset: usize, cause: impl fmt::Display) -> FileError {
        self.error_before(offset, usize::MAX, cause)
    }

    /// [`Self::error`], where nothing from `comment` on can be the cause.
    pub(crate) fn error_before(
        &self,
        offset: usize,
        comment: usize,
        cause: impl fmt::Display,
    ) -> FileError {
        let offset = self.clamp(offset);
        let start = memrchr(b'\n', &self.bytes[..offset]).map_or(0, |lf| lf + 1);
        let end = memchr(b'\n', &self.bytes[offset..]).map_or(self.bytes.len(), |lf| offset + lf);
        // A batch file may be one long line; show the part that matters.
        let from = if end - start > 100 { start.max(offset.saturating_sub(50)) } else { start };
        let lead = if from > start { "…" } else { "" };
        let shown = printable(self.bytes[from..end].trim_ascii(), 100).replace("\\t", " ");
        let mut cause = cause.to_string();
        let line = &self.bytes[start..end.min(comment).max(start)];
        if let Some((at, unexpected)) = Unexpected::all_in(line).next() {
            cause = format!("{cause}; column {} has {unexpected}", at + 1);
        }
        let (file, line) = (self.name.clone(), Some(self.line_of(offset)));
        FileError(Box::new(Details { file, line, excerpt: format!("{lead}{shown}"), cause }))
    }

    /// A remark on the line of `offset`, about something that is no error.
    pub(crate) fn note(&self, offset: usize, what: impl fmt::Display) -> String {
        format!("{}:{}: {what}", self.name, self.line_of(offset))
    }

    /// An error on the last line that holds anything.
    pub(crate) fn error_at_end(&self, cause: impl fmt::Display) -> FileError {
        self.error(self.bytes.trim_ascii_end().len(), cause)
    }

    fn clamp(&self, offset: usize) -> usize {
        offset.min(self.bytes.len().saturating_sub(1))
    }
}

fn unreadable(name: &str, error: &io::Error) -> FileError {
    FileError::whole_file(name, format!("cannot be read: {}", describe(error)))
}

fn with_lf_ends(mut bytes: Vec<u8>) -> Vec<u8> {
    if memchr(b'\n', &bytes).is_none() {
        bytes.iter_mut().filter(|byte| **byte == b'\r').for_each(|byte| *byte = b'\n');
    }
    if bytes.last().is_some_and(|&last| last != b'\n') {
        bytes.push(b'\n');
    }
    let crlf = memmem::Finder::new(b"\r\n");
    let (mut kept, mut from) = (0, 0);
    while let Some(length) = crlf.find(&bytes[from..]) {
        bytes.copy_within(from..from + length, kept);
        (kept, from) = (kept + length, from + length + 1);
    }
    bytes.drain(kept..from);
    bytes
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_way_of_saving_gives_the_same_text() {
        let utf16 = |text: &str, bytes: fn(u16) -> [u8; 2]| -> Vec<u8> {
            text.encode_utf16().flat_map(bytes).collect()
        };
        for saved in [
            b"ab\n\nc".to_vec(),
            b"\xef\xbb\xbfab\r\n\r\nc\r\n".to_vec(),
            b"ab\r\rc\r".to_vec(),
            b"ab\r\n\nc\r".to_vec(),
            utf16("\u{feff}ab\r\n\r\nc", u16::to_le_bytes),
            utf16("\u{feff}ab\n\nc\n", u16::to_be_bytes),
            utf16("ab\n\nc\n", u16::to_le_bytes),
        ] {
            assert_eq!(Source::new("f", saved.clone()).unwrap().bytes(), b"ab\n\nc\n", "{saved:?}");
        }
    }

    #[test]
    fn errors_name_the_line() {
        let source = Source::new("f", b"one\ntwo\n".to_vec()).unwrap();
        assert_eq!(source.error(5, "no").to_string(), "f:2: no\n    line 2 | two");
        assert_eq!(source.error(99, "no").line(), Some(2));
        assert_eq!(Source::new("f", b"\xff\xfea\0\n\0b\0c".to_vec()).unwrap_err().line(), Some(2));
    }

    #[test]
    fn an_endless_file_is_refused_at_the_limit() {
        let error = Source::read("f", io::repeat(b'x'), ByteSize::kib(1)).unwrap_err();
        assert_eq!(error.to_string(), "f: larger than the limit of 1.0 KiB");
    }
}
