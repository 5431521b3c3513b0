//! Writes `members.toml`, with a line for each member. The owner does that at every change.

use std::{collections::BTreeMap, fmt::Display};

use serde::Serialize;
use toml::ser::{Error, ValueSerializer};

use crate::network::Members;

impl Members {
    pub(super) fn to_toml(&self) -> Result<String, Error> {
        let Self { version, serial, removed, members, invitations } = self;
        let mut text = String::new();
        add_line(&mut text, "version", version)?;
        add_line(&mut text, "serial", serial)?;
        add_line(&mut text, "removed", removed)?;
        add_table(&mut text, "members", members)?;
        add_table(&mut text, "invitations", invitations)?;
        Ok(text)
    }
}

fn add_table(
    text: &mut String,
    name: &str,
    table: &BTreeMap<impl Display, impl Serialize>,
) -> Result<(), Error> {
    *text += &format!("\n[{name}]\n");
    table.iter().try_for_each(|(key, value)| add_line(text, key, value))
}

/// Neither a name nor a public key needs quotes.
fn add_line(text: &mut String, key: impl Display, value: &impl Serialize) -> Result<(), Error> {
    *text += &format!("{key} = ");
    value.serialize(ValueSerializer::new(text))?;
    text.push('\n');
    Ok(())
}
