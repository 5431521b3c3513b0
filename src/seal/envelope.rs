//! An envelope: messages that are signed by their origin and encrypted to their destination.
//!
//! After a line with its version, all of it is encrypted: the signature, the length of the
//! manifest, the manifest, and the bodies. All of this blocks.

use std::io::{self, BufRead, ErrorKind, Read, Write};

use crate::{
    identity::{Decrypter, Encrypter, SecretKey, is_signed_by},
    protocol::{Item, Manifest, Name, PublicKey, from_postcard, to_postcard},
};

/// It is signed too, so that no other signature of a node can pass for an envelope's.
const FIRST_LINE: &[u8] = b"outernet envelope 1\n";

/// Why an envelope is not opened.
#[derive(Debug, thiserror::Error)]
pub(crate) enum EnvelopeError {
    #[error("{0}")]
    Bad(String),
    /// The view that would have it may be on its way.
    #[error("its origin is no member here")]
    Stranger,
    #[error(transparent)]
    Disk(io::Error),
}

impl From<io::Error> for EnvelopeError {
    fn from(error: io::Error) -> Self {
        match error.kind() {
            ErrorKind::InvalidData => Self::Bad(error.to_string()),
            ErrorKind::UnexpectedEof => bad("it is cut short"),
            _ => Self::Disk(error),
        }
    }
}

fn bad(why: &str) -> EnvelopeError {
    EnvelopeError::Bad(why.into())
}

/// `bodies` are those of the manifest's items.
pub(crate) fn seal_envelope(
    manifest: &Manifest,
    own: &SecretKey,
    bodies: impl IntoIterator<Item = io::Result<impl Read>>,
    mut output: impl Write,
) -> io::Result<()> {
    let list = to_postcard(manifest);
    let signature = own.sign(&[FIRST_LINE, &list].concat());
    output.write_all(FIRST_LINE)?;
    let mut inside = Encrypter::new(PublicKey(manifest.recipient), FIRST_LINE, output)?;
    for part in [&signature[..], &(list.len() as u32).to_be_bytes(), &list] {
        inside.append(part)?;
    }
    for body in bodies {
        inside.append(body?)?;
    }
    inside.finish()
}

/// Gives the manifest and the bodies of an envelope, once all of it is known to be as its origin
/// has signed it. `keep` reads one body to its end, and gives its hash too.
pub(crate) fn open_envelope<B>(
    mut input: impl Read,
    own: &SecretKey,
    key_of: impl Fn(&Name) -> Option<PublicKey>,
    mut keep: impl FnMut(&Item, &mut dyn BufRead) -> io::Result<(B, blake3::Hash)>,
) -> Result<(Manifest, Vec<B>), EnvelopeError> {
    if read_array::<{ FIRST_LINE.len() }>(&mut input)? != FIRST_LINE {
        return Err(bad("it is damaged, or of a later version"));
    }
    let mut inside = Decrypter::new(own, FIRST_LINE, input)?;
    let signature = read_array::<64>(&mut inside)?;
    let length = u64::from(u32::from_be_bytes(read_array(&mut inside)?));
    let mut signed = FIRST_LINE.to_vec();
    (&mut inside).take(length.min(Manifest::LARGEST)).read_to_end(&mut signed)?;

    let manifest = from_postcard(&signed[FIRST_LINE.len()..]).filter(Manifest::is_sound);
    let manifest = manifest.ok_or_else(|| bad("its manifest cannot be read"))?;
    let origin = key_of(&manifest.origin.node).ok_or(EnvelopeError::Stranger)?;
    if !is_signed_by(origin, &signed, &signature) || manifest.recipient != own.public().0 {
        return Err(bad("its origin has not signed it for this node"));
    }

    let mut bodies = Vec::with_capacity(manifest.items.len());
    for item in &manifest.items {
        let mut bytes = (&mut inside).take(item.size);
        let (body, hash) = keep(item, &mut bytes)?;
        if bytes.limit() > 0 || hash != item.hash {
            return Err(bad("a body is not what its origin has signed"));
        }
        bodies.push(body);
    }
    if !inside.fill_buf()?.is_empty() {
        return Err(bad("it has more than its manifest lists"));
    }
    Ok((manifest, bodies))
}

fn read_array<const LENGTH: usize>(input: &mut impl Read) -> io::Result<[u8; LENGTH]> {
    let mut bytes = [0; LENGTH];
    input.read_exact(&mut bytes)?;
    Ok(bytes)
}

/// Checks that `input` opens as nothing but what its origin has signed: as it is, and as the
/// plain text that anybody could encrypt to a member.
#[cfg(any(test, fuzzing))]
pub(crate) fn exercise_envelope(input: &[u8]) {
    let [origin, end] = [1, 2].map(|seed| SecretKey::from_seed([seed; 32]));
    let open = |envelope: &[u8]| {
        let keep = |_: &Item, body: &mut dyn BufRead| {
            let mut hasher = blake3::Hasher::new();
            Ok((io::copy(body, &mut hasher)?, hasher.finalize()))
        };
        open_envelope(envelope, &end, |_| Some(origin.public()), keep)
    };
    let encrypt = |plain: &[u8]| {
        let mut envelope = FIRST_LINE.to_vec();
        let mut inside = Encrypter::new(end.public(), FIRST_LINE, &mut envelope).unwrap();
        inside.append(plain).unwrap();
        inside.finish().unwrap();
        envelope
    };
    assert!(open(input).is_err() && open(&encrypt(input)).is_err());

    // A member can sign anything, and what opens must still keep to its manifest.
    let Ok((manifest, bodies)) = postcard::take_from_bytes::<Manifest>(input) else { return };
    let manifest = Manifest { recipient: end.public().0, ..manifest };
    let mut envelope = Vec::new();
    seal_envelope(&manifest, &origin, [Ok(bodies)], &mut envelope).unwrap();
    if let Ok((opened, sizes)) = open(&envelope) {
        assert!(opened == manifest && opened.is_sound());
        assert_eq!(sizes.iter().sum::<u64>(), bodies.len() as u64);
    }
}

#[cfg(test)]
pub(crate) mod tests {
    use super::*;
    use crate::protocol::{MessageKind, Origin};

    fn key(seed: u8) -> SecretKey {
        SecretKey::from_seed([seed; 32])
    }

    pub(crate) fn manifest_for(body: &[u8]) -> Manifest {
        let item = Item {
            attempt: 1,
            id: b"id".into(),
            name: Some(b"name".into()),
            expires: 9,
            size: body.len() as u64,
            hash: blake3::hash(body).into(),
        };
        Manifest {
            recipient: key(2).public().0,
            origin: Origin::parse("A").unwrap(),
            destination: "B/files".into(),
            kind: MessageKind::Message,
            time: 5,
            after_view: 3,
            items: vec![item],
        }
    }

    fn sealed(manifest: &Manifest, signer: u8, body: &[u8]) -> Vec<u8> {
        let mut envelope = Vec::new();
        seal_envelope(manifest, &key(signer), [Ok(body)], &mut envelope).unwrap();
        envelope
    }

    /// At the node with the key `own`, which knows the key 1 as A's.
    fn opened(envelope: &[u8], own: u8) -> Result<(Manifest, Vec<Vec<u8>>), String> {
        let keep = |_: &Item, input: &mut dyn BufRead| {
            let mut body = Vec::new();
            input.read_to_end(&mut body)?;
            let hash = blake3::hash(&body);
            Ok((body, hash))
        };
        let key_of = |name: &Name| (name.as_str() == "A").then(|| key(1).public());
        open_envelope(envelope, &key(own), key_of, keep).map_err(|error| error.to_string())
    }

    #[test]
    fn no_envelope_opens_that_is_cut_or_changed_at_any_byte() {
        let envelope = sealed(&manifest_for(b"body"), 1, b"body");
        assert_eq!(opened(&envelope, 2), Ok((manifest_for(b"body"), vec![b"body".into()])));
        for at in 0..envelope.len() {
            let mut changed = envelope.clone();
            changed[at] ^= 1;
            assert!(opened(&changed, 2).is_err() && opened(&envelope[..at], 2).is_err(), "{at}");
        }
    }

    #[test]
    fn a_member_cannot_seal_what_another_has_not_signed() {
        let manifest = manifest_for(b"body");
        let stranger = Manifest { origin: Origin::parse("C").unwrap(), ..manifest.clone() };
        for (envelope, cause) in [
            (sealed(&manifest, 3, b"body"), "has not signed it"),
            (sealed(&stranger, 3, b"body"), "no member"),
            (sealed(&manifest, 1, b"evil"), "a body is not"),
            (sealed(&manifest, 1, b"bod"), "a body is not"),
            (sealed(&manifest, 1, b"body+"), "more than its manifest"),
        ] {
            let error = opened(&envelope, 2).unwrap_err();
            assert!(error.contains(cause), "{error}");
        }
    }

    #[test]
    fn a_recipient_cannot_pass_an_envelope_on_as_its_origins() {
        let envelope = sealed(&manifest_for(b"body"), 1, b"body");
        let plain = Decrypter::new(&key(2), FIRST_LINE, &envelope[FIRST_LINE.len()..]).unwrap();
        let mut passed_on = FIRST_LINE.to_vec();
        let mut inside = Encrypter::new(key(3).public(), FIRST_LINE, &mut passed_on).unwrap();
        inside.append(plain).unwrap();
        inside.finish().unwrap();
        assert!(opened(&passed_on, 3).unwrap_err().contains("not signed it for this node"));
    }

    /// Relays hold envelopes across an upgrade.
    #[test]
    fn an_envelope_of_version_1_opens() {
        let envelope = include_bytes!("../../tests/data/envelope-1");
        assert_eq!(opened(envelope, 2), Ok((manifest_for(b"body"), vec![b"body".into()])));
    }
}
