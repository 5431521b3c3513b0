//! Starts two nodes, sends a message through one, and receives it at the other.

use outernet::{Client, Daemon, Network};

#[tokio::main]
#[expect(clippy::print_stdout, reason = "it is a short-lived example")]
async fn main() -> Result<(), Box<dyn std::error::Error>> {
    let base: u16 = std::env::args().nth(1).map_or(Ok(7600), |port| port.parse())?;
    let network = Network::parse(&format!(
        r#"
        links = [["HERE:1", "THERE:1"]]
        nodes.HERE.address = "127.0.0.1:{base}"
        nodes.THERE.address = "127.0.0.1:{}"
        "#,
        base.saturating_add(10)
    ))?;
    let mut builder = Daemon::builder(network);
    let mut mailbox = builder.mailbox("THERE");
    let daemon = builder.start().await?;

    // The sender hears nothing until the receiver has accepted the message.
    let receiver = tokio::spawn(async move { Some(mailbox.recv().await?.accept()) });
    let mut client = Client::connect(&format!("127.0.0.1:{base}")).await?;
    let reply = client.send("THERE", &b"Hello, far side."[..]).await?;
    let message = receiver.await?.ok_or("the node stopped")?;

    println!("{reply}\nTHERE got: {}", String::from_utf8_lossy(&message));
    daemon.shutdown().await;
    Ok(())
}
