//! A replay as a sequence diagram: a lifeline for each party, and an arrow for each line sent.

use super::svg::{FAINT, Frame, INK, Point, Svg, TINT, width_of};
use crate::{
    protocol::Code,
    text::{counted, printable},
};

const MOST_ROWS: usize = 120;
const MOST_LIFELINES: usize = 12;
const LONGEST_LABEL: usize = 64;

/// The gaps grow for their labels until the drawing is about so wide.
const PAGE: f64 = 720.0;

const ROW: f64 = 28.0;
const TOP: f64 = 62.0;
const MARGIN: f64 = 16.0;

#[derive(Default)]
pub(crate) struct Sequence {
    /// In the order of their first arrows.
    lifelines: Vec<Lifeline>,
    rows: Vec<Row>,
    arrows_left_out: usize,
}

/// One party. They stand from left to right by rank, and then by name.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Lifeline {
    pub(crate) rank: usize,
    pub(crate) name: String,
}

enum Row {
    Heading(String),
    /// A line of the transcript.
    Note(String),
    /// `reply` is `None` for a command.
    Arrow {
        ends: [usize; 2],
        label: String,
        reply: Option<Code>,
    },
}

impl Sequence {
    fn has_room(&self) -> bool {
        self.arrows_left_out == 0 && self.rows.len() < MOST_ROWS
    }

    pub(crate) fn heading(&mut self, text: String) {
        if self.has_room() {
            self.rows.push(Row::Heading(text));
        }
    }

    pub(crate) fn note(&mut self, text: &[u8]) {
        if self.has_room() {
            self.rows.push(Row::Note(printable(text, LONGEST_LABEL)));
        }
    }

    /// Its number, unless it is new and there are too many.
    fn lifeline(&mut self, lifeline: Lifeline) -> Option<usize> {
        let known = self.lifelines.iter().position(|known| *known == lifeline);
        known.or_else(|| {
            (self.lifelines.len() < MOST_LIFELINES).then(|| {
                self.lifelines.push(lifeline);
                self.lifelines.len() - 1
            })
        })
    }

    pub(crate) fn arrow(
        &mut self,
        from: Lifeline,
        to: Lifeline,
        label: &[u8],
        reply: Option<Code>,
    ) {
        match self.has_room().then(|| self.lifeline(from).zip(self.lifeline(to))).flatten() {
            Some(ends) => self.rows.push(Row::Arrow {
                ends: ends.into(),
                label: printable(label, LONGEST_LABEL),
                reply,
            }),
            None => self.arrows_left_out += 1,
        }
    }

    fn sort_lifelines(&mut self) {
        let before = self.lifelines.clone();
        self.lifelines.sort();
        for row in &mut self.rows {
            if let Row::Arrow { ends, .. } = row {
                *ends =
                    ends.map(|end| self.lifelines.partition_point(|other| *other < before[end]));
            }
        }
    }

    pub(crate) fn svg(mut self) -> String {
        self.sort_lifelines();
        let names: Vec<_> =
            self.lifelines.iter().map(|lifeline| printable(lifeline.name.as_bytes(), 20)).collect();
        let columns = self.columns(&names);
        let note = (self.arrows_left_out > 0).then(|| {
            Row::Heading(format!(
                "Cut here, to stay readable: {} left out",
                counted(self.arrows_left_out, "more arrow")
            ))
        });
        let rows: Vec<_> = self.rows.iter().chain(&note).collect();
        let right =
            columns.last().zip(names.last()).map_or(0.0, |(x, name)| x + head_width(name) / 2.0);
        let texts = rows.iter().map(|row| {
            let (Row::Heading(text) | Row::Note(text) | Row::Arrow { label: text, .. }) = row;
            width_of(text) + 2.0 * MARGIN
        });
        let (width, bottom) = (texts.fold(right, f64::max) + MARGIN, TOP + ROW * rows.len() as f64);

        let mut svg = Svg::new(width, bottom + MARGIN, "Sequence diagram");
        for (name, &x) in names.iter().zip(&columns) {
            let centre = Point { x, y: MARGIN + 14.0 };
            svg.line(centre, Point { x, y: bottom }, "#cbd2d9", "");
            svg.frame(Frame { centre, width: head_width(name), height: 28.0 }, TINT, "");
            svg.text(centre, name, INK, r#"font-weight="bold""#);
        }
        for (row, number) in rows.into_iter().zip(0..) {
            let y = TOP + ROW * f64::from(number);
            match row {
                Row::Heading(text) => {
                    let centre = Point { x: width / 2.0, y: y + 4.0 };
                    svg.frame(
                        Frame { centre, width: width - MARGIN, height: 20.0 },
                        "#f5f7fa",
                        r#"stroke-opacity="0.3""#,
                    );
                    svg.text(centre, text, FAINT, "");
                }
                Row::Note(text) => {
                    let width = width_of(text) + MARGIN;
                    let centre = Point { x: MARGIN + width / 2.0, y: y + 2.0 };
                    svg.frame(Frame { centre, width, height: 20.0 }, "#fff7db", "");
                    svg.text(centre, text, INK, r#"font-weight="bold""#);
                }
                Row::Arrow { ends, label, reply } => {
                    draw_arrow(&mut svg, ends.map(|end| columns[end]), y, width, label, *reply)
                }
            }
        }
        svg.finish()
    }

    /// A label stands in the gap at its arrow's tail, or else reaches past the next lifelines.
    fn columns(&self, names: &[String]) -> Vec<f64> {
        let mut gaps: Vec<_> = names
            .windows(2)
            .map(|pair| (head_width(&pair[0]) + head_width(&pair[1])) / 2.0 + MARGIN)
            .collect();
        let widest = PAGE / gaps.len() as f64;
        for row in &self.rows {
            if let Row::Arrow { ends: [from, to], label, .. } = row
                && let Some(gap) = gaps.get_mut(if from <= to { *from } else { from - 1 })
            {
                *gap = gap.max(widest.min(width_of(label) + 24.0));
            }
        }
        let first = MARGIN + names.first().map_or(0.0, |name| head_width(name) / 2.0);
        let steps = [first].into_iter().chain(gaps).take(names.len());
        steps
            .scan(0.0, |x, gap| {
                *x += gap;
                Some(*x)
            })
            .collect()
    }
}

fn head_width(name: &str) -> f64 {
    width_of(name) + 20.0
}

fn draw_arrow(
    svg: &mut Svg,
    [from, to]: [f64; 2],
    y: f64,
    width: f64,
    label: &str,
    reply: Option<Code>,
) {
    let (colour, dashes) = match reply.map(Code::number) {
        None => (INK, ""),
        Some(..300) => ("#146c43", r#"stroke-dasharray="5 3""#),
        Some(_) => ("#b42318", r#"stroke-dasharray="5 3""#),
    };
    let (way, anchor) =
        if from <= to { (1.0, r#"text-anchor="start""#) } else { (-1.0, r#"text-anchor="end""#) };
    let (level, back) = (y + 12.0, -8.0 * way);
    let (start, room) = (from + 8.0 * way, width_of(label) + 8.0);
    let x = if from <= to { start.min(width - room) } else { start.max(room) };
    svg.text(Point { x, y: y + 1.0 }, label, colour, anchor);
    svg.line(Point { x: from, y: level }, Point { x: to, y: level }, colour, dashes);
    svg.add(format_args!(r#"<path d="M{to:.1} {level:.1}l{back} -4v8z" fill="{colour}"/>"#));
}
