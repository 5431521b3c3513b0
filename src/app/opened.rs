//! The messages out of one envelope, each delivered as if it had come in a session.

use std::{collections::VecDeque, mem, sync::Arc};

use super::{
    arrived::Arrived,
    once::Once,
    sink::{SinkContext, failed_for_now},
};
use crate::{
    engine::{is_for_later, relative_path},
    protocol::{Item, Reply},
    store::{Content, Digest, DropOnDisk, Key},
    telemetry::log_delivery,
};

impl Once {
    /// Gives the outcome of each message. One that is refused for good does not stop the later ones.
    /// The error is a refusal for now, or says that it was told not to go on.
    pub(crate) async fn deliver_opened(
        &self,
        context: Arc<SinkContext>,
        mut messages: DropOnDisk<VecDeque<(Item, Content)>>,
        goes_on: impl Fn() -> bool,
    ) -> Result<Vec<Result<(), Reply>>, Reply> {
        let mut outcomes = Vec::with_capacity(messages.len());
        while !messages.is_empty() {
            if !outcomes.is_empty() && !goes_on() {
                return Err(failed_for_now("the rest of its messages must wait for the next try"));
            }
            let some = self.deliver_first(&context, &mut messages).await;
            if some.is_empty() {
                return Err(failed_for_now("none of its messages was tried"));
            }
            for (outcome, (item, _)) in
                some.into_iter().zip(std::iter::from_fn(|| messages.pop_front()))
            {
                let (node, destination) = (&context.heading.node, &context.heading.destination);
                match &outcome {
                    Ok(()) => {
                        log_delivery(node, Some(&self.origin), destination, item.size, &"delivered")
                    }
                    Err(refusal) if is_for_later(refusal) => return Err(refusal.clone()),
                    Err(refusal) => {
                        log_delivery(node, Some(&self.origin), destination, item.size, refusal)
                    }
                }
                outcomes.push(outcome);
            }
        }
        Ok(outcomes)
    }

    /// The outcomes of one or more from the front.
    async fn deliver_first(
        &self,
        context: &Arc<SinkContext>,
        messages: &mut VecDeque<(Item, Content)>,
    ) -> Vec<Result<(), Reply>> {
        if let Err(refusal) = self.check_name(&messages[0].0) {
            return vec![Err(refusal)];
        }
        if !self.target.takes_batches() {
            let first = self.arrive(context, &mut messages[0]);
            return vec![self.deliver_alone(context.clone(), first).await];
        }
        let batch = messages.iter_mut().take_while(|(item, _)| self.check_name(item).is_ok());
        let batch = batch.map(|message| self.arrive(context, message)).collect();
        self.deliver_together(context.clone(), batch).await
    }

    fn check_name(&self, item: &Item) -> Result<(), Reply> {
        match &item.name {
            Some(name) if self.target.keeps_names() => relative_path(name).map(drop),
            _ => Ok(()),
        }
    }

    /// A body in memory is copied, since its batch may end before it. One in a file is taken: the
    /// batch that it leads has an outcome for it.
    fn arrive(&self, context: &SinkContext, (item, content): &mut (Item, Content)) -> Arrived {
        let content = match content {
            Content::Bytes(bytes) => Content::Bytes(bytes.clone()),
            file => mem::replace(file, Content::Bytes(Vec::new())),
        };
        Arrived {
            label: item.label().into(),
            key: Key::new(&self.origin, &context.heading.destination, &item.id),
            content,
            digest: Digest { size: item.size, hash: item.hash.into() },
        }
    }
}
