//! The admin server, or a refusal in a build that leaves it out.

#[cfg(not(feature = "admin"))]
pub(super) use absent::Admin;

#[cfg(feature = "admin")]
pub(super) use crate::view::Admin;

pub(super) const DEFAULT_ADMIN: &str = "127.0.0.1:7080";

#[cfg(not(feature = "admin"))]
mod absent {
    use std::{io, sync::Arc};

    use tokio::task::JoinSet;

    use crate::{protocol::Endpoint, telemetry::Telemetry};

    /// There is no value of this type.
    pub(in crate::cli) enum Admin {}

    impl Admin {
        pub(in crate::cli) async fn bind(_: &Endpoint, _: Arc<Telemetry>) -> io::Result<Self> {
            Err(io::Error::other("this build has no `admin` feature"))
        }

        pub(in crate::cli) fn url(&self) -> String {
            match *self {}
        }

        pub(in crate::cli) fn serve(self) -> JoinSet<()> {
            match self {}
        }
    }
}
