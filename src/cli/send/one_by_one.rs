//! Plain `send`: one message at a time, with no ids, up to the first failure.

use std::path::Path;

use tokio_util::io::InspectReader;

use super::{
    Send,
    input::{Item, is_typed, open_message, size_of},
    report::{Reporter, status},
};
use crate::{
    Client, ClientError, Receipt, Reply,
    cli::{
        Failure,
        output::{self, Progress},
    },
    text::counted,
};

impl Send {
    pub(super) async fn one_by_one(self) -> Result<(), Failure> {
        // A mistyped name is found before anything is sent.
        let sizes = self.files.iter().map(|path| size_of(path)).collect::<Result<Vec<_>, _>>()?;
        let (mut client, mut route, reporter) = (self.node.client(), None, Reporter(&self));
        let receipt = |outcome| Receipt { id: Vec::new(), outcome, is_in_doubt: false };
        for (index, (path, size)) in self.files.iter().zip(sizes).enumerate() {
            let (outcome, size) = self.send_one(&mut client, route, path, size).await?;
            route = outcome.as_ref().ok().cloned();
            let (item, outcome) =
                (Item { size: size.into(), ..Item::of_path(path) }, receipt(outcome));
            reporter.print(&item, &outcome)?;
            let Err(error) = outcome.outcome() else { continue };

            let (mut message, later) =
                (reporter.explain(&item, &outcome), &self.files[index + 1..]);
            for path in later {
                reporter.print(&Item::of_path(path), &receipt(Err(ClientError::NotTried)))?;
            }
            if !later.is_empty() {
                message += &format!(
                    "\nStopped there, with {} not tried.",
                    counted(later.len(), "later file")
                );
            }
            return Err(Failure::Status(status(error), Some(message)));
        }
        Ok(())
    }

    /// Gives the outcome, and the bytes that were read.
    async fn send_one(
        &self,
        client: &mut Client,
        route: Option<Reply>,
        path: &Path,
        size: Option<u64>,
    ) -> Result<(Result<Reply, ClientError>, u64), Failure> {
        let typed = is_typed(path);
        if typed {
            output::note("Type the message, and end it with Ctrl-D.");
        }
        let input = open_message(path).await.map_err(Failure::BadInput)?;
        let (progress, mut sent) =
            ((!typed && self.member.is_none()).then(|| Progress::new(size)), 0);
        let input = InspectReader::new(input, |bytes| {
            sent += bytes.len() as u64;
            progress.iter().for_each(|progress| progress.reached(sent));
        });
        Ok((client.send_after(route, &self.destination, input).await, sent))
    }
}
