//! Names the usual slips of a contest solution, which break whatever rule is tried first.

/// What explains the difference between two transcripts.
pub(super) fn slip(expected: &[u8], got: &[u8]) -> Option<&'static str> {
    let lines = |text| <[u8]>::split(text, |&byte| byte == b'\n').map(<[u8]>::trim_ascii_end);
    let joined = |text| lines(text).collect::<Vec<_>>().concat();
    let count = |text| lines(text).count();
    if got.is_empty() {
        return Some("the program prints nothing");
    }
    if joined(expected) == joined(got) && count(got) < count(expected) {
        return Some("a line end is missing");
    }
    // An extra line that the protocol could have made is a broken rule.
    let is_strange = |line: &[u8]| {
        let is_code = line.len() == 3 && line.iter().all(u8::is_ascii_digit);
        !line.is_empty()
            && !is_code
            && !lines(expected).any(|known| known == line)
            && !["#", "TO:", "DATA", "QUIT"].iter().any(|start| line.starts_with(start.as_bytes()))
    };
    let is_rest_right = lines(got).filter(|line| !is_strange(line)).eq(lines(expected));
    is_rest_right.then_some("the program prints lines of its own; send those to standard error")
}

/// Where two texts differ that are too long to compare by eye.
pub(super) fn place_of_difference(expected: &[u8], got: &[u8]) -> String {
    let offset = expected.iter().zip(got).take_while(|(one, other)| one == other).count();
    format!("at offset {offset}, with {} bytes where {} were due", got.len(), expected.len())
}
