//! A node's `app`: a word, or a table with one key.

use std::{fmt, path::PathBuf};

use serde::{
    Deserialize, Deserializer,
    de::{self, Error as _, IgnoredAny, MapAccess, Visitor},
};

use crate::text::quoted;

const FORMS: &str = r#""print", "discard", { inbox = "DIR" } or { exec = ["PROGRAM", "ARG"] }"#;

pub(super) enum AppFile {
    Print,
    Discard,
    Inbox(PathBuf),
    Exec(Vec<String>),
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
        match word {
            "print" => Ok(AppFile::Print),
            "discard" => Ok(AppFile::Discard),
            _ => Err(E::custom(format_args!("{} is no `app`: write {FORMS}", quoted(word)))),
        }
    }

    fn visit_map<A: MapAccess<'de>>(self, mut table: A) -> Result<AppFile, A::Error> {
        let mut found: Option<(Key, AppFile)> = None;
        while let Some(key) = table.next_key::<Key>()? {
            let app = match key {
                Key::Inbox => AppFile::Inbox(table.next_value()?),
                Key::Exec => AppFile::Exec(table.next_value()?),
                Key::Print => table.next_value::<Nothing>().map(|_| AppFile::Print)?,
                Key::Discard => table.next_value::<Nothing>().map(|_| AppFile::Discard)?,
            };
            if let Some((first, _)) = found.replace((key, app)) {
                let both = format!("`{first:?}` and `{key:?}`").to_lowercase();
                return Err(A::Error::custom(format_args!(
                    "a node has one `app`, and this has {both}"
                )));
            }
        }
        let empty = || A::Error::custom(format_args!("`app` is empty: write {FORMS}"));
        found.map(|(_, app)| app).ok_or_else(empty)
    }
}

#[derive(Clone, Copy, Debug, Deserialize)]
#[serde(field_identifier, rename_all = "lowercase")]
enum Key {
    Inbox,
    Exec,
    Print,
    Discard,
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
