//! The encodings that rcgen lacks for working with an authority that another tool made.

use rcgen::{KeyPair, SigningKey};
use rustls::pki_types::{PrivateKeyDer, alg_id};
use x509_parser::asn1_rs::{Any, BitString, FromDer, OctetString, Sequence, ToDer};

/// rcgen on ring reads only PKCS#8, which is a SEC1 or PKCS#1 key beside the name of its algorithm.
pub(super) fn key_pair(key: &PrivateKeyDer<'_>) -> Option<KeyPair> {
    const VERSION_0: &[u8] = &[2, 1, 0];
    let algorithms = match key {
        PrivateKeyDer::Sec1(_) => &[alg_id::ECDSA_P256, alg_id::ECDSA_P384][..],
        PrivateKeyDer::Pkcs1(_) => &[alg_id::RSA_ENCRYPTION],
        _ => return KeyPair::try_from(key).ok(),
    };
    let inner = OctetString::new(key.secret_der()).to_der_vec().ok()?;
    algorithms.iter().find_map(|algorithm| {
        let pkcs8 = sequence(&[VERSION_0, &sequence(&[algorithm.as_ref()])?, &inner])?;
        KeyPair::try_from(&PrivateKeyDer::Pkcs8(pkcs8.into())).ok()
    })
}

/// `certificate` with these very bytes as its issuer, and signed again by `key`.
///
/// Verifiers compare names byte for byte, and rcgen cannot write one that has two parts of a kind.
pub(super) fn with_issuer(certificate: &[u8], issuer: &[u8], key: &KeyPair) -> Option<Vec<u8>> {
    /// After the version, the serial number and the algorithm (RFC 5280, 4.1).
    const ISSUER: usize = 3;
    let [body, algorithm, _signature] = fields(certificate)?[..] else { return None };
    let mut body = fields(body)?;
    *body.get_mut(ISSUER)? = issuer;
    let body = sequence(&body)?;
    let signature = BitString::new(0, &key.sign(&body).ok()?).to_der_vec().ok()?;
    sequence(&[&body, algorithm, &signature])
}

fn sequence(fields: &[&[u8]]) -> Option<Vec<u8>> {
    Sequence::new(fields.concat().into()).to_der_vec().ok()
}

/// The fields of a sequence, each with its tag and length.
fn fields(sequence: &[u8]) -> Option<Vec<&[u8]>> {
    let (mut rest, mut fields) = (Any::from_der(sequence).ok()?.1.data, Vec::new());
    while !rest.is_empty() {
        let (after, _) = Any::from_der(rest).ok()?;
        fields.push(&rest[..rest.len() - after.len()]);
        rest = after;
    }
    Some(fields)
}
