//! An application in the file: a word, or a table with one kind and its options.

use std::{fmt, path::PathBuf};

use serde::{
    Deserialize, Deserializer,
    de::{self, Error as _, IgnoredAny, MapAccess, Visitor},
};
use toml::Spanned;

use super::file::Sender;
use crate::{protocol::Endpoint, routing::Reach, text::quoted};

const FORMS: &str = r#""print", "discard", { inbox = "DIR" }, { exec = ["PROGRAM", "ARG"] }, { folder = "DIR" }, { reach = ["RANGE"] } or { tcp = "HOST:PORT" }"#;

#[derive(Clone, PartialEq)]
pub(super) struct AppFile {
    pub(super) kind: Kind,
    pub(super) answer: bool,
    pub(super) keep_names: bool,
    pub(super) writable: bool,
    pub(super) from: Option<Vec<Spanned<Sender>>>,
}

#[derive(Clone, PartialEq)]
pub(super) enum Kind {
    Print,
    Discard,
    Inbox(PathBuf),
    Exec(Vec<String>),
    Tcp(Endpoint),
    Folder(PathBuf),
    Exit(Reach),
}

/// Read by hand, because a derived enum says only that it "wanted exactly 1 element".
impl<'de> Deserialize<'de> for AppFile {
    fn deserialize<D: Deserializer<'de>>(value: D) -> Result<Self, D::Error> {
        value.deserialize_any(Forms)
    }
}

struct Forms;

impl<'de> Visitor<'de> for Forms {
    type Value = AppFile;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(FORMS)
    }

    fn visit_str<E: de::Error>(self, word: &str) -> Result<AppFile, E> {
        let kind = match word {
            "print" => Kind::Print,
            "discard" => Kind::Discard,
            _ => {
                return Err(E::custom(format_args!("{} is no `app`: write {FORMS}", quoted(word))));
            }
        };
        Ok(AppFile { kind, answer: false, keep_names: false, writable: false, from: None })
    }

    fn visit_map<A: MapAccess<'de>>(self, mut table: A) -> Result<AppFile, A::Error> {
        let (mut found, mut answer, mut from) = (None::<(Key, Kind)>, false, None);
        let (mut keep_names, mut writable) = (false, false);
        let mut ports = None;
        while let Some(key) = table.next_key::<Key>()? {
            let kind = match key {
                Key::Inbox => Kind::Inbox(table.next_value()?),
                Key::Exec => Kind::Exec(table.next_value()?),
                Key::Tcp => Kind::Tcp(table.next_value()?),
                Key::Folder => Kind::Folder(table.next_value()?),
                Key::Reach => Kind::Exit(Reach { ranges: table.next_value()?, ports: None }),
                Key::Ports => {
                    ports = Some(table.next_value()?);
                    continue;
                }
                Key::Print => table.next_value::<Nothing>().map(|_| Kind::Print)?,
                Key::Discard => table.next_value::<Nothing>().map(|_| Kind::Discard)?,
                Key::Answer => {
                    answer = table.next_value()?;
                    continue;
                }
                Key::KeepNames => {
                    keep_names = table.next_value()?;
                    continue;
                }
                Key::Writable => {
                    writable = table.next_value()?;
                    continue;
                }
                Key::From => {
                    from = Some(table.next_value()?);
                    continue;
                }
            };
            if let Some((first, _)) = found.replace((key, kind)) {
                let both = format!("`{first:?}` and `{key:?}`").to_lowercase();
                return Err(A::Error::custom(format_args!(
                    "a node has one `app`, and this has {both}; name more as `apps.NAME`"
                )));
            }
        }
        match &mut found {
            Some((_, Kind::Exit(reach))) => reach.ports = ports,
            Some(_) if ports.is_some() => {
                return Err(A::Error::custom("only an exit, which has `reach`, takes `ports`"));
            }
            _ => {}
        }
        match found {
            None => Err(A::Error::custom(format_args!("`app` is empty: write {FORMS}"))),
            Some((_, kind)) if answer && !matches!(kind, Kind::Exec(_)) => {
                Err(A::Error::custom("only `exec` has output, so only it takes `answer`"))
            }
            Some((_, kind)) if keep_names && !matches!(kind, Kind::Inbox(_)) => {
                Err(A::Error::custom("only `inbox` makes files, so only it takes `keep_names`"))
            }
            Some((_, kind)) if writable && !matches!(kind, Kind::Folder(_)) => {
                Err(A::Error::custom("only `folder` takes pushes, so only it takes `writable`"))
            }
            Some((_, kind)) => Ok(AppFile { kind, answer, keep_names, writable, from }),
        }
    }
}

#[derive(Clone, Copy, Debug, Deserialize)]
#[serde(field_identifier, rename_all = "snake_case")]
enum Key {
    Inbox,
    Exec,
    Tcp,
    Print,
    Discard,
    Answer,
    From,
    KeepNames,
    Folder,
    Writable,
    Reach,
    Ports,
}

/// The `{}` or `[]` of `{ print = {} }`.
#[derive(Deserialize)]
#[serde(
    untagged,
    deny_unknown_fields,
    expecting = "this takes no value: write app = \"print\" or app = \"discard\""
)]
enum Nothing {
    Table {},
    List([IgnoredAny; 0]),
}
