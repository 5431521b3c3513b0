//! What the members of a fleet may ask of each other, and what a refusal is worth there.

use super::session::Route;
use crate::{
    protocol::{Code, FLEET_APPLICATION, FailureKind, Mode, Name, Origin, Reply},
    routing::split_application,
};

impl Route {
    /// Whether this is a talk between a member and its owner.
    pub(crate) fn is_for_fleet(&self) -> bool {
        self.with.mode == Mode::Stream
            && split_application(&self.destination).1 == Some(FLEET_APPLICATION)
    }
}

/// A node's links show who else is in the fleet, so only its owner and its own users get them all.
pub(crate) fn gets_whole_report(asker: Option<&Origin>, node: &Name, owner: &Name) -> bool {
    asker.is_some_and(|asker| asker.port.is_local() && [node, owner].contains(&&asker.node))
}

/// The last node's `refusal` of a session that the first node's view allows. One of the two has
/// yet to get its new view, so a queue must try again.
pub(crate) fn from_node_behind(refusal: Reply) -> Reply {
    if !matches!(refusal.code, Code::NoRoute | Code::Forbidden) {
        return refusal;
    }
    let why = format!("{}; a change has yet to reach it", refusal.reason().unwrap_or("no route"));
    refusal.because(why).of_kind(FailureKind::Temporary)
}
