//! A terminal's receiver and a plain link's peer: slow readers that confirm nothing.

use std::time::Duration;

use bytes::BytesMut;
use fastrand::Rng;
use tokio::{io::AsyncReadExt, time::sleep};
use tokio_util::codec::Decoder;

use crate::{
    protocol::{Codec, Command, Frame, unescape},
    transport::MemoryStream,
};

/// Reads to the end of `stream`, and gives `arrive` each whole body.
pub(super) async fn read_bodies(
    mut stream: MemoryStream,
    name: &str,
    mut random: Rng,
    mut arrive: impl FnMut(Vec<u8>),
) {
    let (mut codec, mut input, mut body) = (Codec::new(99), BytesMut::new(), Vec::new());
    let mut in_session = false;
    while stream.read_buf(&mut input).await.is_ok_and(|length| length > 0) {
        while let Some(frame) = codec.decode(&mut input).unwrap() {
            match frame {
                Frame::Command(Command::To(destination)) => {
                    assert_eq!(destination, name);
                    in_session = true;
                }
                Frame::Command(Command::Quit) => in_session = false,
                Frame::Command(Command::Data) => assert!(in_session, "DATA came with no TO"),
                Frame::Command(command) => assert_eq!(command, Command::Digits),
                Frame::Body { chunk, last } => {
                    unescape(&chunk, &mut body);
                    if last {
                        arrive(std::mem::take(&mut body));
                    }
                }
            }
        }
        if random.u8(..4) == 0 {
            sleep(Duration::from_millis(random.u64(..10))).await;
        }
    }
}
