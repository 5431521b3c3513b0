//! X.400 addresses and patterns: country, administrative domain, private domain, organisation.

use std::{array, fmt, sync::Arc};

use crate::text::{is_control, quoted};

const LABELS: [[&str; 2]; 4] = [["C", "C"], ["A", "ADMD"], ["P", "PRMD"], ["O", "O"]];

/// The four values in the order of [`LABELS`]. One that was left out is empty.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct X400Address<'a>(pub(crate) [&'a str; 4]);

impl<'a> X400Address<'a> {
    /// Reads `C=US;A=AIR` or `/C=US/ADMD=AIR/`.
    pub(crate) fn parse(text: &'a str) -> Result<Self, String> {
        if text.chars().any(is_control) {
            return Err("an X.400 address cannot hold control characters".into());
        }
        let (fields, separator) = text.strip_prefix('/').map_or((text, ';'), |rest| (rest, '/'));
        let mut values = [None; 4];
        for field in fields.strip_suffix(separator).unwrap_or(fields).split(separator) {
            let (label, value) = field
                .split_once('=')
                .ok_or_else(|| format!("{} is not LABEL=value", quoted(field)))?;
            let index = LABELS
                .iter()
                .position(|names| names.iter().any(|name| name.eq_ignore_ascii_case(label)))
                .ok_or_else(|| {
                    format!("{} is no X.400 label: use C, A or ADMD, P or PRMD, O", quoted(label))
                })?;
            if values[index].replace(value).is_some() {
                return Err(format!("the label {} is given twice", quoted(label)));
            }
        }
        Ok(Self(values.map(Option::unwrap_or_default)))
    }
}

impl fmt::Display for X400Address<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        // Only the slash form can carry a value with a semicolon.
        let slashes = self.0.iter().any(|value| value.contains(';'));
        let (first, between) = if slashes { ("/", "/") } else { ("", ";") };
        for (index, ([label, _], value)) in LABELS.iter().zip(self.0).enumerate() {
            write!(f, "{}{label}={value}", if index == 0 { first } else { between })?;
        }
        Ok(())
    }
}

/// An address in which `None` stands for any value.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) struct X400Pattern(pub(super) Arc<[Option<Box<str>>; 4]>);

impl X400Pattern {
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
