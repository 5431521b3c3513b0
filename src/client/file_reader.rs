//! Reads one version of a regular file, or fails.

use std::{
    fs::File,
    io::{self, Read},
    ops::Range,
    os::unix::fs::{FileExt, MetadataExt},
    sync::Arc,
    thread,
    time::Duration,
};

use crc32fast::Hasher;
use parking_lot::Mutex;

/// So much of a file's end is noted when it is opened. An append leaves that as it is, and a
/// rewrite that has overtaken the reader is unlikely to.
const TAIL: u64 = 4096;
/// An append sets a file's time first and its size last, and this is ample for what lies between.
const ONE_APPEND: Duration = Duration::from_millis(100);

/// What becomes of a file that is appended to while it is read.
#[derive(Clone)]
pub(crate) enum Growth {
    Fails,
    /// The new bytes are left out. Once the file has been read through, later readers stop at the
    /// same place, so that each try of a message has the same content.
    LeftOut(Arc<Mutex<Option<Extent>>>),
}

impl Growth {
    pub(crate) fn left_out() -> Self {
        Self::LeftOut(Arc::default())
    }
}

/// Some bytes of a file, as they once were.
#[derive(Clone)]
pub(crate) struct Extent {
    range: Range<u64>,
    checksum: u32,
}

impl Extent {
    fn read(file: &File, range: Range<u64>) -> io::Result<Self> {
        let (mut checksum, mut offset) = (Hasher::new(), range.start);
        let mut buffer = vec![0; (range.end - range.start).min(256 * 1024) as usize];
        while offset < range.end
            && let length @ 1.. = read_within(file, offset..range.end, &mut buffer)?
        {
            checksum.update(&buffer[..length]);
            offset += length as u64;
        }
        Ok(Self { range, checksum: checksum.finalize() })
    }

    fn is_still_in(&self, file: &File) -> io::Result<bool> {
        Ok(Self::read(file, self.range.clone())?.checksum == self.checksum)
    }
}

fn read_within(file: &File, range: Range<u64>, buffer: &mut [u8]) -> io::Result<usize> {
    let length = (range.end - range.start).min(buffer.len() as u64) as usize;
    file.read_at(&mut buffer[..length], range.start)
}

#[derive(Clone, Copy, PartialEq, Eq)]
struct Version {
    size: u64,
    modified: (i64, i64),
    /// No writer can put this time back, but a rename or a `chmod` moves it too.
    changed: (i64, i64),
}

impl Version {
    fn of(file: &File) -> io::Result<Self> {
        file.metadata().map(|details| Self {
            size: details.len(),
            modified: (details.mtime(), details.mtime_nsec()),
            changed: (details.ctime(), details.ctime_nsec()),
        })
    }
}

/// Gives the end of the file only if all before it was of one version. All that it does blocks.
pub(crate) struct FileReader {
    file: File,
    growth: Growth,
    opened: Version,
    /// Ends where the reading does.
    tail: Extent,
    /// What has been read so far, and its checksum.
    done: Range<u64>,
    checksum: Hasher,
}

impl FileReader {
    pub(crate) fn new(file: File, offset: u64, growth: Growth) -> io::Result<Self> {
        let opened = Version::of(&file)?;
        let earlier = match &growth {
            Growth::LeftOut(earlier) => earlier.lock().clone(),
            Growth::Fails => None,
        };
        let end = match earlier {
            Some(whole) if whole.range.end < opened.size && whole.is_still_in(&file)? => {
                whole.range.end
            }
            _ => opened.size,
        };
        let tail = Extent::read(&file, end.saturating_sub(TAIL)..end)?;
        Ok(Self { file, growth, opened, tail, done: offset..offset, checksum: Hasher::new() })
    }

    fn so_far(&self) -> Extent {
        Extent { range: self.done.clone(), checksum: self.checksum.clone().finalize() }
    }

    /// For a file that has been touched since it was opened, and is `now` another version.
    fn is_intact(&self, mut now: Version) -> io::Result<bool> {
        let may_grow = matches!(self.growth, Growth::LeftOut(_));
        let is_modified = now.modified != self.opened.modified;
        if may_grow && is_modified && now.size == self.opened.size {
            thread::sleep(ONE_APPEND);
            now = Version::of(&self.file)?;
        }
        let is_harmless = if now.size == self.opened.size {
            !is_modified
        } else {
            may_grow && now.size > self.opened.size
        };
        Ok(is_harmless
            && self.done.end == self.tail.range.end
            && self.tail.is_still_in(&self.file)?
            && self.so_far().is_still_in(&self.file)?)
    }

    /// Reads where the file should end.
    fn read_at_end(&self, buffer: &mut [u8]) -> io::Result<usize> {
        // A file in /proc has more than its size says.
        let is_whole_file = self.tail.range.end == self.opened.size;
        let more = if is_whole_file { self.file.read_at(buffer, self.done.end)? } else { 0 };
        let now = Version::of(&self.file)?;
        if now == self.opened && more > 0 {
            return Ok(more);
        }
        if now != self.opened && !self.is_intact(now)? {
            return Err(io::Error::other("the file changed while it was being sent"));
        }
        if let (Growth::LeftOut(earlier), 0) = (&self.growth, self.done.start) {
            *earlier.lock() = Some(self.so_far());
        }
        Ok(0)
    }
}

impl Read for FileReader {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        if buffer.is_empty() {
            return Ok(0);
        }
        let rest = self.done.end..self.tail.range.end;
        let mut length = if rest.is_empty() { 0 } else { read_within(&self.file, rest, buffer)? };
        if length == 0 {
            length = self.read_at_end(buffer)?;
        }
        self.checksum.update(&buffer[..length]);
        self.done.end += length as u64;
        Ok(length)
    }
}

#[cfg(test)]
mod tests {
    use std::{fs, time::SystemTime};

    use tempfile::NamedTempFile;

    use super::*;

    const SIZE: u64 = 20_000;

    fn old_file() -> NamedTempFile {
        let file = NamedTempFile::new().unwrap();
        fs::write(&file, [b'a'; SIZE as usize]).unwrap();
        file.as_file().set_modified(SystemTime::UNIX_EPOCH).unwrap();
        file
    }

    fn length(mut reader: FileReader) -> Option<u64> {
        io::copy(&mut reader, &mut io::sink()).ok()
    }

    /// Whether all of the old file is read, if `change` comes after its first 100 bytes.
    fn outlasts(growth: Growth, change: impl Fn(&File)) -> bool {
        let file = old_file();
        let mut reader = FileReader::new(file.reopen().unwrap(), 0, growth).unwrap();
        reader.read_exact(&mut [0; 100]).unwrap();
        change(file.as_file());
        length(reader).inspect(|&rest| assert_eq!(rest, SIZE - 100)).is_some()
    }

    fn write_at(offsets: &[u64]) -> impl Fn(&File) {
        move |file| offsets.iter().for_each(|&offset| file.write_all_at(b"b", offset).unwrap())
    }

    #[test]
    fn an_append_is_told_from_every_other_change() {
        assert!(outlasts(Growth::left_out(), write_at(&[SIZE])));
        assert!(!outlasts(Growth::Fails, write_at(&[SIZE])));
        for offsets in [&[0][..], &[5000], &[0, SIZE], &[SIZE - 1, SIZE]] {
            assert!(!outlasts(Growth::left_out(), write_at(offsets)), "{offsets:?}");
        }
        for size in [0, 100, SIZE - 1] {
            assert!(!outlasts(Growth::left_out(), |file| file.set_len(size).unwrap()), "{size}");
        }
    }

    #[test]
    fn a_time_that_is_put_back_hides_no_rewrite_and_is_none_itself() {
        let put_back = |file: &File| {
            let before = Version::of(file).unwrap();
            // The kernel's clock for files may move in steps.
            while Version::of(file).unwrap().changed == before.changed {
                file.set_modified(SystemTime::UNIX_EPOCH).unwrap();
            }
        };
        assert!(outlasts(Growth::Fails, put_back));
        assert!(!outlasts(Growth::Fails, |file| {
            write_at(&[0])(file);
            put_back(file);
        }));
    }

    #[test]
    fn a_later_try_has_the_same_content_unless_the_file_was_rewritten() {
        let (file, growth) = (old_file(), Growth::left_out());
        let read_from =
            |offset| length(FileReader::new(file.reopen().unwrap(), offset, growth.clone()).ok()?);
        assert_eq!(read_from(0), Some(SIZE));
        write_at(&[SIZE])(file.as_file());
        assert_eq!([read_from(10), read_from(0)], [Some(SIZE - 10), Some(SIZE)]);
        write_at(&[5000])(file.as_file());
        assert_eq!(read_from(0), Some(SIZE + 1));
    }

    #[test]
    #[cfg(target_os = "linux")]
    fn a_file_of_the_kernel_is_read_whatever_its_size_says() {
        let reader = FileReader::new(File::open("/proc/version").unwrap(), 0, Growth::left_out());
        let text = io::read_to_string(reader.unwrap()).unwrap();
        assert_eq!(text, fs::read_to_string("/proc/version").unwrap());
    }
}
