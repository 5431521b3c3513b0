use std::fmt::Write;

use fastrand::Rng;

use super::*;
use crate::Network;

/// A random tree with a link more for every fifth node.
fn random_network(nodes: usize, random: &mut Rng) -> Network {
    let mut pairs: Vec<_> = (1..nodes).map(|far| (random.usize(..far), far)).collect();
    pairs.extend((1..nodes / 5).map(|_| random.usize(3..nodes)).map(|far| (far - 3, far)));
    network(nodes, pairs)
}

fn network(nodes: usize, pairs: Vec<(usize, usize)>) -> Network {
    let (mut file, mut used) = (String::from("links = ["), vec![0; nodes]);
    for (near, far) in pairs {
        (used[near], used[far]) = (used[near] + 1, used[far] + 1);
        write!(file, "['N{near}:{}', 'N{far}:{}'],", used[near], used[far]).unwrap();
    }
    file += "]\n";
    (0..nodes).for_each(|node| writeln!(file, "nodes.N{node}.address = 'n{node}:1'").unwrap());
    Network::parse(&file).unwrap()
}

fn number(element: &str, attribute: &str) -> f64 {
    element
        .split(&format!(" {attribute}=\""))
        .nth(1)
        .unwrap()
        .split('"')
        .next()
        .unwrap()
        .parse()
        .unwrap()
}

#[test]
fn no_box_or_port_number_overlaps_another_or_leaves_the_drawing() {
    let random = [(1, 0), (5, 1), (12, 2), (50, 3)]
        .map(|(nodes, seed)| random_network(nodes, &mut Rng::with_seed(seed)));
    for network in random.into_iter().chain([network(41, (1..41).map(|leaf| (0, leaf)).collect())])
    {
        let (nodes, svg) = (network.nodes.len(), Graph::of(&network).svg());
        let (width, height) = (number(&svg, "width"), number(&svg, "height"));
        let frames = svg.lines().filter(|element| element.starts_with("<rect x="));
        let frames: Vec<_> = frames
            .map(|frame| ["x", "y", "width", "height"].map(|part| number(frame, part)))
            .collect();
        assert_eq!(frames.len(), nodes + 2 * svg.matches("<line").count());
        for line in svg.lines().filter(|element| element.starts_with("<line")) {
            let [x1, y1, x2, y2] = ["x1", "y1", "x2", "y2"].map(|part| number(line, part));
            let points = || {
                (0..=200)
                    .map(|step| f64::from(step) / 200.0)
                    .map(|share| (x1 + (x2 - x1) * share, y1 + (y2 - y1) * share))
            };
            let touched = |[x, y, w, h]: &&[f64; 4]| {
                points().any(|(px, py)| (*x..x + w).contains(&px) && (*y..y + h).contains(&py))
            };
            assert_eq!(
                frames.iter().rev().take(nodes).filter(touched).count(),
                2,
                "{line} passes behind a node"
            );
        }
        for (index, [x, y, w, h]) in frames.iter().enumerate() {
            assert!(*x >= 0.0 && *y >= 0.0 && x + w <= width && y + h <= height);
            let overlaps = |[x2, y2, w2, h2]: &[f64; 4]| {
                x < &(x2 + w2) && x2 < &(x + w) && y < &(y2 + h2) && y2 < &(y + h)
            };
            assert!(!frames[..index].iter().any(overlaps), "{nodes} nodes, at {x}, {y}");
        }
    }
}

#[test]
fn dot_and_mermaid_give_both_port_numbers_and_outside_peers() {
    let file = "links = [['A:2', 'end:1']]\nnodes.end.address = 'e:1'\n\
                nodes.A = { address = 'a:1', terminals = [4], ports.9.peer = '[::1]:9000' }";
    let graph = Graph::of(&Network::parse(file).unwrap());
    assert!(graph.dot().contains("\"end\" -- \"A\" [taillabel=\"1\", headlabel=\"2\"];\n  \"A\" -- \"[::1]:9000\" [taillabel=\"9\""));
    let mermaid = "flowchart LR\n  n0[\"end\"]\n  n1[\"A<br>terminal 4\"]\n  n2[\"[::1]:9000\"]\n  \
                   n0 ---|\"end:1 - A:2\"| n1\n  n1 ---|\"A:9\"| n2\n";
    assert_eq!(graph.mermaid(), mermaid);
}

#[test]
fn a_diagram_keeps_text_as_text_and_says_where_it_is_cut() {
    let party = |name: &str| super::Lifeline { rank: 0, name: name.into() };
    let mut diagram = Sequence::default();
    (0..200).for_each(|_| diagram.arrow(party("a"), party("b"), b"<script>&\0", None));
    let svg = diagram.svg();
    assert_eq!(svg.matches("&#60;script&#62;&#38;\\u{0}").count(), 120);
    assert!(svg.contains("80 more arrows left out") && !svg.contains("<script"));
}
