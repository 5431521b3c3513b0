//! Making the certificates that a folder lacks.

use std::{
    fs::{self, Permissions},
    io::{self, Write},
    os::unix::fs::{MetadataExt, PermissionsExt, fchown},
    path::{Path, PathBuf},
    time::{Duration, SystemTime},
};

use rcgen::{
    BasicConstraints, CertificateParams, DistinguishedName, DnType, ExtendedKeyUsagePurpose, IsCa,
    Issuer, KeyIdMethod, KeyPair, KeyUsagePurpose, PKCS_ECDSA_P256_SHA256, PublicKeyData,
};
use rustix::process::geteuid;
use x509_parser::{extensions::ParsedExtension, parse_x509_certificate};

use super::{
    certificates::{AUTHORITY, Folder, UNSUPPORTED_KEY, subject_name, to_pem, unusable},
    der,
    expiry::unix_now,
    trust::Authorities,
};
use crate::{
    protocol::Name,
    text::{FileError, describe},
};

const DAY: Duration = Duration::from_secs(24 * 3600);
const AUTHORITY_DAYS: u32 = 20 * 365;

/// The authority whose key is at hand.
struct Signer {
    key: KeyPair,
    /// As its certificate encodes it.
    subject: Vec<u8>,
    key_identifier: Option<Vec<u8>>,
}

impl Signer {
    fn sign(&self, mut params: CertificateParams, key: &KeyPair) -> Result<String, rcgen::Error> {
        let mut issuer = CertificateParams::default();
        if let Some(identifier) = &self.key_identifier {
            issuer.key_identifier_method = KeyIdMethod::PreSpecified(identifier.clone());
            params.use_authority_key_identifier_extension = true;
        }
        let draft = params.signed_by(key, &Issuer::new(issuer, &self.key))?;
        let signed = der::with_issuer(draft.der(), &self.subject, &self.key);
        let signed = signed.ok_or(rcgen::Error::CouldNotParseCertificate)?;
        Ok(to_pem("CERTIFICATE", &signed))
    }
}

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
            self.certify(AUTHORITY, &mut made, |key| Ok(params.self_signed(key)?.pem()))?;
        }
        if !lacking.is_empty() {
            let signer = self.signer()?;
            for node in lacking {
                let mut params =
                    valid_for(days, node.as_str(), vec![subject_name(node).to_str().into()]);
                params.key_usages = vec![KeyUsagePurpose::DigitalSignature];
                params.extended_key_usages =
                    vec![ExtendedKeyUsagePurpose::ServerAuth, ExtendedKeyUsagePurpose::ClientAuth];
                self.certify(node.as_str(), &mut made, |key| signer.sign(params, key))?;
            }
        }
        Ok(made)
    }

    /// Of the authorities in the file, the one that the key fits and that lasts longest.
    fn signer(&self) -> Result<Signer, FileError> {
        let key_path = self.key(AUTHORITY);
        if matches!(key_path.try_exists(), Ok(false)) {
            return Err(unusable(
                &key_path,
                "it is missing; new certificates are made where the authority's key is",
            ));
        }
        let (key, authorities) = (read_key(&key_path)?, Authorities::load(self)?);
        let fitting = authorities.all.iter().filter_map(|authority| {
            let (_, parsed) = parse_x509_certificate(&authority.certificate).ok()?;
            let fits = *parsed.public_key().subject_public_key.data == *key.der_bytes();
            fits.then_some((authority.expiry, parsed))
        });
        let (expiry, authority) = fitting.max_by_key(|(expiry, _)| *expiry).ok_or_else(|| {
            unusable(&key_path, format_args!("it fits no certificate in {AUTHORITY}.crt"))
        })?;
        let now = unix_now();
        if expiry.has_passed(now) {
            let why = format!("the authority {}; roll over to a new one", expiry.describe(now));
            return Err(unusable(&self.authority_certificate(), why));
        }
        let key_identifier = authority.extensions().iter().find_map(|extension| {
            match extension.parsed_extension() {
                ParsedExtension::SubjectKeyIdentifier(identifier) => Some(identifier.0.to_vec()),
                _ => None,
            }
        });
        Ok(Signer { key, subject: authority.subject().as_raw().to_vec(), key_identifier })
    }

    /// Writes `owner`'s certificate, for the key that it has or else for a new one.
    fn certify(
        &self,
        owner: &str,
        made: &mut Vec<PathBuf>,
        sign: impl FnOnce(&KeyPair) -> Result<String, rcgen::Error>,
    ) -> Result<(), FileError> {
        let (certificate, key) = (self.certificate(owner), self.key(owner));
        if !key.exists() {
            // rcgen's default is P-384, which makes each handshake several times as costly.
            let new = KeyPair::generate_for(&PKCS_ECDSA_P256_SHA256)
                .map_err(|error| unusable(&key, error))?;
            made.push(self.create(key.clone(), &new.serialize_pem(), 0o600)?);
        }
        let signed = sign(&read_key(&key)?).map_err(|error| unusable(&certificate, error))?;
        made.push(self.create(certificate, &signed, 0o644)?);
        Ok(())
    }

    fn create(&self, path: PathBuf, text: &str, mode: u32) -> Result<PathBuf, FileError> {
        let write = || -> io::Result<()> {
            let mut file = tempfile::Builder::new()
                .permissions(Permissions::from_mode(mode))
                .tempfile_in(&self.0)?;
            // Root makes files for the user who owns the folder, but no node needs this one key.
            if geteuid().is_root() && path != self.key(AUTHORITY) {
                let folder = fs::metadata(&self.0)?;
                // Some file systems have no owners. A node that cannot read a file says what to do.
                _ = fchown(file.as_file(), Some(folder.uid()), Some(folder.gid()));
            }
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

fn read_key(path: &Path) -> Result<KeyPair, FileError> {
    der::key_pair(&Folder::read_key(path)?).ok_or_else(|| unusable(path, UNSUPPORTED_KEY))
}
