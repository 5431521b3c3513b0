//! The nodes whose return a neighbour has yet to be told of.

use std::{collections::BTreeSet, mem};

use parking_lot::Mutex;
use tokio::sync::Notify;

use crate::protocol::Name;

/// So that their lines cannot fill a control connection. The others are found by the next try.
const MOST: usize = 32;

#[derive(Default)]
pub(crate) struct Returns {
    untold: Mutex<BTreeSet<Name>>,
    pub(crate) added: Notify,
}

impl Returns {
    pub(crate) fn add(&self, node: Name) {
        let mut untold = self.untold.lock();
        if untold.len() < MOST {
            untold.insert(node);
            self.added.notify_one();
        }
    }

    pub(crate) fn take(&self) -> BTreeSet<Name> {
        mem::take(&mut self.untold.lock())
    }
}
