//! Names that Docker, Kubernetes, DNS and YAML all take, and none of them folds together.

use std::collections::HashSet;

/// With what Kubernetes adds to it, a name must fit a DNS label.
const LONGEST: usize = 36;

/// What YAML 1.1 reads as no text, and what already names a host or a network.
const RESERVED: [&str; 17] = [
    "y",
    "n",
    "yes",
    "no",
    "on",
    "off",
    "true",
    "false",
    "null",
    "inf",
    "nan",
    "infinity",
    "localhost",
    "default",
    "kubernetes",
    "host",
    "none",
];

/// The names that are taken in one namespace.
#[derive(Default)]
pub(super) struct Names(HashSet<String>);

impl Names {
    /// A new name that is as like `wanted` as it can be.
    pub(super) fn add(&mut self, wanted: &str) -> String {
        self.add_with_twin(wanted, "")
    }

    /// The same, and it takes that name with `suffix` too.
    pub(super) fn add_with_twin(&mut self, wanted: &str, suffix: &str) -> String {
        let base = wanted.to_ascii_lowercase().replace('_', "-");
        let is_odd = !base.starts_with(|c: char| c.is_ascii_lowercase())
            || RESERVED.contains(&base.trim_end_matches('-'));
        let base = if is_odd { format!("node-{base}") } else { base };
        let base = base[..base.len().min(LONGEST)].trim_end_matches('-');
        let mut names =
            (1..).map(|number| if number == 1 { base.into() } else { format!("{base}-{number}") });
        let is_free =
            |name: &String| !self.0.contains(name) && !self.0.contains(&format!("{name}{suffix}"));
        let name = names.find(is_free).unwrap_or_default();
        self.0.extend([name.clone(), format!("{name}{suffix}")]);
        name
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn names_that_would_fold_or_be_refused_are_mapped_apart() {
        let (mut names, long) = (Names::default(), "L".repeat(63));
        let wanted =
            ["A_b", "a-B", "a-b-2", "a-b--", "7", "NO", "no-", "localhost", &long, &long[1..]];
        let short = "l".repeat(LONGEST);
        let due = [
            "a-b",
            "a-b-2",
            "a-b-2-2",
            "a-b-3",
            "node-7",
            "node-no",
            "node-no-2",
            "node-localhost",
            &short,
            &format!("{short}-2"),
        ];
        assert_eq!(wanted.map(|name| names.add(name)), due);
    }
}
