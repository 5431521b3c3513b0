//! A message with an id, and what became of it.

use std::{
    fmt,
    fs::File,
    io::{self, Cursor, Read},
    path::PathBuf,
    sync::Arc,
};

use bytes::Bytes;

use super::{
    ClientError,
    file_reader::{FileReader, Growth},
    outgoing::{Body, Outgoing, Source},
};
use crate::{
    protocol::{Label, Reply},
    store::{Digest, new_id},
    text::describe,
};

/// A message for [`Client::send_all`](super::Client::send_all).
#[derive(Clone)]
#[must_use]
pub struct Message {
    label: Label,
    body: Body,
    /// If that is known.
    size: Option<u64>,
}

impl Message {
    /// Up to this size, a body is quicker sent again than resumed.
    pub(crate) const SMALL: u64 = 256 * 1024;

    /// A message with these bytes.
    pub fn new(body: impl Into<Vec<u8>>) -> Self {
        let body = body.into();
        let size = body.len() as u64;
        let body = if size <= Self::SMALL {
            Body::Bytes(body)
        } else {
            Body::Large(Arc::new(Bytes::from(body)))
        };
        Self { label: Label::default(), body, size: Some(size) }
    }

    /// A message with the content of a regular file, which is read each time that it is sent.
    /// If the file changes while it is read, the message fails and none of it is delivered.
    pub fn file(path: impl Into<PathBuf>) -> Self {
        Self::of_file(FileSource::Path(path.into(), Growth::Fails), None)
    }

    pub(crate) fn of_file(source: FileSource, size: Option<u64>) -> Self {
        Self { label: Label::default(), body: Body::Large(Arc::new(source)), size }
    }

    /// Gives it an id of the caller's, so that sending it again, even from another process,
    /// delivers nothing twice. Otherwise it gets a random one.
    pub fn with_id(mut self, id: impl Into<Vec<u8>>) -> Self {
        self.label.id = Some(id.into());
        self
    }

    /// Gives it a name, for an inbox with `keep_names` or for a program.
    pub fn with_name(mut self, name: impl Into<Vec<u8>>) -> Self {
        self.label.name = Some(name.into());
        self
    }

    pub(crate) fn into_outgoing<T>(mut self, tag: T) -> Outgoing<T> {
        /// A question costs a round trip, which a smaller message would not win back.
        const WORTH_ASKING: u64 = 4 << 20;
        // Only with the caller's id can an earlier call have left a part.
        let may_resume =
            self.label.id.is_some() && self.size.is_none_or(|size| size >= WORTH_ASKING);
        self.label.id.get_or_insert_with(|| new_id().into());
        Outgoing { may_resume, ..Outgoing::new(tag, self.label, self.body) }
    }
}

impl fmt::Debug for Message {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Message").field("size", &self.size).finish_non_exhaustive()
    }
}

/// What became of one [`Message`].
#[derive(Debug)]
pub struct Receipt {
    /// Empty if the message went without one.
    pub(crate) id: Vec<u8>,
    pub(crate) outcome: Result<Reply, ClientError>,
    pub(crate) is_in_doubt: bool,
}

impl Receipt {
    /// The message's id.
    pub fn id(&self) -> &[u8] {
        &self.id
    }

    /// A reply's code is 102 if the message is queued, and its path then ends at that store.
    pub fn outcome(&self) -> Result<&Reply, &ClientError> {
        self.outcome.as_ref()
    }

    /// Whether a message that has failed may have arrived all the same, in this try or an earlier.
    pub fn may_have_arrived(&self) -> bool {
        self.outcome().is_err_and(|error| self.is_in_doubt || error.may_have_arrived())
    }
}

impl Source for Bytes {
    fn memory(&self) -> usize {
        self.len()
    }

    fn digest(&self) -> io::Result<Digest> {
        Ok(Digest::of(self))
    }

    fn read_from(&self, offset: u64) -> io::Result<Box<dyn Read + Send>> {
        let mut reader = Cursor::new(self.clone());
        reader.set_position(offset);
        Ok(Box::new(reader))
    }
}

/// A regular file.
pub(crate) enum FileSource {
    Path(PathBuf, Growth),
    /// One that has no name.
    Spool(File),
    /// One that could not be had, for this reason. It fails in its turn, and the others still go.
    Unreadable(io::Error),
}

impl Source for FileSource {
    fn digest(&self) -> io::Result<Digest> {
        let mut hasher = blake3::Hasher::new();
        hasher.update_reader(self.read_from(0)?)?;
        Ok(Digest { size: hasher.count(), hash: hasher.finalize() })
    }

    fn read_from(&self, offset: u64) -> io::Result<Box<dyn Read + Send>> {
        let (file, growth) = match self {
            // Opening a pipe could wait for ever, and it could not be read a second time.
            Self::Path(path, _) if !path.metadata()?.is_file() => {
                return Err(io::Error::other("it is no regular file"));
            }
            Self::Path(path, growth) => (File::open(path)?, growth.clone()),
            Self::Spool(file) => (file.try_clone()?, Growth::Fails),
            Self::Unreadable(error) => return Err(io::Error::new(error.kind(), describe(error))),
        };
        Ok(Box::new(FileReader::new(file, offset, growth)?))
    }
}
