//! Writes a long transcript while it is being made, which spares the memory to hold it.

use std::{
    sync::{Arc, OnceLock},
    thread,
};

use super::{Failure, output};
use crate::Batch;

/// A shorter file is played before a second reading of it would pay.
const LONG: usize = 8 << 20;

/// Large enough for few writes, and small enough to stay in the processor's cache.
const PIECE: usize = 128 * 1024;

#[derive(Default)]
pub(super) struct EarlyOutput {
    /// Set once the whole file has been read. A broken one must give no transcript at all.
    is_sound: Arc<OnceLock<bool>>,
    failure: OnceLock<Failure>,
}

impl EarlyOutput {
    /// Checks `batch` on another thread. Without one, nothing is written early.
    pub(super) fn start(&self, batch: &Arc<Batch>) {
        let (batch, is_sound) = (batch.clone(), self.is_sound.clone());
        if batch.size() >= LONG {
            _ = thread::Builder::new()
                .spawn(move || is_sound.set(batch.read_cases(&mut drop).is_ok()));
        }
    }

    /// Takes the transcript so far, if it is long enough and may go out.
    pub(super) fn take(&self, transcript: &mut Vec<u8>) {
        if transcript.len() >= PIECE {
            self.write(transcript);
        }
    }

    /// Takes the rest, if its start may have gone out, so that no note lands in the middle.
    pub(super) fn finish(self, transcript: &mut Vec<u8>) -> Result<(), Failure> {
        self.write(transcript);
        self.failure.into_inner().map_or(Ok(()), Err)
    }

    fn write(&self, transcript: &mut Vec<u8>) {
        if self.is_sound.get() == Some(&true) {
            if self.failure.get().is_none() {
                _ = output::result(&transcript).map_err(|failure| self.failure.set(failure));
            }
            transcript.clear();
        }
    }
}
