//! The parts of a drawing that are taken, kept by square so that a test looks only nearby.

use foldhash::HashMap;

use super::svg::Frame;

const SQUARE: f64 = 64.0;

#[derive(Default)]
pub(super) struct Space(HashMap<(i64, i64), Vec<Frame>>);

impl Space {
    pub(super) fn take(&mut self, frame: Frame) {
        squares(&frame).for_each(|square| self.0.entry(square).or_default().push(frame));
    }

    pub(super) fn is_free(&self, frame: &Frame) -> bool {
        let mut near = squares(frame).filter_map(|square| self.0.get(&square)).flatten();
        !near.any(|other| other.overlaps(frame))
    }
}

fn squares(frame: &Frame) -> impl Iterator<Item = (i64, i64)> + use<> {
    let span = |middle: f64, size: f64| {
        let square = |side: f64| ((middle + side * (size + Frame::GAP) / 2.0) / SQUARE) as i64;
        square(-1.0)..=square(1.0)
    };
    let rows = span(frame.centre.y, frame.height);
    span(frame.centre.x, frame.width).flat_map(move |x| rows.clone().map(move |y| (x, y)))
}
