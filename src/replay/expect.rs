//! Comparing a transcript with the one expected, forgiving what editors and statements do to text.

use std::time::Duration;

use similar::TextDiff;

use super::Format;
use crate::text::{Source, Unexpected, is_invisible, spell_out};

const LONGEST_DIFF: usize = 200;

#[derive(Debug, PartialEq, Eq)]
pub(crate) enum Comparison {
    Same,
    /// The same, but for the last `#-1`, which the outernet statement's sample has lost.
    SameButForLastMark,
    /// With the offset in the transcript of the first line that differs, and a unified diff.
    Differs(usize, String),
}

/// Where `theirs` first differs from our `transcript`: the number of the line, from 0.
pub(crate) fn first_difference(format: Format, theirs: &[u8], transcript: &[u8]) -> Option<usize> {
    let (theirs, ours) = (their_lines(format, theirs), lines(transcript));
    let lacks_last_mark =
        format == Format::Outernet && ours.split_last() == Some((&&b"#-1"[..], &theirs));
    (theirs != ours && !lacks_last_mark)
        .then(|| theirs.iter().zip(&ours).take_while(|(a, b)| a == b).count())
}

/// The offset of the line with this number, from 0.
pub(crate) fn line_start(text: &[u8], line: usize) -> usize {
    text.split_inclusive(|&byte| byte == b'\n').take(line).map(<[u8]>::len).sum()
}

fn their_lines(format: Format, text: &[u8]) -> Vec<&[u8]> {
    match (format, lines(text)) {
        (Format::Portal, lines) if lines.len() == 1 => portal_answers(lines[0]),
        (_, lines) => lines,
    }
}

pub(crate) fn compare(format: Format, expected: &Source, transcript: &[u8]) -> Comparison {
    let (wanted, got) = (their_lines(format, expected.bytes()), lines(transcript));
    if wanted == got {
        return Comparison::Same;
    }
    let Some(line) = first_difference(format, expected.bytes(), transcript) else {
        return Comparison::SameButForLastMark;
    };
    let offset = line_start(transcript, line);
    // An invisible character is spelled out, or two lines that differ would look the same.
    let is_shown = |c| !is_invisible(c);
    let [wanted, got] = [wanted, got]
        .map(|lines| lines.iter().map(|line| spell_out(line, is_shown) + "\n").collect::<String>());
    let diff = TextDiff::configure().timeout(Duration::from_secs(2)).diff_lines(&wanted, &got);
    let diff = diff.unified_diff().header(expected.name(), "transcript").to_string();
    let mut shown: String = diff.split_inclusive('\n').take(LONGEST_DIFF).collect();
    if shown.len() < diff.len() {
        shown +=
            &format!("... and {} more lines of differences\n", diff.lines().count() - LONGEST_DIFF);
    }
    if let Some((at, unexpected)) = Unexpected::all_in(expected.bytes()).next()
        && Unexpected::all_in(transcript).all(|(_, other)| other != unexpected)
    {
        shown += &expected.note(at, format_args!("this line has {unexpected}\n"));
    }
    Comparison::Differs(offset, shown)
}

fn lines(text: &[u8]) -> Vec<&[u8]> {
    let lines = text.trim_ascii_end().split(|&byte| byte == b'\n').map(<[u8]>::trim_ascii_end);
    lines.skip_while(|line| line.is_empty()).collect()
}

/// Splits answers that stand on one line. The first word of each says how many it has.
fn portal_answers(mut line: &[u8]) -> Vec<&[u8]> {
    let mut answers = Vec::new();
    while let rest @ [first, ..] = line.trim_ascii_start() {
        let words = match first {
            b'n' => 1,
            b'd' => 2,
            _ => 4,
        };
        let length =
            rest.split(|&byte| byte == b' ').take(words).map(|word| word.len() + 1).sum::<usize>()
                - 1;
        answers.push(&rest[..length]);
        line = &rest[length..];
    }
    answers
}
