//! What became of one message, in words or as JSON.

use bytesize::ByteSize;
use serde_json::json;

use super::{Send, input::Item};
use crate::{
    ClientError, Code, Hop, Receipt, Reply,
    cli::{Failure, many::named, output},
    engine::Verdict,
    protocol::{FailureKind, Reason},
    text::quoted,
};

pub(super) struct Reporter<'a>(pub(super) &'a Send);

impl Reporter<'_> {
    /// Writes a success to standard output, and with `--json` a failure too.
    pub(super) fn print(&self, item: &Item, receipt: &Receipt) -> Result<(), Failure> {
        let verdict = match receipt.outcome() {
            _ if self.0.json => return output::result(self.to_json(item, receipt)),
            Ok(reply) if reply.path().is_empty() => "accepted".into(),
            Ok(reply) => Verdict(reply).to_string(),
            Err(_) => return Ok(()),
        };
        let line = format!("{}: {} {verdict}\n", item.shown, ByteSize(item.size.get()));
        output::result(named(self.0.member.as_ref(), &line))
    }

    /// A failure, and what to do about it.
    pub(super) fn explain(&self, item: &Item, receipt: &Receipt) -> String {
        let Err(error) = receipt.outcome() else { return String::new() };
        format!("{}: {}\n{}", item.shown, self.0.node.explain(error), self.advice(receipt))
    }

    fn advice(&self, receipt: &Receipt) -> String {
        let refusal = refusal_in(receipt);
        let reason = refusal.and_then(Reply::typed_reason);
        match refusal.map(Reply::code) {
            _ if refusal.is_some_and(|refusal| refusal.kind == Some(FailureKind::Unknown)) => {
                "It may have been delivered, and it will not be run again under this id.".into()
            }
            _ if receipt.may_have_arrived() && self.has_own_id(receipt) => {
                "It may have been delivered. It is safe to run this command again.".into()
            }
            _ if receipt.may_have_arrived() => {
                "It may have been delivered, so sending it again could deliver it twice.".into()
            }
            _ if matches!(reason, Some(Reason::NoMainApplication | Reason::OnlyTransfers)) => {
                "It was not delivered.".into()
            }
            Some(Code::NoRoute | Code::SamePort | Code::Loop) => format!(
                "It was not delivered. No route leads to {}, so check that and the network file.",
                quoted(&self.0.destination)
            ),
            _ if refusal.is_some_and(|refusal| refusal.kind == Some(FailureKind::Final)) => {
                "It was not delivered, and it will fail again until that cause is mended.".into()
            }
            Some(Code::ApplicationFailed) => {
                "It was not delivered. It is safe to send again, unless \
                a program there did part of its work."
                    .into()
            }
            _ => "It was not delivered, and it is safe to send again.".into(),
        }
    }

    fn has_own_id(&self, receipt: &Receipt) -> bool {
        self.0.id.is_some() && !receipt.id.is_empty()
    }

    fn to_json(&self, item: &Item, receipt: &Receipt) -> String {
        let outcome = match receipt.outcome() {
            Ok(reply) if reply.code == Code::Queued => "queued",
            Ok(reply) if reply.code == Code::Delivered => "delivered",
            Ok(reply) if reply.path().last().is_some_and(|end| end.port() == Some(0)) => {
                "delivered"
            }
            Ok(_) => "written",
            Err(_) if receipt.may_have_arrived() => "unknown",
            Err(_) => "refused",
        };
        let reply = receipt.outcome().ok().or(refusal_in(receipt));
        let text =
            |bytes: &[u8]| (!bytes.is_empty()).then(|| String::from_utf8_lossy(bytes).into_owned());
        let mut object = json!({
            "outcome": outcome,
            "code": reply.map(|reply| reply.code.number()),
            "path": reply.into_iter().flat_map(Reply::path).map(Hop::to_string).collect::<Vec<_>>(),
            "reason": receipt.outcome().err().map(|error| self.0.node.explain(error)),
            "id": text(&receipt.id),
            "name": item.name.as_deref().and_then(text),
            "safe_to_retry": outcome == "refused" || self.has_own_id(receipt),
        });
        if let Some(member) = &self.0.member {
            object["node"] = member.as_str().into();
        }
        output::json_line(&object)
    }
}

fn refusal_in(receipt: &Receipt) -> Option<&Reply> {
    if let Err(ClientError::Refused(refusal)) = receipt.outcome() { Some(refusal) } else { None }
}

/// The command's exit status after `error`.
pub(super) fn status(error: &ClientError) -> u8 {
    if matches!(error, ClientError::Usage(_) | ClientError::Message(_)) { 2 } else { 1 }
}
