//! Interleaved rounds, and their medians as table rows.

use std::env;

/// One measurement, and what the relay's processes spent for it.
#[derive(Clone, Copy)]
pub(crate) struct Sample {
    pub(crate) value: f64,
    pub(crate) cpu_per_gib: Option<f64>,
}

impl From<f64> for Sample {
    fn from(value: f64) -> Self {
        Self { value, cpu_per_gib: None }
    }
}

pub(crate) fn rounds() -> usize {
    env::var("OUTERNET_ROUNDS").map_or(7, |rounds| rounds.parse().unwrap())
}

/// Measures each of `entrants` once in every round, so that a slow spell hits them all. The order
/// is shuffled, so that what one leaves behind, such as closing sockets, does not always hit the same.
pub(crate) fn interleave<E, T>(entrants: &[E], mut measure: impl FnMut(&E) -> T) -> Vec<Vec<T>> {
    let mut results: Vec<_> = entrants.iter().map(|_| Vec::new()).collect();
    let mut order: Vec<_> = (0..entrants.len()).collect();
    let mut random = fastrand::Rng::with_seed(1);
    for _ in 0..rounds() {
        random.shuffle(&mut order);
        for &index in &order {
            results[index].push(measure(&entrants[index]));
        }
    }
    results
}

/// [`interleave`] for entrants that may not be installed.
pub(crate) fn interleave_present<E>(
    entrants: &[E],
    measure: impl FnMut(&E) -> Option<f64>,
) -> Vec<Vec<Sample>> {
    let samples =
        |rounds: Vec<Option<f64>>| rounds.into_iter().flatten().map(Sample::from).collect();
    interleave(entrants, measure).into_iter().map(samples).collect()
}

pub(crate) fn percentile(values: impl IntoIterator<Item = f64>, share: f64) -> Option<f64> {
    let mut values: Vec<_> = values.into_iter().collect();
    values.sort_by(f64::total_cmp);
    values.get((values.len().saturating_sub(1) as f64 * share).round() as usize).copied()
}

pub(crate) fn figure(value: f64) -> String {
    match value {
        1e6.. => format!("{:.2} M", value / 1e6),
        1e4.. => format!("{:.1} k", value / 1e3),
        100.0.. => format!("{value:.0}"),
        10.0.. => format!("{value:.1}"),
        _ => format!("{value:.2}"),
    }
}

/// Prints a row for each name. A ratio is the median, over the rounds, to the row `baseline`.
/// No samples mean that the program is not installed.
pub(crate) fn print(work: &str, names: &[&str], results: &[Vec<Sample>], baseline: &str) {
    let baseline =
        names.iter().position(|name| *name == baseline).map_or(&[][..], |at| &results[at]);
    for (index, (name, samples)) in names.iter().zip(results).enumerate() {
        let work = if index == 0 { work } else { "" };
        let at = |share| percentile(samples.iter().map(|sample| sample.value), share).map(figure);
        let (Some(low), Some(median), Some(high)) = (at(0.0), at(0.5), at(1.0)) else {
            println!("| {work} | {name} | missing | | | |");
            continue;
        };
        let ratio = percentile(
            samples.iter().zip(baseline).map(|(ours, base)| ours.value / base.value),
            0.5,
        );
        let cpu = percentile(samples.iter().filter_map(|sample| sample.cpu_per_gib), 0.5);
        let [ratio, cpu] = [ratio, cpu].map(|value| value.map(figure).unwrap_or_default());
        println!("| {work} | {name} | {median} | {low} to {high} | {ratio} | {cpu} |");
    }
}
