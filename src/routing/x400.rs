//! X.400 addresses as RFC 1685 writes them, and patterns for the four attributes that route them:
//! country, administrative domain, private domain and organisation.

use std::{array, fmt, iter, sync::Arc};

use crate::text::{is_control, quoted};

const LABELS: [[&str; 2]; 4] = [["C", "C"], ["A", "ADMD"], ["P", "PRMD"], ["O", "O"]];

/// The attributes that only the recipient reads: of a person, a unit or a terminal.
const CARRIED: [&str; 23] = [
    "G", "I", "S", "Q", "GQ", "CN", "PN", "OU", "OU1", "OU2", "OU3", "OU4", "X.121", "X121",
    "E.164", "ISDN", "PSAP", "N-ID", "UA-ID", "T-ID", "T-TY", "RFC-822", "DDA",
];

/// How the labels of postal and domain-defined attributes start.
const CARRIED_FAMILIES: [&str; 5] = ["PD-", "DDA:", "DDA.", "DD:", "DD."];

/// The four values in the order of [`LABELS`]. One that was left out is empty.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct X400Address<'a>(pub(crate) [&'a str; 4]);

impl<'a> X400Address<'a> {
    /// Reads `G=Ann; S=Test; A=AIR; C=US` or `/C=US/ADMD=AIR/`.
    pub(crate) fn parse(text: &'a str) -> Result<Self, String> {
        Self::read(text).map(|(address, _)| address)
    }

    /// Also gives the first label that takes no part in routing.
    fn read(text: &'a str) -> Result<(Self, Option<&'a str>), String> {
        let is_printable_ascii =
            text.bytes().fold(true, |all, byte| all & matches!(byte, b' '..=b'~'));
        if !is_printable_ascii && text.chars().any(is_control) {
            return Err("an X.400 address cannot hold control characters".into());
        }
        let prefaces = ["X.400:", "X400:"];
        let text = prefaces.iter().find_map(|preface| after(text, preface)).unwrap_or(text);
        let text = text.trim_ascii_start();
        let (fields, delimiter) = text.strip_prefix('/').map_or((text, b';'), |rest| (rest, b'/'));
        let (mut values, mut carried) = ([None; 4], None);
        for field in split(fields, delimiter) {
            let equals =
                find(field, b'=').ok_or_else(|| format!("{} is not LABEL=value", quoted(field)))?;
            let (label, value) = (field[..equals].trim_ascii(), &field[equals + 1..]);
            let is_label = |name: &&str| name.eq_ignore_ascii_case(label);
            let Some(index) = LABELS.iter().position(|names| names.iter().any(is_label)) else {
                let is_family = |start: &&str| after(label, start).is_some();
                if !CARRIED.iter().any(is_label) && !CARRIED_FAMILIES.iter().any(is_family) {
                    return Err(format!(
                        "{} is no X.400 label: use C, A or ADMD, P or PRMD, O",
                        quoted(label)
                    ));
                }
                carried.get_or_insert(label);
                continue;
            };
            if find(value, delimiter).is_some() {
                let delimiter = char::from(delimiter);
                return Err(format!("the value of {} has a doubled `{delimiter}`", quoted(label)));
            }
            // A single space is X.400's own value for "no administrative domain".
            let value = Some(value.trim_ascii()).filter(|rest| !rest.is_empty()).unwrap_or(value);
            if values[index].replace(value).is_some() {
                return Err(format!("the label {} is given twice", quoted(label)));
            }
        }
        Ok((Self(values.map(Option::unwrap_or_default)), carried))
    }
}

/// What follows `start`, which may be in any case.
fn after<'a>(text: &'a str, start: &str) -> Option<&'a str> {
    let (head, rest) = text.split_at_checked(start.len())?;
    head.eq_ignore_ascii_case(start).then_some(rest)
}

/// `str::find` takes longer to start than a field takes to read.
fn find(text: &str, ascii: u8) -> Option<usize> {
    text.bytes().position(|byte| byte == ascii)
}

/// A doubled delimiter belongs to its value, and one after the last field is optional.
fn split(text: &str, delimiter: u8) -> impl Iterator<Item = &str> {
    let mut rest = Some(text);
    iter::from_fn(move || {
        let (text, mut from) = (rest.take()?, 0);
        while let Some(end) = find(&text[from..], delimiter).map(|length| from + length) {
            if text.as_bytes().get(end + 1) != Some(&delimiter) {
                rest = Some(&text[end + 1..]).filter(|rest| !rest.trim_ascii().is_empty());
                return Some(&text[..end]);
            }
            from = end + 2;
        }
        Some(text)
    })
}

impl fmt::Display for X400Address<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        // Only the slash form can carry a value with a semicolon.
        let slashes = self.0.iter().any(|value| find(value, b';').is_some());
        let (first, between) = if slashes { ("/", "/") } else { ("", ";") };
        for (index, ([label, _], value)) in LABELS.iter().zip(self.0).enumerate() {
            let before = if index == 0 { first } else { between };
            [before, label, "=", value].into_iter().try_for_each(|part| f.write_str(part))?;
        }
        Ok(())
    }
}

/// An address in which `None` stands for any value.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) struct X400Pattern(pub(super) Arc<[Option<Box<str>>; 4]>);

impl X400Pattern {
    pub(super) fn parse(text: &str) -> Result<Self, String> {
        match X400Address::read(text)? {
            (address, None) => Ok(Self::new(address)),
            (_, Some(label)) => {
                Err(format!("a route matches only C, A, P and O, so leave out {}", quoted(label)))
            }
        }
    }

    pub(crate) fn new(address: X400Address<'_>) -> Self {
        Self(Arc::new(address.0.map(|value| (!matches!(value, "" | "*")).then(|| value.into()))))
    }

    pub(crate) fn matches(&self, address: X400Address<'_>) -> bool {
        let fits = |(wanted, value): (&Option<Box<str>>, &str)| {
            wanted.as_deref().is_none_or(|wanted| wanted == value)
        };
        self.0.iter().zip(address.0).all(fits)
    }

    /// The address that matches this pattern and no narrower one: `*` is an ordinary value in a
    /// destination, and no pattern can ask for it.
    pub(crate) fn example(&self) -> X400Address<'_> {
        X400Address(array::from_fn(|index| self.0[index].as_deref().unwrap_or("*")))
    }

    pub(crate) fn intersection(&self, other: &Self) -> Option<Self> {
        let agree = |(a, b): (&Option<_>, &Option<_>)| a.is_none() || b.is_none() || a == b;
        let narrower = |index: usize| self.0[index].as_ref().or(other.0[index].as_ref()).cloned();
        self.0.iter().zip(&*other.0).all(agree).then(|| Self(Arc::new(array::from_fn(narrower))))
    }
}

impl fmt::Display for X400Pattern {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.example().fmt(f)
    }
}
