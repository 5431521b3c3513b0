//! Where a node hands over the streams that are about its fleet, and not for an application.

use std::net::IpAddr;

use parking_lot::Mutex;
use tokio::sync::mpsc;

use crate::{
    protocol::{Name, PublicKey, Report},
    transport::Stream,
};

pub(super) enum Visitor {
    /// Through a seal, which has proved the name.
    Member(Name, Stream),
    /// At the `public` address. It may only talk to the owner.
    Guest(PublicKey, Stream),
}

pub(super) struct Reception {
    pub(super) visitors: mpsc::Sender<Visitor>,
    /// Adds what is known of views to the node's whole report.
    pub(super) annotate: Box<dyn Fn(&mut Report) + Send + Sync>,
    /// Where the owner has last dialled this node from.
    pub(super) owner_seen_at: Mutex<Option<IpAddr>>,
}
