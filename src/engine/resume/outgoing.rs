//! The direction that this end writes. Each byte is kept until the other end has it.

use std::{collections::VecDeque, mem};

use bytes::{Buf, Bytes};

use super::{
    Transmit, Violation,
    budget::{FREE_WINDOW, Share, WindowBudget},
};
use crate::protocol::{Ack, Segment};

/// The most that waits for the path. More would only delay what is written next.
const MOST_UNSENT: usize = 256 * 1024;

/// Memory is freed a chunk at a time, so none is larger.
const LARGEST_CHUNK: usize = 64 * 1024;

/// What a chunk costs beside its bytes, so that tiny writes cannot outgrow the budget.
const CHUNK_COST: usize = 64;

#[derive(Debug)]
pub(super) struct Outgoing {
    /// The bytes from `acknowledged` to `sent`.
    in_flight: VecDeque<Bytes>,
    /// The bytes from `sent` to `written`.
    unsent: VecDeque<Bytes>,
    acknowledged: u64,
    sent: u64,
    written: u64,
    /// How far `written` may go.
    credit: u64,
    epoch: u8,
    finish: Finish,
    written_at_last_beat: u64,
    /// What to ask of the other end, once all is sent.
    request: Option<Segment>,
    /// `written`, when the other end was last asked for room.
    asked_at: Option<u64>,
    share: Share,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Finish {
    NotYet,
    Unsent,
    Sent,
    Acknowledged,
}

impl Outgoing {
    pub(super) fn new(budget: &WindowBudget) -> Self {
        Self {
            in_flight: VecDeque::new(),
            unsent: VecDeque::new(),
            acknowledged: 0,
            sent: 0,
            written: 0,
            credit: FREE_WINDOW as u64,
            epoch: 0,
            finish: Finish::NotYet,
            written_at_last_beat: 0,
            request: None,
            asked_at: None,
            share: Share::new(budget),
        }
    }

    pub(super) fn acknowledged(&self) -> u64 {
        self.acknowledged
    }

    /// The memory that the chunks take.
    pub(super) fn held(&self) -> usize {
        let chunks = self.in_flight.len() + self.unsent.len();
        (self.written - self.acknowledged) as usize + chunks * CHUNK_COST
    }

    /// Takes as much of `bytes` as there is room for.
    pub(super) fn write(&mut self, bytes: &[u8]) -> usize {
        let mut count = 0;
        for chunk in bytes.chunks(LARGEST_CHUNK) {
            let length = self.make_room(chunk.len());
            if length > 0 {
                self.unsent.push_back(Bytes::copy_from_slice(&chunk[..length]));
                self.written += length as u64;
                count += length;
            }
            if length < chunk.len() {
                break;
            }
        }
        count
    }

    /// How many of `wanted` bytes may be written. If only the other end can make more room, it
    /// is asked to.
    fn make_room(&mut self, wanted: usize) -> usize {
        let wanted = wanted.min(MOST_UNSENT.saturating_sub((self.written - self.sent) as usize));
        let credited = (self.credit - self.written).min(wanted as u64) as usize;
        let held = self.held();
        let allowed = self.share.resize(held, held + CHUNK_COST + credited);
        let room = allowed.saturating_sub(held + CHUNK_COST);
        if room == 0 && wanted > 0 && self.asked_at.replace(self.written) != Some(self.written) {
            self.request = Some(if credited == 0 { Segment::Blocked } else { Segment::Ping });
        }
        room
    }

    pub(super) fn finish(&mut self) {
        if self.finish == Finish::NotYet {
            self.finish = Finish::Unsent;
        }
    }

    pub(super) fn is_finished(&self) -> bool {
        self.finish != Finish::NotYet
    }

    /// Whether the other end has read every byte, and knows that no more will come.
    pub(super) fn is_delivered(&self) -> bool {
        self.finish == Finish::Acknowledged
    }

    /// Takes the other end's word that it has all, though the acknowledgement was lost.
    pub(super) fn on_done(&mut self) -> Result<(), Violation> {
        self.on_ack(Ack { received: self.written + 1, credit: 0, epoch: self.epoch })
    }

    pub(super) fn on_ack(&mut self, ack: Ack) -> Result<(), Violation> {
        // The finish may have arrived on an earlier path, and been counted only now.
        let has_sent_finish = self.is_finished() && self.sent == self.written;
        if ack.received < self.acknowledged || ack.received > self.sent + u64::from(has_sent_finish)
        {
            return Err(Violation::CountOutsideBuffer);
        }
        if ack.received > self.sent {
            self.finish = Finish::Acknowledged;
        }
        let received = ack.received.min(self.sent);
        let mut count = (received - mem::replace(&mut self.acknowledged, received)) as usize;
        while let Some(oldest) = self.in_flight.front_mut().filter(|_| count > 0) {
            let length = count.min(oldest.len());
            oldest.advance(length);
            count -= length;
            if oldest.is_empty() {
                self.in_flight.pop_front();
            }
        }
        self.share.resize(self.held(), 0);
        if ack.epoch == self.epoch {
            self.credit = self.credit.max(ack.credit);
        }
        Ok(())
    }

    pub(super) fn on_new_path(&mut self) {
        self.epoch = 0;
        self.asked_at = None;
    }

    /// Has all that is not acknowledged sent again.
    pub(super) fn rewind(&mut self) {
        self.in_flight.append(&mut self.unsent);
        self.unsent = mem::take(&mut self.in_flight);
        self.sent = self.acknowledged;
        if self.finish == Finish::Sent {
            self.finish = Finish::Unsent;
        }
    }

    /// Credit is memory that the other end has set aside, so a slow writer gives it back.
    pub(super) fn on_beat(&mut self) {
        let lately = self.written - mem::replace(&mut self.written_at_last_beat, self.written);
        let is_slow = lately < FREE_WINDOW as u64;
        if is_slow && self.credit - self.written > FREE_WINDOW as u64 {
            self.request.get_or_insert(Segment::Idle);
        }
        if is_slow {
            self.in_flight.shrink_to_fit();
            self.unsent.shrink_to_fit();
        }
    }

    pub(super) fn ping(&mut self) {
        self.request.get_or_insert(Segment::Ping);
    }

    pub(super) fn written(&self) -> u64 {
        self.written
    }

    pub(super) fn has_output(&self) -> bool {
        self.sent < self.written || self.finish == Finish::Unsent || self.request.is_some()
    }

    pub(super) fn transmit(&mut self, out: &mut Transmit) {
        let mut length = 0;
        let fits = |chunk: &&Bytes| {
            length += chunk.len();
            length <= MOST_UNSENT
        };
        let count = self.unsent.iter().take_while(fits).count();
        out.data.extend(self.unsent.drain(..count));
        self.in_flight.extend(out.data.iter().cloned());
        let length: usize = out.data.iter().map(Bytes::len).sum();
        if length > 0 {
            Segment::Data(length as u32).encode(&mut out.before);
            self.sent += length as u64;
        }
        if self.sent < self.written {
            return;
        }
        if self.finish == Finish::Unsent {
            Segment::Finish.encode(&mut out.after);
            self.finish = Finish::Sent;
        }
        if let Some(request) = self.request.take() {
            request.encode(&mut out.after);
            if request == Segment::Idle {
                self.credit = self.credit.min(self.written + FREE_WINDOW as u64);
                self.epoch = self.epoch.wrapping_add(1);
            }
        }
    }

    /// Drops what nobody will read.
    pub(super) fn discard(&mut self) {
        self.in_flight = VecDeque::new();
        self.unsent = VecDeque::new();
        self.sent = self.written;
        self.acknowledged = self.written;
        self.request = None;
        self.share.resize(0, 0);
    }
}
