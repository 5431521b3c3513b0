//! The direction that this end reads. It grants only credit that it has the memory for, so input
//! can always be taken off the path.

use std::{collections::VecDeque, mem};

use bytes::{Buf, BytesMut};

use super::{
    Violation,
    budget::{FREE_WINDOW, HEAD_START, LARGEST_WINDOW, Share, WindowBudget},
};
use crate::protocol::Ack;

/// Bytes join a block that is shorter than this, so that tiny segments cost no more than large ones.
const SMALL_BLOCK: usize = 4096;

#[derive(Debug)]
pub(super) struct Incoming {
    /// The bytes from `read` to `received`.
    blocks: VecDeque<BytesMut>,
    read: u64,
    received: u64,
    /// How far `received` may go.
    credit: u64,
    /// How far the credit is kept ahead of `read`.
    window: usize,
    epoch: u8,
    is_finished: bool,
    /// The count in the last acknowledgement.
    acknowledged: u64,
    owes_ack: bool,
    is_sender_blocked: bool,
    /// The credit before the window last grew. A sender that stops there has yet to hear of that.
    outgrown: u64,
    share: Share,
}

impl Incoming {
    pub(super) fn new(budget: &WindowBudget) -> Self {
        Self {
            blocks: VecDeque::new(),
            read: 0,
            received: 0,
            credit: FREE_WINDOW as u64,
            window: FREE_WINDOW,
            epoch: 0,
            is_finished: false,
            acknowledged: 0,
            owes_ack: false,
            is_sender_blocked: false,
            outgrown: 0,
            share: Share::new(budget),
        }
    }

    pub(super) fn unread(&self) -> usize {
        (self.received - self.read) as usize
    }

    /// Whether the stream has finished, and every byte is read.
    pub(super) fn is_at_end(&self) -> bool {
        self.is_finished && self.unread() == 0
    }

    /// The finish counts only once all is read, so that a reader's failure still reaches the writer.
    pub(super) fn count(&self) -> u64 {
        self.received + u64::from(self.is_at_end())
    }

    pub(super) fn on_data(&mut self, bytes: &[u8]) -> Result<(), Violation> {
        if self.is_finished || bytes.len() as u64 > self.credit - self.received {
            return Err(Violation::DataWithoutCredit);
        }
        match self.blocks.back_mut() {
            Some(last) if last.len() + bytes.len() <= SMALL_BLOCK => last.extend_from_slice(bytes),
            _ => self.blocks.push_back(bytes.into()),
        }
        self.received += bytes.len() as u64;
        Ok(())
    }

    pub(super) fn on_finish(&mut self) {
        self.is_finished = true;
        self.shrink();
    }

    pub(super) fn on_blocked(&mut self) {
        self.is_sender_blocked = self.received > self.outgrown;
        self.grow_if_starved();
    }

    pub(super) fn on_idle(&mut self) {
        self.epoch = self.epoch.wrapping_add(1);
        self.shrink();
    }

    pub(super) fn on_new_path(&mut self) {
        self.epoch = 0;
        self.owes_ack = true;
    }

    pub(super) fn give_head_start(&mut self) {
        if self.window < HEAD_START && !self.is_finished && self.share.can_spare_head_start() {
            self.window = HEAD_START;
            self.owes_ack = true;
        }
    }

    pub(super) fn ask_for_ack(&mut self) {
        self.owes_ack = true;
    }

    fn shrink(&mut self) {
        self.window = FREE_WINDOW;
        self.credit = self.credit.min(self.received + FREE_WINDOW as u64);
        self.outgrown = 0;
        self.is_sender_blocked = false;
        self.owes_ack = true;
        self.blocks.shrink_to_fit();
    }

    /// If both the writer and the reader wait, the window is too small for the path. It opens all
    /// the way, since each step would cost a round trip.
    fn grow_if_starved(&mut self) {
        if self.unread() == 0 && mem::take(&mut self.is_sender_blocked) {
            self.window = LARGEST_WINDOW;
            self.outgrown = self.credit;
        }
    }

    /// Gives `take` the next bytes, at most `most` in all, and returns how many.
    pub(super) fn read(&mut self, most: usize, mut take: impl FnMut(&[u8])) -> usize {
        let mut count = 0;
        while let Some(oldest) = self.blocks.front_mut().filter(|_| count < most) {
            let length = oldest.len().min(most - count);
            take(&oldest[..length]);
            oldest.advance(length);
            count += length;
            if oldest.is_empty() {
                self.blocks.pop_front();
            }
        }
        self.read += count as u64;
        self.grow_if_starved();
        count
    }

    pub(super) fn has_news(&self) -> bool {
        self.count() > self.acknowledged
    }

    /// Whether an acknowledgement is worth a write of its own.
    pub(super) fn is_ack_due(&self) -> bool {
        let step = self.window as u64 / 4;
        self.owes_ack
            || (self.is_at_end() && self.has_news())
            || self.count() >= self.acknowledged + step
            || self.read + self.window as u64 >= self.credit + step
    }

    pub(super) fn ack(&mut self) -> Ack {
        let promised = (self.credit - self.read) as usize;
        let granted = self.share.resize(promised, self.window);
        self.window = self.window.min(granted);
        self.credit = self.read + granted as u64;
        self.acknowledged = self.count();
        self.owes_ack = false;
        Ack { received: self.acknowledged, credit: self.credit, epoch: self.epoch }
    }
}
