//! Encrypting a stream of any length to a member's key, with HPKE (RFC 9180).
//!
//! The encapsulated key comes first, and then one HPKE message for each record. The last record is
//! the only short one. The member's Ed25519 key is mapped to X25519, as age and libsodium do it.

use std::io::{self, BufRead, ErrorKind, Read, Write};

use ed25519_dalek::{SigningKey, VerifyingKey};
#[cfg(not(test))]
use hpke::setup_sender;
use hpke::{
    Deserializable, OpModeR, OpModeS, Serializable,
    aead::{AeadCtxR, AeadCtxS, AeadTag, AesGcm128},
    kdf::HkdfSha256,
    kem::X25519HkdfSha256 as Kem,
    setup_receiver,
};

#[cfg(test)]
use self::tests::setup_sender;
use super::key::SecretKey;
use crate::{protocol::PublicKey, reading::fill};

const RECORD: usize = 256 * 1024;
const TAG: usize = 16;

/// All of it blocks.
pub(crate) struct Encrypter<W> {
    output: W,
    context: AeadCtxS<AesGcm128, HkdfSha256, Kem>,
    record: Vec<u8>,
    length: usize,
}

impl<W: Write> Encrypter<W> {
    /// The reader must give the same `info`.
    pub(crate) fn new(recipient: PublicKey, info: &[u8], mut output: W) -> io::Result<Self> {
        let unusable = || io::Error::other("the recipient's key cannot be encrypted to");
        let key = VerifyingKey::from_bytes(&recipient.0).map_err(|_| unusable())?;
        let key = Deserializable::from_bytes(key.to_montgomery().as_bytes());
        let setup = key.and_then(|key| setup_sender(&OpModeS::<Kem>::Base, &key, info));
        let (encapsulated, context) = setup.map_err(|_| unusable())?;
        output.write_all(&encapsulated.to_bytes())?;
        Ok(Self { output, context, record: vec![0; RECORD + TAG], length: 0 })
    }

    /// Takes all that `input` has.
    pub(crate) fn append(&mut self, mut input: impl Read) -> io::Result<()> {
        loop {
            self.length += fill(&mut input, &mut self.record[self.length..RECORD])?;
            if self.length < RECORD {
                return Ok(());
            }
            self.write_record()?;
        }
    }

    pub(crate) fn finish(mut self) -> io::Result<()> {
        self.write_record()
    }

    fn write_record(&mut self) -> io::Result<()> {
        let record = &mut self.record[..self.length + TAG];
        let (text, tag) = record.split_at_mut(self.length);
        let sealed = self.context.seal_inout_detached(text.into(), b"");
        sealed.map_err(|error| io::Error::other(error.to_string()))?.write_exact(tag);
        self.length = 0;
        self.output.write_all(record)
    }
}

/// Gives only bytes that were encrypted, in their order. Any other input is an error of the kind
/// `InvalidData`.
pub(crate) struct Decrypter<R> {
    input: R,
    context: AeadCtxR<AesGcm128, HkdfSha256, Kem>,
    record: Vec<u8>,
    position: usize,
    length: usize,
}

impl<R: Read> Decrypter<R> {
    pub(crate) fn new(own: &SecretKey, info: &[u8], mut input: R) -> io::Result<Self> {
        let mut encapsulated = [0; 32];
        let length = fill(&mut input, &mut encapsulated)?;
        let setup = || {
            let key = SigningKey::from_bytes(&own.seed()).to_scalar_bytes();
            let key = Deserializable::from_bytes(&key)?;
            let encapsulated = Deserializable::from_bytes(&encapsulated[..length])?;
            setup_receiver(&OpModeR::<Kem>::Base, &key, &encapsulated, info)
        };
        let context = setup().map_err(|_| undecryptable())?;
        let record = vec![0; RECORD + TAG];
        Ok(Self { input, context, record, position: RECORD, length: RECORD })
    }

    fn read_record(&mut self) -> io::Result<()> {
        let length = fill(&mut self.input, &mut self.record)?;
        let length = length.checked_sub(TAG).ok_or_else(undecryptable)?;
        let (text, tag) = self.record[..length + TAG].split_at_mut(length);
        let opened = AeadTag::from_bytes(tag)
            .and_then(|tag| self.context.open_inout_detached(text.into(), b"", &tag));
        opened.map_err(|_| undecryptable())?;
        self.position = 0;
        self.length = length;
        Ok(())
    }
}

impl<R: Read> BufRead for Decrypter<R> {
    fn fill_buf(&mut self) -> io::Result<&[u8]> {
        if self.position == RECORD {
            self.read_record()?;
        }
        Ok(&self.record[self.position..self.length])
    }

    fn consume(&mut self, amount: usize) {
        self.position += amount;
    }
}

impl<R: Read> Read for Decrypter<R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let length = self.fill_buf()?.read(buffer)?;
        self.consume(length);
        Ok(length)
    }
}

fn undecryptable() -> io::Error {
    io::Error::new(ErrorKind::InvalidData, "it is damaged, or for another key")
}

#[cfg(test)]
mod tests {
    use std::convert::Infallible;

    use hpke::{
        HpkeError,
        rand_core::{TryCryptoRng, TryRng},
    };

    use super::*;

    /// Follows the seed of a simulation, whose course depends on each byte that is escaped.
    struct Seeded;

    impl TryRng for Seeded {
        type Error = Infallible;

        fn try_next_u32(&mut self) -> Result<u32, Infallible> {
            Ok(fastrand::u32(..))
        }

        fn try_next_u64(&mut self) -> Result<u64, Infallible> {
            Ok(fastrand::u64(..))
        }

        fn try_fill_bytes(&mut self, bytes: &mut [u8]) -> Result<(), Infallible> {
            fastrand::fill(bytes);
            Ok(())
        }
    }

    impl TryCryptoRng for Seeded {}

    type Setup = (<Kem as hpke::Kem>::EncappedKey, AeadCtxS<AesGcm128, HkdfSha256, Kem>);

    pub(super) fn setup_sender(
        mode: &OpModeS<'_, Kem>,
        key: &<Kem as hpke::Kem>::PublicKey,
        info: &[u8],
    ) -> Result<Setup, HpkeError> {
        hpke::setup_sender_with_rng(mode, key, info, &mut Seeded)
    }

    #[test]
    fn a_stream_comes_back_only_whole_and_only_to_its_recipient() {
        let [own, other] = [1, 2].map(|seed| SecretKey::from_seed([seed; 32]));
        let read = |key, info: &[u8], input: &[u8]| {
            let mut plain = Vec::new();
            Decrypter::new(key, info, input)?.read_to_end(&mut plain).map(|_| plain)
        };
        for length in [0, 1, RECORD - 1, RECORD, RECORD + 1] {
            let plain = vec![7; length];
            let mut sealed = Vec::new();
            let mut encrypter = Encrypter::new(own.public(), b"info", &mut sealed).unwrap();
            encrypter.append(&plain[..]).unwrap();
            encrypter.finish().unwrap();
            assert!(read(&own, b"info", &sealed).unwrap() == plain);

            let without_last_record = &sealed[..sealed.len() - TAG - length % RECORD];
            for wrong in [
                read(&other, b"info", &sealed),
                read(&own, b"other", &sealed),
                read(&own, b"info", without_last_record),
                read(&own, b"info", &[&sealed[..], b"x"].concat()),
            ] {
                assert_eq!(wrong.unwrap_err().kind(), ErrorKind::InvalidData);
            }
        }
    }
}
