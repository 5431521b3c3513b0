//! The rules and random cases of the outernet statement.
//!
//! Accepted solutions differ on a dot or a backslash in a body that escapes nothing, and on a header
//! with no command under it, so no case has those.

use std::collections::BTreeSet;

use fastrand::Rng;

use super::{Shrink, pick, program::Scenario, removals, replacements};
use crate::replay::Format;

/// A line, or `DATA` with the pieces of its body, that comes in on a port.
#[derive(Clone, Debug)]
pub(super) struct Input {
    pub(super) port: u16,
    pub(super) line: String,
    /// Each is whole escapes, so any of them can be left out.
    pub(super) body: Option<Vec<&'static str>>,
}

impl Input {
    pub(super) fn wire(&self) -> String {
        let body = self.body.as_ref().map(|pieces| pieces.concat() + ".\n");
        format!("{}\n{}", self.line, body.unwrap_or_default())
    }
}

pub(super) type Routes = Vec<(String, u16)>;

/// Simpler `inputs`: fewer, and then with shorter bodies.
pub(super) fn smaller_inputs(inputs: &[Input]) -> impl Iterator<Item = Vec<Input>> {
    removals(inputs, 1).chain(replacements(inputs, |input| {
        input
            .body
            .iter()
            .flat_map(|body| removals(body, 0))
            .map(|body| Input { body: Some(body), ..input.clone() })
    }))
}

/// With a header wherever the port changes.
pub(super) fn write_inputs<'a>(inputs: impl IntoIterator<Item = &'a Input>) -> String {
    let (mut text, mut shown) = (String::new(), None);
    for input in inputs {
        if shown.replace(input.port) != Some(input.port) {
            text += &format!("#{}\n", input.port);
        }
        text += &input.wire();
    }
    text
}

/// A rule's commands are parted by `;`, and a body's pieces by blanks. A command that starts with
/// `2 ` comes in on the second port. The capitals after `TO:` are the parts that [`cast`] gives out.
const RULES: [(&str, &str); 20] = [
    ("a TO goes out of its port and is answered 100", "TO:ON;QUIT"),
    ("DATA is passed on", "TO:ON;DATA HELLO \n;QUIT"),
    ("a session carries many messages", "TO:ON;DATA one \n;DATA two \n;QUIT"),
    ("the proxy's own name is answered 101, and nothing goes out", "TO:OWN;DATA HELLO \n;QUIT"),
    ("an unknown name is answered 301", "TO:NONE"),
    ("a route back out of the same port is answered 303", "TO:BACK"),
    ("QUIT with no session is answered 302", "QUIT"),
    ("DATA with no session is read, dropped and answered 302", "DATA HELLO \n QUIT \n;TO:ON;QUIT"),
    ("QUIT ends the session", "TO:ON;QUIT;DATA HELLO \n;QUIT"),
    ("an unknown command is answered 300, and keeps the session", "TO:ON;HELLO;DATA HELLO \n;QUIT"),
    ("commands are whole words, and case matters", "TO:ON;Quit;quit;QUITq;DATAx;to:A;QUIT"),
    ("a failed TO keeps the session", "TO:ON;TO:NONE;DATA HELLO \n;QUIT"),
    ("a TO that is answered 303 keeps the session", "TO:ON;TO:BACK;DATA HELLO \n;QUIT"),
    ("a new TO ends the old session with QUIT", "TO:ON;TO:OTHER;DATA HELLO \n;QUIT"),
    ("so does a new TO to the same name", "TO:ON;TO:ON;QUIT"),
    ("a session moves to and from the proxy itself", "TO:ON;TO:OWN;DATA HELLO \n;TO:ON;QUIT"),
    (
        "each port has its own session",
        "TO:ON;2 DATA HELLO \n;2 QUIT;2 TO:OWN;DATA HELLO \n;2 QUIT;QUIT",
    ),
    ("a body ends at a dot before a line end, even in mid-line", "TO:ON;DATA;DATA HELLO;QUIT"),
    (
        "escapes are passed on unchanged",
        "TO:ON;DATA a \\. \n \\. \n;DATA \\\\ b \\\\;DATA \\\\ \\. \n;QUIT",
    ),
    (
        "a body may hold what looks like commands and headers",
        "TO:ON;DATA QUIT \n \n #2 \n #-1 \n 0 \n DATA \n;QUIT",
    ),
];

/// The rules that this table has the parts for, with commands from the first of `ports`.
pub(super) fn cast(routes: &Routes, ports: &[u16]) -> Vec<(&'static str, Vec<Input>)> {
    let route = |fits: &dyn Fn(u16) -> bool| routes.iter().find(|(_, port)| fits(*port));
    let on = route(&|port| port != 0 && port != ports[0]);
    let other = route(&|port| port != 0 && port != ports[0] && on.is_some_and(|on| on.1 != port));
    let parts = [
        ("ON", on),
        ("OTHER", other),
        ("OWN", route(&|port| port == 0)),
        ("BACK", route(&|port| port == ports[0])),
    ];
    let input = |command: &'static str| {
        let (port, command) = command
            .strip_prefix("2 ")
            .map_or((ports.first(), command), |rest| (ports.get(1), rest));
        let mut words = command.split(' ');
        let line = match words.next()? {
            "TO:NONE" => format!("TO:{}", unknown_name(routes)),
            line => match parts.iter().find(|(part, _)| line.strip_prefix("TO:") == Some(part)) {
                Some((_, route)) => format!("TO:{}", route.as_ref()?.0),
                None => line.into(),
            },
        };
        Some(Input { port: *port?, body: (line == "DATA").then(|| words.collect()), line })
    };
    let rule = |(name, commands): (_, &'static str)| {
        Some((name, commands.split(';').map(input).collect::<Option<_>>()?))
    };
    let mut rules: Vec<_> = RULES.into_iter().filter_map(rule).collect();
    let near_misses = routes.iter().take(4).flat_map(|(name, _)| near_misses(name));
    let inputs =
        near_misses.map(|name| Input { port: ports[0], line: format!("TO:{name}"), body: None });
    rules.extend((!routes.is_empty()).then(|| ("a name must match exactly", inputs.collect())));
    rules
}

fn unknown_name(routes: &Routes) -> String {
    let mut names =
        (0..).map(|number| if number == 0 { "NOBODY".into() } else { format!("NOBODY{number}") });
    names.find(|name| routes.iter().all(|route| route.0 != *name)).unwrap_or_default()
}

fn near_misses(name: &str) -> impl Iterator<Item = String> {
    let other_case =
        if name == name.to_lowercase() { name.to_uppercase() } else { name.to_lowercase() };
    [other_case, name[..name.len() - 1].into(), format!("{name}x")]
        .into_iter()
        .filter(|name| (1..=15).contains(&name.len()))
}

pub(super) fn random_inputs(routes: &Routes, ports: &[u16], random: &mut Rng) -> Vec<Input> {
    const PIECES: [&str; 12] = [
        "HELLO", "a", "7", "\n", "\n", "\\.", "\\\\", "\n#3\n", "\n#-1\n", "\nQUIT\n", "\n0\n",
        "@_+-*/?,",
    ];
    let mut port = pick(ports, random);
    let mut input = |random: &mut Rng| {
        if random.u8(..3) == 0 {
            port = pick(ports, random);
        }
        let name = random.choice(routes).map_or("NOBODY", |route| &route.0);
        let (line, body) = match random.u8(..20) {
            0..7 => (format!("TO:{name}"), None),
            7 => (
                format!(
                    "TO:{}",
                    near_misses(name)
                        .nth(random.usize(..3))
                        .unwrap_or_else(|| unknown_name(routes))
                ),
                None,
            ),
            8..15 => (
                "DATA".into(),
                Some((0..random.usize(..8)).map(|_| pick(&PIECES, random)).collect()),
            ),
            15..19 => ("QUIT".into(), None),
            _ => (
                pick(&["Quit", "data", "DATAx", "QUITq", "TO", "to:A", "HELLO"], random).into(),
                None,
            ),
        };
        Input { port, line, body }
    };
    (0..random.usize(1..30)).map(|_| input(random)).collect()
}

/// One case of a batch file.
#[derive(Clone)]
pub(super) struct Case {
    routes: Routes,
    inputs: Vec<Input>,
}

impl Shrink for Case {
    fn smaller(&self) -> impl Iterator<Item = Self> {
        let fewer_routes =
            removals(&self.routes, 1).map(|routes| Self { routes, inputs: self.inputs.clone() });
        smaller_inputs(&self.inputs)
            .map(|inputs| Self { inputs, routes: self.routes.clone() })
            .chain(fewer_routes)
    }
}

impl Scenario for Case {
    const FORMAT: Format = Format::Outernet;

    fn rules() -> Vec<(&'static str, Vec<Self>)> {
        let table = |routes: &[(&str, u16)]| {
            routes.iter().map(|&(name, port)| (name.into(), port)).collect::<Routes>()
        };
        let usual = table(&[("RED", 0), ("YELLOW", 1), ("GREEN", 2), ("BLUE", 3)]);
        let case = |routes: &Routes, lines: &[(u16, &str)]| {
            let inputs = lines
                .iter()
                .map(|&(port, line)| Input { port, line: line.into(), body: None })
                .collect();
            Self { routes: routes.clone(), inputs }
        };
        let largest = (0..=32767).map(|port| (format!("N{port:014}"), port)).collect();
        let mut long_body = case(&usual, &[(1, "TO:GREEN"), (1, "DATA"), (1, "QUIT")]);
        long_body.inputs[1].body =
            Some([["0123456789"; 7].as_slice(), &["\n"]].concat().repeat(100));
        let of_files = [
            (
                "a header stands only where the port changes",
                vec![case(&usual, &[(1, "TO:GREEN"), (2, "HELLO"), (2, "HELLO"), (1, "QUIT")])],
            ),
            (
                "two sessions may go out of one port",
                vec![case(&usual, &[(1, "TO:GREEN"), (3, "TO:GREEN"), (1, "QUIT"), (3, "QUIT")])],
            ),
            ("a body may be long", vec![long_body]),
            (
                "each case starts afresh",
                vec![
                    case(&usual, &[(1, "TO:GREEN")]),
                    case(&table(&[("WHITE", 2)]), &[(1, "QUIT"), (1, "TO:GREEN")]),
                ],
            ),
            (
                "a table may have 32,768 names of 15 characters, and a port be 32767",
                vec![case(
                    &largest,
                    &[(1, "TO:N00000000032767"), (32767, "TO:N00000000032767"), (1, "QUIT")],
                )],
            ),
        ];
        let of_sessions = cast(&usual, &[1, 4])
            .into_iter()
            .map(|(name, inputs)| (name, vec![Self { routes: usual.clone(), inputs }]));
        of_sessions.chain(of_files).collect()
    }

    fn random(random: &mut Rng) -> Self {
        let ports: Vec<_> = (0..4)
            .map(|_| if random.bool() { random.u16(1..10) } else { random.u16(1..=32767) })
            .collect();
        let name = |random: &mut Rng| {
            (0..pick(&[1, 3, 3, 15], random)).map(|_| random.alphanumeric()).collect()
        };
        let names: BTreeSet<String> = (0..random.usize(1..7)).map(|_| name(random)).collect();
        let mut routes: Routes = names
            .into_iter()
            .map(|name| (name, if random.u8(..6) == 0 { 0 } else { pick(&ports, random) }))
            .collect();
        random.shuffle(&mut routes);
        Self { inputs: random_inputs(&routes, &ports, random), routes }
    }

    fn write_file(cases: &[Self]) -> String {
        let case = |Self { routes, inputs }: &Self| {
            let table: String =
                routes.iter().map(|(name, port)| format!("{name} {port}\n")).collect();
            format!("{}\n{table}{}#-1\n", routes.len(), write_inputs(inputs))
        };
        cases.iter().map(case).collect::<String>() + "0\n"
    }
}
