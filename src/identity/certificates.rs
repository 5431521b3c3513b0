//! The folder that `[tls]` names, and its files.

use std::{
    fmt,
    fs::File,
    io::ErrorKind,
    path::{Path, PathBuf},
};

use bytesize::ByteSize;
use memchr::memmem;
use nix::unistd::{Uid, User};
use pem::{EncodeConfig, LineEnding, Pem};
use rustls::pki_types::{CertificateDer, PrivateKeyDer, ServerName, pem::PemObject};

pub(super) use crate::network::AUTHORITY;
use crate::{
    protocol::Name,
    text::{FileError, Source, describe, printable},
};

/// Why a key that is well-formed PEM is refused by ring.
pub(super) const UNSUPPORTED_KEY: &str = "it is damaged, or not a key of a supported kind: ECDSA on \
    the named curve P-256 (prime256v1) or P-384 with an uncompressed public point, Ed25519, or RSA \
    of 2048, 3072 or 4096 bits with two primes and an exponent of at least 65537";

#[derive(Clone, Debug)]
pub(crate) struct Folder(pub(crate) PathBuf);

/// `RED.outernet`. The suffix makes a DNS name even of a node called `7`.
///
/// A DNS label cannot end in a hyphen, so those at the end are counted in a label of their own:
/// `edge--` is `edge.2.outernet`. No name has a dot, so that is no other node's.
pub(crate) fn subject_name(node: &Name) -> ServerName<'static> {
    let label = node.as_str().trim_end_matches('-');
    let name = match node.as_str().len() - label.len() {
        0 => format!("{label}.outernet"),
        hyphens => format!("{label}.{hyphens}.outernet"),
    };
    name.try_into().expect("a name in a network file is no longer than a DNS label")
}

pub(super) fn to_pem(label: &str, der: &[u8]) -> String {
    pem::encode_config(&Pem::new(label, der), EncodeConfig::new().set_line_ending(LineEnding::LF))
}

pub(super) fn shown(path: &Path) -> String {
    printable(path.as_os_str().as_encoded_bytes(), 4096)
}

pub(super) fn unusable(path: &Path, why: impl fmt::Display) -> FileError {
    FileError::whole_file(&shown(path), format_args!("cannot be used: {why}"))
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

    /// The name and text of each file that `node` needs. Only its own key is among them.
    pub(crate) fn files_of(&self, node: &Name) -> Result<Vec<(String, String)>, FileError> {
        let mut files = Vec::new();
        // Each is written afresh, since somebody may keep a key in the same file as a certificate.
        for path in [self.authority_certificate(), self.certificate(node)] {
            let certificates = Self::read_certificates(&path)?;
            let text = certificates.iter().map(|der| to_pem("CERTIFICATE", der)).collect();
            files.push((path.file_name().unwrap_or_default().to_string_lossy().into(), text));
        }
        let key = Self::read_key(&self.key(node))?;
        let label = match key {
            PrivateKeyDer::Pkcs1(_) => "RSA PRIVATE KEY",
            PrivateKeyDer::Sec1(_) => "EC PRIVATE KEY",
            _ => "PRIVATE KEY",
        };
        files.push((format!("{node}.key"), to_pem(label, key.secret_der())));
        Ok(files)
    }

    /// At least one.
    pub(super) fn read_certificates(
        path: &Path,
    ) -> Result<Vec<CertificateDer<'static>>, FileError> {
        let found: Result<Vec<_>, _> =
            CertificateDer::pem_slice_iter(read(path)?.bytes()).collect();
        found
            .ok()
            .filter(|found| !found.is_empty())
            .ok_or_else(|| unusable(path, "it holds no certificate in PEM form"))
    }

    pub(super) fn read_key(path: &Path) -> Result<PrivateKeyDer<'static>, FileError> {
        let source = read(path)?;
        PrivateKeyDer::from_pem_slice(source.bytes()).map_err(|_| {
            let has_passphrase = memmem::find(source.bytes(), b"ENCRYPTED").is_some();
            let why = if has_passphrase {
                "it has a passphrase; `openssl pkey` writes a copy without one"
            } else {
                "it holds no private key in PEM form"
            };
            unusable(path, why)
        })
    }
}

fn read(path: &Path) -> Result<Source, FileError> {
    let file = File::open(path).map_err(|error| match error.kind() {
        ErrorKind::NotFound => {
            unusable(path, "it is missing; `outernet certs` makes the files that [tls] needs")
        }
        ErrorKind::PermissionDenied => unusable(path, how_to_permit(path)),
        _ => unusable(path, describe(&error)),
    })?;
    Source::read(&shown(path), file, ByteSize::mib(1))
}

fn how_to_permit(path: &Path) -> String {
    let id = Uid::effective();
    let user = User::from_uid(id).ok().flatten().map_or_else(|| id.to_string(), |user| user.name);
    // A file that cannot even be looked at is behind a closed folder.
    let closed = path.ancestors().find(|path| path.exists()).unwrap_or(Path::new("."));
    format!(
        "permission denied to user {user}; if that user runs the node, run `chown {user} {}` as root",
        shown(closed)
    )
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_nodes_files_are_given_clean_however_they_were_pasted() {
        let (home, node) = (tempfile::tempdir().unwrap(), Name::parse(b"A").unwrap());
        let folder = Folder(home.path().into());
        folder.complete(&[&node], 1).unwrap();
        let clean = folder.files_of(&node).unwrap();
        let both = format!("{}{}", clean[2].1, clean[1].1).replace('\n', "\r\n\r\n");
        for path in [folder.certificate(&node), folder.key(&node)] {
            std::fs::write(path, &both).unwrap();
        }
        assert_eq!(folder.files_of(&node).unwrap(), clean);
    }

    #[test]
    fn every_name_has_a_subject_of_its_own() {
        let subject = |name: &str| subject_name(&Name::parse(name.as_bytes()).unwrap());
        for (name, label) in
            [("RED", "RED"), ("7", "7"), ("a-b_", "a-b_"), ("a-", "a.1"), ("7-_--", "7-_.2")]
        {
            assert_eq!(subject(name).to_str(), format!("{label}.outernet"));
        }
        let mut names = vec![String::from("1")];
        for shorter in 0..121 {
            names.extend(['1', '-', '_'].map(|last| format!("{}{last}", names[shorter])));
        }
        names.extend(["1", "-", "_"].map(|rest| format!("1{}", rest.repeat(Name::LONGEST - 1))));
        let subjects: foldhash::HashSet<_> = names.iter().map(|name| subject(name)).collect();
        assert_eq!(subjects.len(), names.len());
    }
}
