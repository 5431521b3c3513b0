//! `outernet status`: every node of the network, as one of them finds it.

use std::time::Duration;

use bytesize::ByteSize;
use serde_json::json;

use super::{Failure, node_options::NodeOptions, output, status_of_fleet};
use crate::{
    Client,
    client::NodeStatus,
    protocol::{LinkReport, Name, QueueSummary, Report, SealSummary},
    text::{counted, some_of},
};

#[derive(clap::Args)]
#[command(mut_arg("timeout", |arg| arg.help("The longest wait for each node [default: 15s]")))]
pub(super) struct Status {
    #[command(flatten)]
    node: NodeOptions,
    /// Print one JSON object
    #[arg(long)]
    json: bool,
}

impl Status {
    pub(super) async fn run(mut self) -> Result<(), Failure> {
        self.node.find_node()?;
        let mut client = self.node.client_with_default_timeout(Client::SURVEY_TIMEOUT);
        let own =
            client.report("").await.map_err(|error| Failure::Negative(self.node.explain(&error)));
        let (_, own) = own?;
        let nodes = client.survey(own.members.clone()).await;
        let nodes_down = nodes.iter().filter(|node| node.found.is_err()).count();
        let links_down: Vec<_> = nodes.iter().flat_map(outages).collect();
        let alarms: Vec<_> = nodes.iter().flat_map(alarms).collect();
        let is_well = nodes_down == 0 && links_down.is_empty() && alarms.is_empty();
        output::result(if self.json {
            let nodes: Vec<_> = nodes.iter().map(|node| to_json(node, &own)).collect();
            let mut whole = json!({ "from": own.name, "ok": is_well, "nodes": nodes });
            if own.owner.is_some() {
                whole["invited"] = own.invited.iter().map(Name::as_str).collect();
            }
            output::json_line(&whole)
        } else if own.owner.is_some() {
            status_of_fleet::in_words(&own, &nodes)
        } else {
            format!(
                "{}{}{}{}{}{}from {}: {nodes_down} of {} down, and {} down\n",
                table(&nodes, &own.file),
                nodes.iter().filter_map(queue).collect::<String>(),
                seals(&nodes),
                nodes.iter().flat_map(warnings).collect::<String>(),
                alarms.concat(),
                links_down.concat(),
                own.name,
                counted(nodes.len(), "node"),
                counted(links_down.len(), "link"),
            )
        })?;
        if is_well { Ok(()) } else { Err(Failure::Reported) }
    }
}

fn to_json(node: &NodeStatus, own: &Report) -> serde_json::Value {
    let mut object = node.to_json(&own.file);
    if let Some(owner) = &own.owner {
        // Only the owner knows which view is the newest.
        let is_known = own.name == owner.as_str();
        object["applied"] = is_known.then(|| !own.behind.contains_key(&node.name)).into();
    }
    object
}

/// A line for each link that `node` says is down.
fn outages(node: &NodeStatus) -> impl Iterator<Item = String> {
    let line = |link @ LinkReport { port, neighbour, .. }: &LinkReport| {
        Some(format!(
            "the link from {}:{port} to {neighbour} is down: {}\n",
            node.name,
            link.outage()?
        ))
    };
    node.report().into_iter().flat_map(|report| &report.links).filter_map(line)
}

/// A line for each of `node`'s warnings.
fn warnings(node: &NodeStatus) -> impl Iterator<Item = String> {
    let warnings = node.report().into_iter().flat_map(|report| &report.warnings);
    warnings.map(|warning| format!("warning from {}: {warning}\n", node.name))
}

fn alarms(node: &NodeStatus) -> impl Iterator<Item = String> {
    let alarms = node.report().into_iter().flat_map(|report| &report.alarms);
    alarms.map(|alarm| format!("alarm at {}: {alarm}\n", node.name))
}

/// A line for a node that has a store.
fn queue(node: &NodeStatus) -> Option<String> {
    let QueueSummary { waiting, undeliverable, reports, bytes, age, .. } = node.report()?.queue?;
    let age = humantime::format_duration(Duration::from_secs(age));
    let oldest = if waiting > 0 { format!(" (the oldest for {age})") } else { String::new() };
    let held = match bytes {
        0 => "is empty".into(),
        _ => format!(
            "has {waiting} waiting{oldest}, {undeliverable} undeliverable and {}, in {}",
            counted(reports as usize, "report"),
            ByteSize(bytes)
        ),
    };
    Some(format!("the queue of {} {held}\n", node.name))
}

/// Says which nodes demand the seal, and where seals have lost their paths.
fn seals(nodes: &[NodeStatus]) -> String {
    let reports = || nodes.iter().filter_map(NodeStatus::report);
    let unsealed: Vec<_> = reports().filter(|report| report.seals.is_none()).collect();
    let mut lines = match unsealed.len() {
        0 => "every node that has reported demands the seal\n".into(),
        count if count == reports().count() => String::new(),
        _ => {
            let names = some_of(unsealed.iter().map(|report| &report.name));
            format!("these nodes do not demand the seal: {names}\n")
        }
    };
    for report in reports() {
        let SealSummary { open, waiting, moves } = report.seals.unwrap_or_default();
        if waiting > 0 || moves > 0 {
            lines += &format!(
                "the seals of {}: {open} open, {waiting} waiting for a path, and {} so far\n",
                report.name,
                counted(moves as usize, "move")
            );
        }
    }
    lines
}

fn table(nodes: &[NodeStatus], file: &str) -> String {
    let width = nodes.iter().map(|node| node.name.as_str().len()).max().unwrap_or(0).max(4);
    let line = |name: &str, rest: String| format!("{name:width$}  {}\n", rest.trim_end());
    let columns = |[state, time, hops, version, file, links, certificate]: [&str; 7]| {
        format!("{state:5}  {time:>9}  {hops:>4}  {version:7}  {file:7}  {links:>9}  {certificate}")
    };
    let row = |node: &NodeStatus| {
        let reached = match &node.found {
            Ok(reached) => reached,
            Err(why) => return line(node.name.as_str(), format!("down   {why}")),
        };
        if let Some(how) = &reached.handed_over {
            return line(node.name.as_str(), format!("?      {how}, and nothing confirms more"));
        }
        let (time, hops) =
            (format!("{:.1} ms", reached.time.as_secs_f64() * 1e3), reached.hops.to_string());
        let Some(report) = &reached.report else {
            let rest = columns([
                "up",
                &time,
                &hops,
                "no report: an older node is on the path",
                "",
                "",
                "",
            ]);
            return line(node.name.as_str(), rest);
        };
        let up = report.links.iter().filter(|link| link.state == Some(Ok(()))).count();
        let links = format!("{up} of {}", report.links.len());
        let file = if report.file == file { "same" } else { "differs" };
        let expiry = report.certificate_expiry().unwrap_or_default();
        let date = expiry.split('T').next().unwrap_or_default();
        line(node.name.as_str(), columns(["up", &time, &hops, &report.version, file, &links, date]))
    };
    let heading =
        columns(["state", "time", "hops", "version", "file", "links up", "certificate expires"]);
    line("node", heading) + &nodes.iter().map(row).collect::<String>()
}
