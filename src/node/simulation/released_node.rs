//! A model of how release 0.1.0 routes a `TO`: by its table alone, and with 300 for newer lines.

use std::{io, sync::Arc, time::Duration};

use tokio::{
    io::{AsyncBufReadExt, AsyncWriteExt, BufReader},
    time::timeout,
};

use super::{plan::Plan, reach::World};
use crate::{
    engine::Topology,
    protocol::{Capabilities, Code, Port, Reply, Via},
    routing::Destination,
    transport::{BoxFuture, MemoryStream},
};

/// Boxed, because a dial from here can start another of these.
pub(super) fn serve(
    world: Arc<World>,
    node: usize,
    port: Port,
    stream: MemoryStream,
) -> BoxFuture<io::Result<()>> {
    Box::pin(async move {
        let (mut lines, mut via) = (BufReader::new(stream).lines(), Via::default());
        while let Some(line) = lines.next_line().await? {
            let reply = match line.split_once(':') {
                Some(("VIA", nodes)) => {
                    via = Via::parse(nodes.as_bytes()).unwrap();
                    Code::Forwarded.into()
                }
                Some(("TO", to)) => route(&world, node, port, &via, to).await,
                None if line == "QUIT" => Code::SessionEnded.into(),
                _ => Code::UnknownCommand.into(),
            };
            lines.get_mut().write_all(format!("{reply}\n").as_bytes()).await?;
        }
        Ok(())
    })
}

async fn route(world: &Arc<World>, node: usize, arrived_on: Port, via: &Via, to: &str) -> Reply {
    let router = world.network.router(node);
    let port = match router.decide(arrived_on, via.nodes(), Destination::parse(to)) {
        Ok(port) => port,
        Err(refusal) => return refusal.reply(&router),
    };
    let offer = async {
        let Some(far) = Plan::far_end(port) else { return Some(Code::Delivered.into()) };
        let stream = timeout(Duration::from_secs(3), world.clone().dial(node, far)).await;
        let mut lines = BufReader::new(stream.ok()?.ok()?).lines();
        let offer = format!("VIA:{}\nTO:{to}\n", via.through(router.name).as_str());
        lines.get_mut().write_all(offer.as_bytes()).await.ok()?;
        lines.next_line().await.ok()??;
        let answer = lines.next_line().await.ok()?? + "\n";
        assert!(!answer.contains("down="), "a released node cannot read {answer}");
        Capabilities::VIA.decode(&mut answer.as_bytes(), 9999).unwrap()
    };
    offer.await.unwrap_or(Code::Unreachable.into()).after(router.name, Some(port))
}
