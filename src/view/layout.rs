//! A cell of a grid for each vertex of a graph, so that no two boxes can overlap.
//!
//! Stress minimisation finds the overall shape. A local search then moves vertices between cells,
//! to keep edges short, apart, and clear of other vertices. The result is the same on every run.

use std::{
    collections::{HashMap, HashSet, VecDeque},
    iter,
};

use fastrand::Rng;

use super::svg::Point;

/// Larger graphs go on the grid in breadth-first order: the shape costs vertices squared.
const MOST_SHAPED: usize = 1000;

/// Comparisons of an edge with another edge or a vertex, for the whole search.
const MOST_WORK: usize = 60_000_000;

/// Column and row.
pub(super) type Cell = (i32, i32);

/// The cells start at column 0 and row 0. They will be drawn `spread` times their least size.
pub(super) fn cells(vertices: usize, edges: &[[usize; 2]], spread: f64) -> Vec<Cell> {
    let mut neighbours = vec![Vec::new(); vertices];
    let mut joined = HashSet::new();
    for &[a, b] in edges {
        if joined.insert([a.min(b), a.max(b)]) {
            neighbours[a].push(b);
            neighbours[b].push(a);
        }
    }
    let mut random = Rng::with_seed(1);
    let mut cells = match vertices {
        ..=MOST_SHAPED => {
            Search::new(&neighbours, &shape(&neighbours, &mut random), spread).improved(&mut random)
        }
        _ => in_rows(&neighbours),
    };
    let left = cells.iter().map(|cell| cell.0).min().unwrap_or(0);
    let top = cells.iter().map(|cell| cell.1).min().unwrap_or(0);
    cells.iter_mut().for_each(|cell| *cell = (cell.0 - left, cell.1 - top));
    cells
}

fn distances(neighbours: &[Vec<usize>], start: usize) -> Vec<Option<u32>> {
    let (mut found, mut queue) = (vec![None; neighbours.len()], VecDeque::from([(start, 0)]));
    found[start] = Some(0);
    while let Some((vertex, distance)) = queue.pop_front() {
        for &next in &neighbours[vertex] {
            if found[next].is_none() {
                found[next] = Some(distance + 1);
                queue.push_back((next, distance + 1));
            }
        }
    }
    found
}

fn in_rows(neighbours: &[Vec<usize>]) -> Vec<Cell> {
    let (depths, columns) = (distances(neighbours, 0), neighbours.len().isqrt() as i32);
    let mut order: Vec<_> = (0..neighbours.len()).collect();
    order.sort_by_key(|&vertex| depths[vertex]);
    let mut cells = vec![(0, 0); order.len()];
    order
        .into_iter()
        .zip(0..)
        .for_each(|(vertex, place)| cells[vertex] = (place % columns, place / columns));
    cells
}

/// Points whose distances follow those in the graph, folded where the graph is long and thin.
fn shape(neighbours: &[Vec<usize>], random: &mut Rng) -> Vec<Point> {
    const ROUNDS: i32 = 40;
    let across = (neighbours.len() as f64).sqrt() * 1.6;
    let mut pairs: Vec<_> = (0..neighbours.len())
        .flat_map(|a| {
            distances(neighbours, a)
                .into_iter()
                .take(a)
                .enumerate()
                .map(move |(b, hops)| (a, b, hops))
        })
        .map(|(a, b, hops)| (a, b, hops.map_or(across / 2.0, |hops| across.min(hops.into()))))
        .collect();
    let mut points: Vec<_> =
        neighbours.iter().map(|_| Point { x: random.f64(), y: random.f64() }).collect();
    random.shuffle(&mut pairs);
    for round in 0..ROUNDS {
        let rate =
            across.powi(2) * (0.1 / across.powi(2)).powf(f64::from(round) / f64::from(ROUNDS));
        for &(a, b, wanted) in &pairs {
            let excess = 1.0 - wanted / points[a].distance(points[b]).max(1e-6);
            let share = (rate / wanted.powi(2)).min(1.0) * excess / 2.0;
            (points[a], points[b]) =
                (points[a].towards(points[b], share), points[b].towards(points[a], share));
        }
    }
    points
}

struct Search<'a> {
    neighbours: &'a [Vec<usize>],
    edges: Vec<[usize; 2]>,
    cells: Vec<Cell>,
    taken: HashMap<Cell, usize>,
    spread: f64,
}

impl<'a> Search<'a> {
    /// Gives each point the nearest free cell.
    fn new(neighbours: &'a [Vec<usize>], points: &[Point], spread: f64) -> Self {
        let ends = |a: usize| neighbours[a].iter().filter(move |&&b| a < b).map(move |&b| [a, b]);
        let edges = (0..neighbours.len()).flat_map(ends).collect();
        let (mut cells, mut taken) = (Vec::new(), HashMap::new());
        for (vertex, point) in points.iter().enumerate() {
            let (x, y) = (point.x.round() as i32, point.y.round() as i32);
            let square = |reach: i32| {
                (-reach..=reach)
                    .flat_map(move |dx| (-reach..=reach).map(move |dy| (x + dx, y + dy)))
            };
            let cell = (0..)
                .flat_map(square)
                .find(|cell| !taken.contains_key(cell))
                .expect("the grid has no end");
            taken.insert(cell, vertex);
            cells.push(cell);
        }
        Self { neighbours, edges, cells, taken, spread }
    }

    fn improved(mut self, random: &mut Rng) -> Vec<Cell> {
        let (vertices, edges) = (self.cells.len(), self.edges.len());
        let work_for_a_move = (vertices + edges) * (2 + 6 * edges / vertices.max(1));
        let moves = (MOST_WORK / work_for_a_move.max(1)).min(2000 * vertices);
        for step in 0..moves {
            let warmth = 2.5 * (1.0 - step as f64 / moves as f64).powi(2);
            let vertex = random.usize(..vertices);
            let near = random
                .choice(&self.neighbours[vertex])
                .filter(|_| random.bool())
                .unwrap_or(&vertex);
            let (from, (x, y)) = (self.cells[vertex], self.cells[*near]);
            let reach = if random.u8(..4) == 0 { 4 } else { 2 };
            let to = (x + random.i32(-reach..=reach), y + random.i32(-reach..=reach));
            let moved = || iter::once(vertex).chain(self.taken.get(&to).copied());
            let (moved, before) = (moved(), moved().map(|vertex| self.cost(vertex)).sum::<f64>());
            self.swap(from, to);
            if moved.map(|vertex| self.cost(vertex)).sum::<f64>() - before
                > -warmth * random.f64().ln()
            {
                self.swap(from, to);
            }
        }
        self.cells
    }

    fn swap(&mut self, one: Cell, other: Cell) {
        for (vertex, cell) in [(self.taken.remove(&one), other), (self.taken.remove(&other), one)] {
            if let Some(vertex) = vertex {
                self.taken.insert(cell, vertex);
                self.cells[vertex] = cell;
            }
        }
    }

    /// Of everything that depends on where `vertex` is.
    fn cost(&self, vertex: usize) -> f64 {
        const CROSSING: f64 = 6.0;
        const THROUGH_A_BOX: f64 = 150.0;
        let here = self.cells[vertex];
        let line = |edge: &[usize; 2]| edge.map(|end| self.cells[end]);
        // A slight pull to the middle keeps the drawing small, and wider than it is tall.
        let mut cost = 0.03 * f64::from(here.0.pow(2)) + 0.05 * f64::from(here.1.pow(2));
        cost += THROUGH_A_BOX
            * self.edges.iter().filter(|edge| grazes(line(edge), here, self.spread)).count() as f64;
        for &neighbour in &self.neighbours[vertex] {
            let own @ [_, there] = [here, self.cells[neighbour]];
            cost += f64::from((here.0 - there.0).pow(2) + (here.1 - there.1).pow(2)).powf(0.75);
            cost += THROUGH_A_BOX
                * self.cells.iter().filter(|&&cell| grazes(own, cell, self.spread)).count() as f64;
            cost +=
                CROSSING * self.edges.iter().filter(|edge| cross(own, line(edge))).count() as f64;
        }
        cost
    }
}

/// Twice the area of the triangle, with a sign for the side of `line` that `cell` is on.
fn side([a, b]: [Cell; 2], cell: Cell) -> i32 {
    (b.0 - a.0) * (cell.1 - a.1) - (b.1 - a.1) * (cell.0 - a.0)
}

fn cross(one: [Cell; 2], other: [Cell; 2]) -> bool {
    let parts = |line, [a, b]: [Cell; 2]| side(line, a).signum() * side(line, b).signum() < 0;
    parts(one, other) && parts(other, one)
}

/// Whether `line` touches the box in `cell`, which is at most 0.66 of the least cell
/// wide and 0.44 high.
fn grazes(line @ [a, b]: [Cell; 2], cell: Cell, spread: f64) -> bool {
    let between = (a.0.min(b.0)..=a.0.max(b.0)).contains(&cell.0)
        && (a.1.min(b.1)..=a.1.max(b.1)).contains(&cell.1);
    between
        && cell != a
        && cell != b
        && spread * f64::from(100 * side(line, cell).abs())
            <= f64::from(22 * (b.0 - a.0).abs() + 33 * (b.1 - a.1).abs())
}
