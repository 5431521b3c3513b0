//! A next hop that knows only the statement's three commands.

use std::{io, mem};

use bytes::BytesMut;
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::TcpStream,
};
use tokio_util::codec::Decoder;

use crate::protocol::{Code, Codec, Command, Frame};

const LONGEST_LINE: usize = 64 * 1024;
/// Of each body, so much is passed to the listener.
const LONGEST_BODY: usize = 4 << 20;

/// A command that a next hop has been sent. `to` is the destination of its connection's session.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) enum Heard {
    To(Vec<u8>),
    /// The body is still escaped.
    Data {
        to: Option<Vec<u8>>,
        body: Vec<u8>,
    },
    Quit {
        to: Option<Vec<u8>>,
    },
    /// The connection has ended in mid-body.
    CutOff {
        body: Vec<u8>,
    },
    /// A line that neither the statement nor a node has.
    Nonsense(Vec<u8>),
}

/// What a next hop does about a command.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub(super) enum Answer {
    /// It accepts what it can.
    #[default]
    Usual,
    With(Code),
    HangUp,
    Silence,
}

/// Answers `stream` until it ends.
pub(super) async fn serve(
    mut stream: TcpStream,
    mut hear: impl FnMut(Heard) -> Answer,
) -> io::Result<()> {
    let (mut codec, mut input, mut replies) =
        (Codec::new(LONGEST_LINE), BytesMut::new(), Vec::new());
    let (mut to, mut body) = (None, None::<Vec<u8>>);
    while stream.read_buf(&mut input).await.is_ok_and(|length| length > 0) {
        loop {
            let line = input
                .iter()
                .take(200)
                .take_while(|&&byte| byte != b'\n')
                .copied()
                .collect::<Vec<_>>();
            let Some(frame) = codec.decode(&mut input)? else { break };
            let (heard, code) = match frame {
                Frame::Command(Command::To(name)) => {
                    (Some(Heard::To(to.insert(name.to_vec()).clone())), Code::Delivered)
                }
                Frame::Command(Command::Quit) => {
                    let code = if to.is_some() { Code::SessionEnded } else { Code::NoSession };
                    (Some(Heard::Quit { to: to.take() }), code)
                }
                Frame::Command(Command::Data) => {
                    body = Some(Vec::new());
                    continue;
                }
                Frame::Body { chunk, last } => {
                    let whole = body.get_or_insert_default();
                    whole.extend(chunk.iter().take(LONGEST_BODY - whole.len()));
                    if !last {
                        continue;
                    }
                    let heard = Heard::Data { to: to.clone(), body: mem::take(whole) };
                    body = None;
                    (Some(heard), if to.is_some() { Code::Delivered } else { Code::NoSession })
                }
                Frame::Command(Command::Via(_) | Command::With(_)) => (None, Code::UnknownCommand),
                Frame::Command(_) => (
                    (!line.starts_with(b"LINK:")).then_some(Heard::Nonsense(line)),
                    Code::UnknownCommand,
                ),
            };
            match heard.map(&mut hear).unwrap_or_default() {
                Answer::Usual => replies.extend(code.line()),
                Answer::With(code) => {
                    to.take_if(|_| code == Code::NoRoute);
                    replies.extend(code.line());
                }
                Answer::HangUp => return Ok(()),
                Answer::Silence => {}
            }
        }
        // A proxy need not read these, and may have closed the connection already.
        _ = stream.write_all(&mem::take(&mut replies)).await;
    }
    body.into_iter()
        .for_each(|body| _ = hear(Heard::CutOff { body: [&body, &input[..]].concat() }));
    Ok(())
}
