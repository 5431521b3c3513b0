//! The rules and random cases of the message routing statement, in its fixed columns.

use std::collections::BTreeSet;

use fastrand::Rng;

use super::{Shrink, pick, program::Scenario, removals, replacements};
use crate::replay::Format;

/// An MTA's name, and the four values of an address.
type Row = [String; 5];

#[derive(Clone)]
pub(super) struct Case {
    mtas: Vec<(String, Vec<Row>)>,
    messages: Vec<Row>,
}

impl Case {
    /// Each MTA is its name and a colon, and rows are parted by commas.
    fn of(mtas: &[&str], messages: &str) -> Self {
        let row = |row: &str| {
            row.split_whitespace().map(String::from).collect::<Vec<_>>().try_into().ok()
        };
        let rows = |rows: &str| rows.split(',').filter_map(row).collect();
        let mtas = mtas
            .iter()
            .filter_map(|mta| mta.split_once(':'))
            .map(|(name, entries)| (name.into(), rows(entries)));
        Self { mtas: mtas.collect(), messages: rows(messages) }
    }

    /// With only these `mtas`, and no row that names another.
    fn among(&self, mut mtas: Vec<(String, Vec<Row>)>) -> Option<Self> {
        let (names, mut messages): (BTreeSet<_>, _) =
            (mtas.iter().map(|mta| mta.0.clone()).collect(), self.messages.clone());
        let tables = mtas.iter_mut().map(|mta| &mut mta.1);
        tables.chain([&mut messages]).for_each(|rows| rows.retain(|row| names.contains(&row[0])));
        (!messages.is_empty()).then_some(Self { mtas, messages })
    }
}

impl Shrink for Case {
    fn smaller(&self) -> impl Iterator<Item = Self> {
        let fewer_entries = replacements(&self.mtas, |(name, rows)| {
            removals(rows, 0).map(|rows| (name.clone(), rows))
        });
        let fewer_messages =
            removals(&self.messages, 1).map(|messages| Self { messages, mtas: self.mtas.clone() });
        fewer_messages
            .chain(removals(&self.mtas, 1).chain(fewer_entries).filter_map(|mtas| self.among(mtas)))
    }
}

impl Scenario for Case {
    const FORMAT: Format = Format::Mta;

    fn rules() -> Vec<(&'static str, Vec<Self>)> {
        const MESSAGE: &str = "A US AIR UT UTSA";
        let one = |mtas: &[&str], messages: &str| vec![Self::of(mtas, messages)];
        let names = ["A", "B", "C", "D", "E", "F", "G", "H", "I", "JJJJJJJJJJ", "JJJJJJJJJJ"];
        let chain: Vec<_> =
            names.windows(2).map(|pair| format!("{}: {} * * * *", pair[0], pair[1])).collect();
        vec![
            ("an entry that names its own MTA delivers", one(&["A: A US AIR UT UTSA"], MESSAGE)),
            (
                "a message goes on to the next MTA",
                one(&["A: B US AIR UT UTSA", "B: B US AIR UT UTSA"], MESSAGE),
            ),
            ("an MTA with no entry cannot route", one(&["A: B US AIR UT UTSA", "B:"], MESSAGE)),
            (
                "all four values must match",
                one(
                    &["A: A US AIR UT UTSA"],
                    "A FR AIR UT UTSA, A US BUS UT UTSA, A US AIR UH UTSA, A US AIR UT UTD",
                ),
            ),
            (
                "a value must match whole",
                one(&["A: A US AIR UT UTSA"], "A US AIR UT UT, A US AIR UTSA UTSA"),
            ),
            (
                "a star matches any value",
                one(
                    &["A: A * AIR UT O, A US * UH O, A US BUS * O, A US SHIP UT *"],
                    "A FR AIR UT O, A US X UH O, A US BUS X O, A US SHIP UT X",
                ),
            ),
            (
                "the first entry that matches wins",
                one(&["A: B * * * *, A US AIR UT UTSA", "B: B * * * *"], MESSAGE),
            ),
            (
                "a loop is reported by the first MTA to see the message twice",
                one(&["A: B * * * *", "B: A * * * *"], MESSAGE),
            ),
            (
                "that need not be where the message started",
                one(&["A: B * * * *", "B: C * * * *", "C: B * * * *"], MESSAGE),
            ),
            (
                "each message starts afresh",
                one(
                    &["A: B * * * *", "B: B * * * *"],
                    "A US AIR UT O, A US AIR UT O, B US AIR UT O",
                ),
            ),
            (
                "a path may pass ten MTAs, and a name fill its field",
                one(&chain.iter().map(String::as_str).collect::<Vec<_>>(), MESSAGE),
            ),
            (
                "each scenario has its number, its own tables and a blank line after it",
                vec![Self::of(&["A: A * * * *"], MESSAGE), Self::of(&["A:"], MESSAGE)],
            ),
        ]
    }

    fn random(random: &mut Rng) -> Self {
        let word = |random: &mut Rng| {
            (0..pick(&[1, 2, 4, 10], random)).map(|_| random.uppercase()).collect::<String>()
        };
        let mut names: Vec<_> = (0..random.usize(1..=10))
            .map(|_| word(random))
            .collect::<BTreeSet<_>>()
            .into_iter()
            .collect();
        random.shuffle(&mut names);
        let values =
            [(); 4].map(|()| [word(random), word(random), "*".into(), "*".into(), "*".into()]);
        let row = |random: &mut Rng, among: usize| {
            let [c, a, p, o] = values.each_ref().map(|values| pick(&values[..among], random));
            [pick(&names, random), c, a, p, o]
        };
        let mtas = names
            .iter()
            .map(|name| (name.clone(), (0..random.usize(..=9)).map(|_| row(random, 5)).collect()))
            .collect();
        Self { mtas, messages: (0..random.usize(1..15)).map(|_| row(random, 2)).collect() }
    }

    fn write_file(cases: &[Self]) -> String {
        let rows = |rows: &[Row]| {
            rows.iter()
                .map(|[mta, c, a, p, o]| format!("{mta:14}{c:15}{a:15}{p:15}{o}\n"))
                .collect::<String>()
        };
        let case = |Self { mtas, messages }: &Self| {
            let tables: String = mtas
                .iter()
                .map(|(name, entries)| format!("{name:11}{}\n{}", entries.len(), rows(entries)))
                .collect();
            format!("{}\n{tables}{}\n{}", mtas.len(), messages.len(), rows(messages))
        };
        cases.iter().map(case).collect()
    }
}
