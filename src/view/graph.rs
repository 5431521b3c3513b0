//! A network as boxes and lines, with a port number at each end: SVG, DOT and Mermaid.

use std::collections::{BTreeSet, HashMap};

use super::{
    layout,
    space::Space,
    svg::{Escaped, FAINT, Frame, INK, PAPER, Point, Svg, TINT, width_of},
};
use crate::{
    Network,
    network::{Dials, NodeSpec, Role},
    protocol::{Name, Port},
    text::{counted, printable},
};

const BOX_HEIGHT: f64 = 38.0;
const MARGIN: f64 = 16.0;

/// The small font's size, next to the usual one's.
const SMALL: f64 = 11.0 / 13.0;

/// Past this many lines, a port number may sit on another line: avoiding them costs lines squared.
const MOST_AVOIDED: usize = 2000;

pub(crate) struct Graph {
    vertices: Vec<Vertex>,
    edges: Vec<Edge>,
}

/// A node, or a peer outside the file. A label is a name or an address, so it has no quote.
struct Vertex {
    label: String,
    /// Empty, or the node's terminal ports, or the size of a folded group.
    note: String,
    /// Empty, or the lists of ports in its routes.
    port_lists: String,
    is_node: bool,
}

struct Edge {
    ends: [usize; 2],
    /// An outside peer has none.
    ports: [Option<Port>; 2],
    /// As the first end sees it. An outbound link is drawn as an arrow from the end that dials.
    dials: Dials,
}

impl Graph {
    pub(crate) fn of(network: &Network) -> Self {
        let (mut vertices, mut edges, mut outside) = (Vec::new(), Vec::new(), HashMap::new());
        let shown: Vec<_> = network.shown_nodes().collect();
        for &position in &shown {
            let node = &network.nodes[position];
            let terminals = node.ports.iter().filter(|(_, details)| details.role == Role::Terminal);
            let terminals: Vec<_> = terminals.map(|(port, _)| port.to_string()).collect();
            let note = match network.fold_of(position) {
                Some(members) => counted(members.len(), "member"),
                None if terminals.is_empty() => String::new(),
                None => format!("terminal {}", terminals.join(",")),
            };
            let (label, port_lists) = (network.label(position), port_lists(node));
            vertices.push(Vertex { label, note, port_lists, is_node: true });
        }
        for (near, &position) in shown.iter().enumerate() {
            let node = &network.nodes[position];
            let links = node.ports.keys().filter_map(|port| Some((port, node.peer(*port)?)));
            for (&port, peer) in links.filter(|(_, peer)| !peer.is_standby) {
                let far = match &peer.neighbour {
                    // A folded group has the links of its first member.
                    Some(far) => {
                        let far = network.labelled(far.node.as_str());
                        far.and_then(|far| shown.binary_search(&far).ok()).unwrap_or(near)
                    }
                    None => *outside.entry(&peer.address).or_insert_with(|| {
                        vertices.push(Vertex {
                            label: peer.address.to_string(),
                            note: String::new(),
                            port_lists: String::new(),
                            is_node: false,
                        });
                        vertices.len() - 1
                    }),
                };
                if near < far {
                    edges.push(Edge {
                        ends: [near, far],
                        ports: [Some(port), peer.neighbour.as_ref().map(|far| far.port)],
                        dials: peer.dials,
                    });
                }
            }
        }
        Self { vertices, edges }
    }

    pub(crate) fn dot(&self) -> String {
        let mut text = String::from(
            "graph outernet {\n  node [shape=box, style=rounded];\n  edge [minlen=2, labeldistance=1.5];\n",
        );
        for vertex @ Vertex { label, is_node, .. } in &self.vertices {
            let detail = vertex.detail();
            text += &match (is_node, detail.as_str()) {
                (false, _) => format!("  \"{label}\" [style=dashed];\n"),
                (true, "") => format!("  \"{label}\";\n"),
                (true, _) => format!("  \"{label}\" [label=\"{label}\\n{detail}\"];\n"),
            };
        }
        for Edge { ends, ports, dials } in &self.edges {
            let [near, far] = ends.map(|end| &self.vertices[end].label);
            let [tail, head] = ports.map(port_label);
            let arrow = match dials {
                Dials::Both => "",
                Dials::ThisEnd => ", dir=forward",
                Dials::FarEnd => ", dir=back",
            };
            text += &format!(
                "  \"{near}\" -- \"{far}\" [taillabel=\"{tail}\", headlabel=\"{head}\"{arrow}];\n"
            );
        }
        text + "}\n"
    }

    /// Vertices get numbers, because a node may be called `end`, which is a word of Mermaid's own.
    pub(crate) fn mermaid(&self) -> String {
        let mut text = String::from("flowchart LR\n");
        for (number, vertex) in self.vertices.iter().enumerate() {
            let (label, detail) = (vertex.mermaid_label(), vertex.detail());
            let gap = if detail.is_empty() { "" } else { "<br>" };
            text += &format!("  n{number}[\"{label}{gap}{detail}\"]\n");
        }
        for &Edge { mut ends, mut ports, dials } in &self.edges {
            if dials == Dials::FarEnd {
                ends.reverse();
                ports.reverse();
            }
            let ([near, far], line) = (&ends, if dials == Dials::Both { "---" } else { "-->" });
            let end = |(vertex, port): (&usize, &Option<Port>)| {
                Some(format!("{}:{}", self.vertices[*vertex].mermaid_label(), (*port)?))
            };
            let ends: Vec<_> = [near, far].into_iter().zip(&ports).filter_map(end).collect();
            text += &format!("  n{near} {line}|\"{}\"| n{far}\n", ends.join(" - "));
        }
        text
    }

    /// The live map finds its nodes and links by the classes and `data-` attributes given here.
    pub(crate) fn svg(&self) -> String {
        let boxes = self.boxes();
        let reach = |edge: fn(&Frame) -> f64| boxes.iter().map(edge).fold(0.0, f64::max) + MARGIN;
        let (width, height) =
            (reach(|b| b.centre.x + b.width / 2.0), reach(|b| b.centre.y + b.height / 2.0));
        let mut svg = Svg::new(width, height, "The network");
        let lines = self.lines(&boxes);
        for (Edge { ends, ports, dials }, [from, to]) in self.edges.iter().zip(&lines) {
            let [a, b] = [0, 1].map(|side| {
                format!("{}:{}", self.vertices[ends[side]].label, port_label(ports[side]))
            });
            svg.line(
                *from,
                *to,
                FAINT,
                &format!(
                    r#"class="link" stroke-width="1.5" data-a="{}" data-b="{}""#,
                    Escaped(&a),
                    Escaped(&b)
                ),
            );
            match dials {
                Dials::Both => {}
                Dials::ThisEnd => draw_arrowhead(&mut svg, *from, *to),
                Dials::FarEnd => draw_arrowhead(&mut svg, *to, *from),
            }
        }
        svg.add(r#"<g class="traffic"/>"#);
        let mut space = Space::default();
        boxes.iter().for_each(|&frame| space.take(frame));
        let avoided = if lines.len() <= MOST_AVOIDED { &lines[..] } else { &[] };
        for (Edge { ports, .. }, own @ &[from, to]) in self.edges.iter().zip(&lines) {
            let others = || avoided.iter().filter(|line| *line != own);
            for (port, line) in
                ports.iter().zip([[from, to], [to, from]]).filter(|(port, _)| port.is_some())
            {
                let label = port_label(*port);
                let place = clear_place(line, 8.0 + width_of(&label) * SMALL, &mut space, others());
                svg.add(r#"<g class="port">"#);
                svg.frame(place, PAPER, "");
                svg.text(place.centre, &label, INK, r#"font-size="11""#);
                svg.add("</g>");
            }
        }
        for (vertex, place) in self.vertices.iter().zip(boxes) {
            vertex.draw(&mut svg, place);
        }
        svg.finish()
    }

    fn boxes(&self) -> Vec<Frame> {
        let (ends, spread): (Vec<_>, _) =
            (self.edges.iter().map(|edge| edge.ends).collect(), self.spread());
        let cells = layout::cells(self.vertices.len(), &ends, spread);
        let widest = self.vertices.iter().map(Vertex::width).fold(0.0, f64::max);
        let longest_port = self
            .edges
            .iter()
            .flat_map(|edge| edge.ports)
            .map(|port| width_of(&port_label(port)))
            .fold(0.0, f64::max);
        let column = spread * (widest / 0.64).max(widest + 2.0 * longest_port + 50.0);
        let row = spread * 96.0;
        let centre = |(x, y): layout::Cell| Point {
            x: MARGIN + widest / 2.0 + column * f64::from(x),
            y: MARGIN + BOX_HEIGHT / 2.0 + row * f64::from(y),
        };
        let frame = |(vertex, cell): (&Vertex, _)| Frame {
            centre: centre(cell),
            width: vertex.width(),
            height: BOX_HEIGHT,
        };
        self.vertices.iter().zip(cells).map(frame).collect()
    }

    /// A small network can afford long lines, and a node with many links needs them for their numbers.
    fn spread(&self) -> f64 {
        let mut links = vec![0_u32; self.vertices.len()];
        self.edges.iter().flat_map(|edge| edge.ends).for_each(|end| links[end] += 1);
        let least = if self.vertices.len() <= 10 { 1.5 } else { 1.0 };
        (f64::from(links.into_iter().max().unwrap_or(0)) / 10.0).sqrt().clamp(least, 2.0)
    }

    /// From centre to centre. Links that join the same two nodes run side by side.
    fn lines(&self, boxes: &[Frame]) -> Vec<[Point; 2]> {
        let mut bundles = HashMap::<_, (f64, f64)>::new();
        self.edges.iter().for_each(|edge| bundles.entry(edge.ends).or_default().0 += 1.0);
        let line = |edge: &Edge| {
            let (count, drawn) = bundles.entry(edge.ends).or_default();
            let [from, to] = edge.ends.map(|end| boxes[end].centre);
            let shift = (*drawn - (*count - 1.0) / 2.0) * (BOX_HEIGHT / *count) / from.distance(to);
            *drawn += 1.0;
            [from, to].map(|end| Point {
                x: end.x + (to.y - from.y) * shift,
                y: end.y - (to.x - from.x) * shift,
            })
        };
        self.edges.iter().map(line).collect()
    }
}

impl Vertex {
    fn detail(&self) -> String {
        side_by_side([&self.note, &self.port_lists])
    }

    /// Mermaid reads Markdown, where an underscore after a hyphen can start italics.
    fn mermaid_label(&self) -> String {
        let could_be_markdown = self.is_node && self.label.contains("-_");
        if could_be_markdown { self.label.replace('_', "#95;") } else { self.label.clone() }
    }

    /// A name is shown whole, because long ones often differ only at their ends.
    fn shown(&self) -> [String; 2] {
        let longest = if self.is_node { Name::LONGEST } else { 24 };
        let cut = |text: &String, longest| printable(text.as_bytes(), longest);
        let detail = side_by_side([&cut(&self.note, 16), &cut(&self.port_lists, 24)]);
        [cut(&self.label, longest), detail]
    }

    fn width(&self) -> f64 {
        let [label, detail] = self.shown();
        16.0 + width_of(&label).max(width_of(&detail) * SMALL).max(32.0)
    }

    fn draw(&self, svg: &mut Svg, place: Frame) {
        let (class, fill, outline) = match self.is_node {
            true => ("node", TINT, ""),
            false => ("outside", PAPER, r#"stroke-dasharray="4 3""#),
        };
        let ([label, detail], Point { x, y }) = (self.shown(), place.centre);
        svg.add(format_args!(r#"<g class="{class}" data-name="{}">"#, Escaped(&self.label)));
        svg.frame(place, fill, outline);
        svg.text(
            Point { x, y: if detail.is_empty() { y } else { y - 7.0 } },
            &label,
            INK,
            r#"font-weight="bold""#,
        );
        if !detail.is_empty() {
            svg.text(Point { x, y: y + 8.0 }, &detail, INK, r#"font-size="11""#);
        }
        svg.add("</g>");
    }
}

fn side_by_side(details: [&str; 2]) -> String {
    details.join(if details.contains(&"") { "" } else { "; " })
}

/// `routes [1, 2] [2, 1]`: each list that the routes of `node` have, once.
fn port_lists(node: &NodeSpec) -> String {
    let listed = node.table.entries().iter().filter(|entry| !entry.fallbacks.is_empty());
    let lists: BTreeSet<Vec<_>> =
        listed.map(|entry| entry.ports().map(Port::number).collect()).collect();
    let lists: String = lists.iter().map(|list| format!(" {list:?}")).collect();
    if lists.is_empty() { lists } else { format!("routes{lists}") }
}

/// In the middle of the line, clear of the port numbers.
fn draw_arrowhead(svg: &mut Svg, from: Point, to: Point) {
    let Point { x, y } = from.towards(to, 0.5);
    let angle = (to.y - from.y).atan2(to.x - from.x).to_degrees();
    svg.add(format_args!(
        r#"<path class="outbound" d="M9 0l-16 -7v14z" transform="translate({x:.1} {y:.1}) rotate({angle:.0})" fill="{FAINT}"><title>outbound link</title></path>"#
    ));
}

fn port_label(port: Option<Port>) -> String {
    port.map(|port| port.to_string()).unwrap_or_default()
}

/// Takes the first place along the near half of a line where a label covers nothing in `space`,
/// and if it can be, sits on none of the `others`.
fn clear_place<'a>(
    [from, to]: [Point; 2],
    width: f64,
    space: &mut Space,
    others: impl Iterator<Item = &'a [Point; 2]>,
) -> Frame {
    const STEP: f64 = 3.0;
    const FARTHEST: f64 = 300.0;
    const CLEARANCE: f64 = 7.0;
    let length = from.distance(to);
    let near: Vec<_> =
        others.filter(|line| from.distance_to(**line) <= FARTHEST + CLEARANCE).collect();
    let at = |step: u32| Frame {
        centre: from.towards(to, f64::from(step) * STEP / length),
        width,
        height: 15.0,
    };
    let steps = ((length / 2.0).min(FARTHEST) / STEP) as u32;
    let mut free = (0..steps).map(at).filter(|place| space.is_free(place));
    let is_alone =
        |place: &Frame| near.iter().all(|line| place.centre.distance_to(**line) > CLEARANCE);
    let found = free.clone().find(is_alone).or_else(|| free.next());
    // A label with no room takes none, so that no part of `space` can pile up.
    found.inspect(|&place| space.take(place)).unwrap_or(at(steps))
}
