//! Reading a batch file by lines and fields, with errors that name the place.

use std::fmt;

use memchr::memchr;

use super::fields::split_line;
use crate::text::{FileError, Source, counted, quoted};

#[derive(Clone, Copy)]
pub(super) struct Reader<'a> {
    pub(super) source: &'a Source,
    pub(super) rest: &'a [u8],
    /// The offset of what was read last, which is where an error points.
    pub(super) mark: usize,
}

impl<'a> Reader<'a> {
    pub(super) fn new(source: &'a Source) -> Self {
        Self { source, rest: source.bytes(), mark: 0 }
    }

    pub(super) fn offset(&self) -> usize {
        self.source.bytes().len() - self.rest.len()
    }

    /// What was read last.
    pub(super) fn since_mark(&self) -> &'a [u8] {
        &self.source.bytes()[self.mark..self.offset()]
    }

    pub(super) fn error(&self, cause: impl fmt::Display) -> FileError {
        self.source.error(self.mark, cause)
    }

    pub(super) fn ends_early(&self, wanted: impl fmt::Display) -> FileError {
        self.source.error_at_end(format_args!("the file ends here, before {wanted}"))
    }

    /// Skips blanks and empty lines, and says whether the file ends with them.
    pub(super) fn is_at_end(&mut self) -> bool {
        self.rest = self.rest.trim_ascii_start();
        self.rest.is_empty()
    }

    #[inline]
    pub(super) fn line(&mut self) -> &'a [u8] {
        self.mark = self.offset();
        let (line, rest) = self.rest.split_at(memchr(b'\n', self.rest).unwrap_or(self.rest.len()));
        self.rest = rest.get(1..).unwrap_or_default();
        line
    }

    /// The next line that is not empty, which must have `N` fields.
    #[inline]
    pub(super) fn record<const N: usize>(
        &mut self,
        wanted: impl fmt::Display,
    ) -> Result<[&'a [u8]; N], FileError> {
        if self.is_at_end() {
            return Err(self.ends_early(wanted));
        }
        let (mut fields, mut found) = ([&[][..]; N], 0);
        self.mark = self.offset();
        self.rest = split_line(self.rest, |field| {
            if let Some(free) = fields.get_mut(found) {
                *free = field;
            }
            found += 1;
        });
        if found != N {
            let (due, found) = (counted(N, "field"), counted(found, "field"));
            return Err(self
                .error(format_args!("expected {wanted}, with {due}, but this line has {found}")));
        }
        Ok(fields)
    }

    /// A line that holds one number.
    pub(super) fn count(&mut self, wanted: &str) -> Result<usize, FileError> {
        let [field] = self.record(wanted)?;
        self.number(field, wanted)
    }

    /// It says how many items to read, and never how much memory to take.
    #[inline]
    pub(super) fn number(
        &self,
        field: &[u8],
        wanted: impl fmt::Display,
    ) -> Result<usize, FileError> {
        let push = |number: usize, byte: &u8| {
            number.checked_mul(10)?.checked_add(char::from(*byte).to_digit(10)? as usize)
        };
        field.iter().try_fold(0, push).ok_or_else(|| self.no_number(field, &wanted))
    }

    #[cold]
    fn no_number(&self, field: &[u8], wanted: &dyn fmt::Display) -> FileError {
        match field.iter().all(u8::is_ascii_digit) {
            true => self.error(format_args!("{} is too large for {wanted}", quoted(field))),
            false => self.error(format_args!("expected {wanted}, but found {}", quoted(field))),
        }
    }
}
