//! The rules and random cases of the portal statement. As it promises, at most one row matches.

use fastrand::Rng;

use super::{Shrink, pick, program::Scenario, removals};
use crate::replay::Format;

/// A target, a mask and a next hop.
type Row = [u32; 3];

const DEFAULT: Row = [0, u32::MAX, 0xde0e_e846];

#[derive(Clone)]
pub(super) struct Case {
    /// The portal's address and mask.
    own: [u32; 2],
    rows: Vec<Row>,
    queries: Vec<u32>,
}

impl Shrink for Case {
    fn smaller(&self) -> impl Iterator<Item = Self> {
        let fewer_rows = removals(&self.rows, 1).map(|rows| Self { rows, ..self.clone() });
        removals(&self.queries, 1).map(|queries| Self { queries, ..self.clone() }).chain(fewer_rows)
    }
}

impl Scenario for Case {
    const FORMAT: Format = Format::Portal;

    fn rules() -> Vec<(&'static str, Vec<Self>)> {
        // 200.0.0.0/6, and 156.0.0.0/9 by way of 2.128.213.244.
        const OWN: [u32; 2] = [0xc800_0000, 0xfc00_0000];
        const ROW: Row = [0x9c00_0000, 0xff80_0000, 0x0280_d5f4];
        let case = |rows: &[Row], queries: &[u32]| Self {
            own: OWN,
            rows: rows.into(),
            queries: queries.into(),
        };
        let hundred: Vec<_> = (1..=100).map(|first| [first << 24, 0xff00_0000, first]).collect();
        vec![
            (
                "an address in the portal's own net is delivered directly",
                vec![case(&[ROW], &[0xc9e9_e9e9])],
            ),
            ("a row that matches gives its next hop", vec![case(&[ROW], &[0x9c00_0053])]),
            ("with no row that matches, the answer is null", vec![case(&[ROW], &[0x9c80_0053])]),
            (
                "the special row takes what no other does",
                vec![case(&[ROW, DEFAULT], &[0xe9e9_e9e9])],
            ),
            (
                "the special row comes last, wherever it stands",
                vec![case(&[DEFAULT, ROW], &[0x9c00_0053])],
            ),
            (
                "the portal's own net comes before any row",
                vec![case(&[[0xc900_0000, 0xff00_0000, 1], DEFAULT], &[0xc901_0203])],
            ),
            (
                "a mask may have any bits, in all four octets",
                vec![case(
                    &[[0x0a00_0701, 0xff00_ff0f, 0x0102_0304]],
                    &[0x0a63_07f1, 0x0a63_0801, 0x0a63_0702],
                )],
            ),
            ("a table may have 100 rows", vec![case(&hundred, &[0x6401_0203])]),
            (
                "each case has its own table",
                vec![
                    case(&[ROW, DEFAULT], &[1]),
                    case(&[[1 << 24, 0xff00_0000, 1]], &[0x9c00_0053]),
                ],
            ),
        ]
    }

    fn random(random: &mut Rng) -> Self {
        let mut firsts: Vec<u32> = (1..=254).collect();
        random.shuffle(&mut firsts);
        // Each row has a first octet of its own.
        let mut row = |first: &u32| {
            let mask =
                0xff00_0000 | pick(&[0, 0xff_0000, 0xf0_ff00, random.u32(..1 << 24)], random);
            [(first << 24 | random.u32(..1 << 24)) & mask, mask, random.u32(..)]
        };
        let mut rows: Vec<Row> = firsts[..12].iter().map(&mut row).collect();
        rows.truncate(random.usize(1..=12));
        let mask = pick(&[0xfc00_0000, 0xc000_0000, 0xffff_0000], random);
        let own = [(pick(&rows, random)[0] & mask).max(0x4000_0000), mask];
        let nets: Vec<_> = rows
            .iter()
            .map(|&[target, mask, _]| [target, mask])
            .chain([own, [0, 0], [0, 0]])
            .collect();
        if random.bool() {
            rows.insert(random.usize(..=rows.len()), [0, u32::MAX, random.u32(..)]);
        }
        let query = |random: &mut Rng| {
            let [target, mask] = pick(&nets, random);
            (target | (random.u32(..) & !mask)).max(1)
        };
        Self { own, rows, queries: (0..random.usize(1..15)).map(|_| query(random)).collect() }
    }

    fn write_file(cases: &[Self]) -> String {
        let line = |values: &[u32]| {
            let octets =
                values.iter().flat_map(|value| value.to_be_bytes()).map(|octet| octet.to_string());
            octets.collect::<Vec<_>>().join(" ") + "\n"
        };
        let case = |Self { own, rows, queries }: &Self| {
            let (table, asked): (String, String) =
                (rows.iter().map(|row| line(row)).collect(), queries.chunks(1).map(line).collect());
            format!("{}{}\n{table}{}\n{asked}", line(own), rows.len(), queries.len())
        };
        format!("{}\n{}", cases.len(), cases.iter().map(case).collect::<String>())
    }
}
