//! The folder that `[tls]` names, and its files.

use std::{
    fmt,
    path::{Path, PathBuf},
};

use bytesize::ByteSize;
use rustls::pki_types::ServerName;

use crate::{
    protocol::Name,
    text::{FileError, Source},
};

/// No node's name has a hyphen.
pub(super) const AUTHORITY: &str = "outernet-ca";

#[derive(Clone, Debug)]
pub(crate) struct Folder(pub(crate) PathBuf);

/// `RED.outernet`. The suffix makes a DNS name even of a node called `7`.
pub(super) fn subject_name(node: &Name) -> ServerName<'static> {
    format!("{node}.outernet").try_into().expect("up to 15 letters and digits are a DNS label")
}

pub(super) fn unusable(path: &Path, why: impl fmt::Display) -> FileError {
    FileError::whole_file(&path.to_string_lossy(), format_args!("cannot be used: {why}"))
}

impl Folder {
    pub(super) fn authority_certificate(&self) -> PathBuf {
        self.certificate(AUTHORITY)
    }

    pub(crate) fn certificate(&self, owner: impl fmt::Display) -> PathBuf {
        self.0.join(format!("{owner}.crt"))
    }

    pub(crate) fn key(&self, owner: impl fmt::Display) -> PathBuf {
        self.0.join(format!("{owner}.key"))
    }

    pub(super) fn read(path: &Path) -> Result<Source, FileError> {
        match path.try_exists() {
            Ok(false) => Err(unusable(
                path,
                "it is missing; `outernet certs` makes the files that [tls] needs",
            )),
            _ => Source::open(path, ByteSize::mib(1)),
        }
    }
}
