//! The few SVG elements that the drawings use. All text passes through [`Escaped`].

use std::fmt::{self, Display, Write};

/// The advance of one character of the 13px monospace font, rounded up.
pub(super) const CHARACTER: f64 = 8.0;

pub(super) const INK: &str = "#1f2933";
pub(super) const FAINT: &str = "#616e7c";
pub(super) const PAPER: &str = "#ffffff";
pub(super) const TINT: &str = "#e8f0fb";

/// Text that stays text inside an element or an attribute.
pub(crate) struct Escaped<'a>(pub(crate) &'a str);

impl Display for Escaped<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.chars().try_for_each(|c| match c {
            '<' | '>' | '&' | '"' | '\'' => write!(f, "&#{};", u32::from(c)),
            // XML has no way to hold these.
            '\0'..' ' | '\u{fffe}' | '\u{ffff}' => f.write_char(char::REPLACEMENT_CHARACTER),
            _ => f.write_char(c),
        })
    }
}

/// Beyond Latin script, a character may take two columns.
pub(super) fn width_of(text: &str) -> f64 {
    text.chars().map(|c| if c < '\u{250}' || c == '…' { CHARACTER } else { 2.0 * CHARACTER }).sum()
}

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(super) struct Point {
    pub(super) x: f64,
    pub(super) y: f64,
}

impl Point {
    pub(super) fn towards(self, other: Self, share: f64) -> Self {
        Self { x: self.x + (other.x - self.x) * share, y: self.y + (other.y - self.y) * share }
    }

    pub(super) fn distance_to(self, [from, to]: [Self; 2]) -> f64 {
        let along = (self.x - from.x) * (to.x - from.x) + (self.y - from.y) * (to.y - from.y);
        self.distance(from.towards(to, (along / from.distance(to).powi(2)).clamp(0.0, 1.0)))
    }

    pub(super) fn distance(self, other: Self) -> f64 {
        ((self.x - other.x).powi(2) + (self.y - other.y).powi(2)).sqrt()
    }
}

#[derive(Clone, Copy, Debug)]
pub(super) struct Frame {
    pub(super) centre: Point,
    pub(super) width: f64,
    pub(super) height: f64,
}

impl Frame {
    /// The least room between two frames.
    pub(super) const GAP: f64 = 2.0;

    pub(super) fn overlaps(&self, other: &Self) -> bool {
        (self.centre.x - other.centre.x).abs() < (self.width + other.width) / 2.0 + Self::GAP
            && (self.centre.y - other.centre.y).abs()
                < (self.height + other.height) / 2.0 + Self::GAP
    }
}

/// `style` parameters are attributes written by the caller, never someone's input.
pub(super) struct Svg(String);

impl Svg {
    pub(super) fn new(width: f64, height: f64, title: &str) -> Self {
        let mut svg = Self(String::new());
        svg.add(format_args!(
            "<svg xmlns=\"http://www.w3.org/2000/svg\" width=\"{width:.0}\" height=\"{height:.0}\" viewBox=\"0 0 {width:.0} {height:.0}\" \
             font-family=\"DejaVu Sans Mono, Menlo, Consolas, monospace\" font-size=\"13\" text-anchor=\"middle\" aria-label=\"{}\">",
            Escaped(title)
        ));
        svg.add(format_args!(r#"<rect class="paper" width="100%" height="100%" fill="{PAPER}"/>"#));
        svg
    }

    pub(super) fn add(&mut self, element: impl Display) {
        writeln!(self.0, "{element}").expect("writing to a String cannot fail");
    }

    pub(super) fn line(&mut self, from: Point, to: Point, colour: &str, style: &str) {
        let (Point { x: x1, y: y1 }, Point { x: x2, y: y2 }) = (from, to);
        self.add(format_args!(r#"<line x1="{x1:.1}" y1="{y1:.1}" x2="{x2:.1}" y2="{y2:.1}" stroke="{colour}" {style}/>"#));
    }

    pub(super) fn frame(
        &mut self,
        Frame { centre, width, height }: Frame,
        fill: &str,
        style: &str,
    ) {
        let (x, y) = (centre.x - width / 2.0, centre.y - height / 2.0);
        self.add(format_args!(
            r#"<rect x="{x:.1}" y="{y:.1}" width="{width:.1}" height="{height:.1}" rx="7" fill="{fill}" stroke="{FAINT}" {style}/>"#
        ));
    }

    /// `at` is the middle of the line of text.
    pub(super) fn text(&mut self, at: Point, text: &str, colour: &str, style: &str) {
        let (x, y) = (at.x, at.y + 4.0);
        self.add(format_args!(
            r#"<text x="{x:.1}" y="{y:.1}" fill="{colour}" {style}>{}</text>"#,
            Escaped(text)
        ));
    }

    pub(super) fn finish(self) -> String {
        self.0 + "</svg>\n"
    }
}
