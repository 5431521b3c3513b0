//! An invitation, as the one word that its machine is given.

use std::{fmt, str::FromStr};

use data_encoding::BASE32_DNSSEC;

use crate::{
    identity::SecretKey,
    network::Relay,
    protocol::{Endpoint, Name, PublicKey},
    routing::short_name,
};

const START: &str = "outernet1_";

/// Stands for the address of a node that does not listen.
const NOWHERE: &str = "-";

/// After its start it is base32 of: the one-use seed, the owner's key, words, and a CRC-32.
#[derive(Clone, Debug)]
pub(crate) struct Token {
    pub(crate) key: SecretKey,
    pub(crate) owner_key: PublicKey,
    pub(crate) name: Name,
    pub(crate) owner: Name,
    /// For a `public` node: where it waits for the owner's dial.
    pub(crate) listen: Option<Endpoint>,
    /// Any of these leads to the owner.
    pub(crate) relays: Vec<Relay>,
}

impl Token {
    pub(crate) const MOST_RELAYS: usize = 8;
    pub(crate) const LONGEST: usize = 8192;

    fn from_fields(bytes: &[u8]) -> Option<Self> {
        let (seed, rest) = bytes.split_first_chunk()?;
        let (owner_key, rest) = rest.split_first_chunk()?;
        let words: Vec<_> = str::from_utf8(rest).ok()?.split(' ').collect();
        let [name, owner, listen, relays @ ..] = &words[..] else { return None };
        let relay = |word: &&str| {
            let (name, address) = word.split_once('=')?;
            Some(Relay { name: short_name(name).ok()?, address: address.parse().ok()? })
        };
        Some(Self {
            key: SecretKey::from_seed(*seed),
            owner_key: PublicKey(*owner_key),
            name: short_name(name).ok()?,
            owner: short_name(owner).ok()?,
            listen: if *listen == NOWHERE { None } else { Some(listen.parse().ok()?) },
            relays: relays.iter().take(Self::MOST_RELAYS).map(relay).collect::<Option<_>>()?,
        })
    }
}

impl fmt::Display for Token {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let listen = self.listen.as_ref().map_or(NOWHERE.into(), Endpoint::to_string);
        let mut words = format!("{} {} {listen}", self.name, self.owner);
        for Relay { name, address } in &self.relays {
            words += &format!(" {name}={address}");
        }
        let mut bytes = [&self.key.seed()[..], &self.owner_key.0, words.as_bytes()].concat();
        bytes.extend(crc32fast::hash(&bytes).to_be_bytes());
        write!(f, "{START}{}", BASE32_DNSSEC.encode_display(&bytes))
    }
}

impl FromStr for Token {
    /// It never quotes the text, which may be most of a secret.
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let text = text.trim();
        let Some(encoded) = text.strip_prefix(START).filter(|_| text.len() <= Self::LONGEST) else {
            return Err(
                "this is no token; one starts with outernet1_, and `outernet invite` prints it",
            );
        };
        if encoded.contains(char::is_whitespace) {
            return Err("the token has been wrapped or split; it is one word, on one line");
        }
        let bytes = BASE32_DNSSEC.decode(encoded.as_bytes()).unwrap_or_default();
        match bytes.split_last_chunk() {
            Some((fields, sum)) if crc32fast::hash(fields).to_be_bytes() == *sum => {
                Self::from_fields(fields).ok_or("the token is not of this version's form")
            }
            _ => Err("the token is truncated or mistyped, as its checksum shows; copy it again"),
        }
    }
}
