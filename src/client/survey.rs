//! Asking many nodes for their reports, through the network itself.

use std::time::Duration;

use tokio::{task::JoinSet, time::Instant};

use super::{Client, ClientError};
use crate::{
    engine::Verdict,
    protocol::{Code, Name, QueueSummary, Report},
};

/// So many nodes are asked at a time.
const AT_ONCE: usize = 32;

/// What one node was found to be.
#[derive(Debug)]
pub(crate) struct NodeStatus {
    pub(crate) name: Name,
    /// The error says why it cannot be reached.
    pub(crate) found: Result<Reached, String>,
}

#[derive(Debug)]
pub(crate) struct Reached {
    /// For opening a session there.
    pub(crate) time: Duration,
    /// The links on the way.
    pub(crate) hops: usize,
    /// `None` if it, or a node on the way, is too old to give one.
    pub(crate) report: Option<Report>,
    /// The session was handed to a peer that confirms nothing, so the node itself was not seen.
    pub(crate) handed_over: Option<String>,
}

impl NodeStatus {
    pub(crate) fn report(&self) -> Option<&Report> {
        self.found.as_ref().ok()?.report.as_ref()
    }
}

impl Client {
    /// Longer than a node's default `answer_timeout`, so that the node is the one to report.
    pub(crate) const SURVEY_TIMEOUT: Duration = Duration::from_secs(15);

    /// The status of each of `names`, in their order.
    pub(crate) async fn survey(&self, names: Vec<Name>) -> Vec<NodeStatus> {
        let (mut asking, mut found) = (JoinSet::new(), Vec::new());
        for (index, name) in names.into_iter().enumerate() {
            if asking.len() == AT_ONCE {
                found.extend(asking.join_next().await.and_then(Result::ok));
            }
            let mut client = Self::new(self.address.clone());
            (client.fallback, client.timeout) = (self.fallback.clone(), self.timeout);
            asking.spawn(
                async move { (index, NodeStatus { found: client.reach(&name).await, name }) },
            );
        }
        found.extend(asking.join_all().await);
        found.sort_by_key(|(index, _)| *index);
        found.into_iter().map(|(_, status)| status).collect()
    }

    async fn reach(&mut self, name: &Name) -> Result<Reached, String> {
        let mut start = Instant::now();
        let (reply, report) = match self.report(name.as_str()).await {
            Ok((reply, report)) => (reply, Some(report)),
            Err(ClientError::Refused(reply)) if reply.code == Code::Unsupported => {
                start = Instant::now();
                (self.trace(name.as_str()).await.map_err(|error| error.to_string())?, None)
            }
            Err(ClientError::Refused(reply)) => (reply, None),
            Err(error) => return Err(error.to_string()),
        };
        let is_there = reply.path.last().is_some_and(|last| last.node == *name);
        let leaves = reply.path.last().and_then(|last| last.port).is_some_and(|to| !to.is_local());
        match reply.code.is_accepted() {
            true if is_there || leaves => Ok(Reached {
                time: start.elapsed(),
                hops: reply.path.len() - 1,
                report,
                handed_over: (!is_there).then(|| Verdict(&reply).to_string()),
            }),
            true => Err(format!("its name leads elsewhere: {}", Verdict(&reply))),
            false => Err(Verdict(&reply).to_string()),
        }
    }
}

#[cfg(feature = "cli")]
impl NodeStatus {
    /// `file` is the digest of the file that the others should have.
    pub(crate) fn to_json(&self, file: &str) -> serde_json::Value {
        use serde_json::json;

        let handed_over = self.found.as_ref().ok().and_then(|found| found.handed_over.as_ref());
        let reached = self.found.as_ref().ok().filter(|_| handed_over.is_none());
        let report = self.report();
        let links = report.into_iter().flat_map(|report| &report.links).map(|link| {
            json!({
                "port": link.port.number(),
                "neighbour": link.neighbour.as_str(),
                "up": link.state.as_ref().map(Result::is_ok),
                "reason": link.outage(),
            })
        });
        json!({
            "name": self.name.as_str(),
            "up": handed_over.is_none().then_some(reached.is_some()),
            "reason": self.found.as_ref().err().or(handed_over),
            "seconds": reached.map(|reached| reached.time.as_secs_f64()),
            "hops": reached.map(|reached| reached.hops),
            "version": report.map(|report| &report.version),
            "same_file": report.filter(|report| report.owner.is_none()).map(|report| report.file == file),
            "certificate_expires": report.and_then(Report::certificate_expiry),
            "queue": report.and_then(|report| report.queue).map(QueueSummary::to_json),
            "seals": report.and_then(|report| report.seals).map(|seals| seals.to_json()),
            "links": links.collect::<Vec<_>>(),
            "alarms": report.map(|report| &report.alarms),
            "warnings": report.map(|report| &report.warnings),
        })
    }
}
