//! The routing of a batch file's nodes, which have a table and no network file.

use std::sync::LazyLock;

use super::driver::proxy_name;
use crate::{
    engine::{Member, Mesh, Place, Router},
    protocol::{Name, Port},
    routing::Table,
};

pub(super) fn router<'a>(name: &'a Name, table: &'a Table, hop_limit: usize) -> Router<'a> {
    static NO_FILE: LazyLock<NoFile> = LazyLock::new(|| NoFile(proxy_name(), Table::default()));
    Router { name, table, hop_limit, place: Place { mesh: &*NO_FILE, node: 0 } }
}

/// It has no links, and so no detour.
struct NoFile(Name, Table);

impl Mesh for NoFile {
    fn position(&self, _: &str) -> Option<usize> {
        None
    }

    fn member(&self, _: usize) -> Member<'_> {
        Member { name: &self.0, table: &self.1, links: &[], is_transit: true, has_store: false }
    }

    fn has_port(&self, _: usize, _: Port) -> bool {
        false
    }

    fn has_failover(&self) -> bool {
        false
    }
}
