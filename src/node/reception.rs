//! Where a node hands over what is about its fleet, and not for an application.

use std::net::IpAddr;

use parking_lot::Mutex;
use tokio::sync::{mpsc, oneshot};

use crate::{
    protocol::{Finding, Name, PublicKey, Report},
    store::Claim,
    transport::Stream,
};

pub(super) enum Visitor {
    /// Through a seal, which has proved the name.
    Member(Name, Stream),
    /// At the `public` address. It may only talk to the owner.
    Guest(PublicKey, Stream),
    /// Out of an envelope of the owner's. The error says why the node does not run it.
    View(String, oneshot::Sender<Result<(), String>>),
    /// What that member has made of the views that were carried to it, and the claim on their queue.
    ViewReceipt(Name, Vec<Finding>, Claim),
}

pub(super) struct Reception {
    pub(super) visitors: mpsc::Sender<Visitor>,
    /// Adds what is known of views to the node's whole report.
    pub(super) annotate: Box<dyn Fn(&mut Report) + Send + Sync>,
    /// Where the owner has last dialled this node from.
    pub(super) owner_seen_at: Mutex<Option<IpAddr>>,
}
