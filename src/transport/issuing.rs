//! Making the certificates that a folder lacks.

use std::{
    fs::{self, Permissions},
    io::{self, Write},
    os::unix::fs::PermissionsExt,
    path::{Path, PathBuf},
    time::{Duration, SystemTime},
};

use rcgen::{
    BasicConstraints, CertificateParams, DistinguishedName, DnType, ExtendedKeyUsagePurpose, IsCa,
    Issuer, KeyPair, KeyUsagePurpose,
};

use super::certificates::{AUTHORITY, Folder, subject_name, unusable};
use crate::{
    protocol::Name,
    text::{FileError, describe},
};

const DAY: Duration = Duration::from_secs(24 * 3600);
const AUTHORITY_DAYS: u32 = 20 * 365;

impl Folder {
    /// Makes what `nodes` lack, and gives the new files. It overwrites nothing.
    pub(crate) fn complete(&self, nodes: &[&Name], days: u32) -> Result<Vec<PathBuf>, FileError> {
        fs::create_dir_all(&self.0).map_err(|error| unusable(&self.0, describe(&error)))?;
        let (certified, lacking): (Vec<&Name>, Vec<&Name>) =
            nodes.iter().partition(|node| self.certificate(node).exists());
        let mut made = Vec::new();
        if !self.authority_certificate().exists() {
            if let Some(node) = certified.first() {
                let why = format_args!(
                    "it is missing, and a new authority would not know {node}.crt; restore it, or remove every certificate"
                );
                return Err(unusable(&self.authority_certificate(), why));
            }
            let mut params = valid_for(AUTHORITY_DAYS, "Outernet authority", Vec::new());
            params.is_ca = IsCa::Ca(BasicConstraints::Constrained(0));
            params.key_usages = vec![KeyUsagePurpose::KeyCertSign];
            self.certify(AUTHORITY, &mut made, |key| params.self_signed(key))?;
        }
        if !lacking.is_empty() {
            let issuer = self.issuer()?;
            for node in lacking {
                let mut params =
                    valid_for(days, node.as_str(), vec![subject_name(node).to_str().into()]);
                params.key_usages = vec![KeyUsagePurpose::DigitalSignature];
                params.extended_key_usages =
                    vec![ExtendedKeyUsagePurpose::ServerAuth, ExtendedKeyUsagePurpose::ClientAuth];
                params.use_authority_key_identifier_extension = true;
                self.certify(node.as_str(), &mut made, |key| params.signed_by(key, &issuer))?;
            }
        }
        Ok(made)
    }

    fn issuer(&self) -> Result<Issuer<'static, KeyPair>, FileError> {
        let (certificate, key) = (self.authority_certificate(), self.key(AUTHORITY));
        if !key.exists() {
            return Err(unusable(
                &key,
                "it is missing; new certificates are made where the authority's key is",
            ));
        }
        Issuer::from_ca_cert_pem(&read_text(&certificate)?, read_key(&key)?)
            .map_err(|error| unusable(&certificate, error))
    }

    /// Writes `owner`'s certificate, for the key that it has or else for a new one.
    fn certify(
        &self,
        owner: &str,
        made: &mut Vec<PathBuf>,
        sign: impl FnOnce(&KeyPair) -> Result<rcgen::Certificate, rcgen::Error>,
    ) -> Result<(), FileError> {
        let (certificate, key) = (self.certificate(owner), self.key(owner));
        if !key.exists() {
            let new = KeyPair::generate().map_err(|error| unusable(&key, error))?;
            made.push(self.create(key.clone(), &new.serialize_pem(), 0o600)?);
        }
        let signed = sign(&read_key(&key)?).map_err(|error| unusable(&certificate, error))?;
        made.push(self.create(certificate, &signed.pem(), 0o644)?);
        Ok(())
    }

    fn create(&self, path: PathBuf, text: &str, mode: u32) -> Result<PathBuf, FileError> {
        let write = || -> io::Result<()> {
            let mut file = tempfile::Builder::new()
                .permissions(Permissions::from_mode(mode))
                .tempfile_in(&self.0)?;
            file.write_all(text.as_bytes())?;
            file.as_file().sync_all()?;
            Ok(file.persist_noclobber(&path).map(drop)?)
        };
        write().map_err(|error| unusable(&path, describe(&error)))?;
        Ok(path)
    }
}

fn valid_for(days: u32, common_name: &str, dns_names: Vec<String>) -> CertificateParams {
    let mut params = CertificateParams::new(dns_names).expect("a node's name is ASCII");
    params.distinguished_name = DistinguishedName::new();
    params.distinguished_name.push(DnType::CommonName, common_name);
    // From yesterday, for a neighbour whose clock is behind.
    params.not_before = (SystemTime::now() - DAY).into();
    params.not_after = (SystemTime::now() + DAY * days).into();
    params
}

fn read_text(path: &Path) -> Result<String, FileError> {
    Ok(String::from_utf8_lossy(Folder::read(path)?.bytes()).into())
}

fn read_key(path: &Path) -> Result<KeyPair, FileError> {
    KeyPair::from_pem(&read_text(path)?).map_err(|error| unusable(path, error))
}
