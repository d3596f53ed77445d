//! Flow control for one direction of one stream.

use crate::{MAX_DATA, WireError};

/// How many bytes a sender may have in flight on one stream.
pub const WINDOW: u32 = 1 << 20;

/// Charged for every frame, so that empty frames cannot pile up for free.
const FRAME_COST: u32 = 64;

/// The bytes in flight. Sender and receiver each keep one, and the two agree.
#[derive(Debug, Default)]
pub struct Window {
    in_flight: u32,
    consumed: u32,
}

impl Window {
    /// Whether a data frame of any legal size may be sent now.
    pub fn is_open(&self) -> bool {
        self.in_flight + cost(MAX_DATA) <= WINDOW
    }

    /// Accounts for a data frame that was sent or has arrived.
    pub fn spend(&mut self, length: usize) -> Result<(), WireError> {
        let total = self.in_flight + cost(length);
        if total > WINDOW {
            return Err(WireError::WindowOverrun);
        }
        self.in_flight = total;
        Ok(())
    }

    /// Sender: accepts credit from the receiver.
    pub fn refund(&mut self, credit: u32) -> Result<(), WireError> {
        self.in_flight = self.in_flight.checked_sub(credit).ok_or(WireError::WindowOverrun)?;
        Ok(())
    }

    /// Receiver: a frame has been used up. Returns credit to send, once enough has gathered.
    pub fn consume(&mut self, length: usize) -> Option<u32> {
        self.consumed += cost(length);
        (self.consumed >= WINDOW / 4).then(|| {
            self.in_flight = self.in_flight.saturating_sub(self.consumed);
            std::mem::take(&mut self.consumed)
        })
    }
}

fn cost(length: usize) -> u32 {
    length.min(WINDOW as usize) as u32 + FRAME_COST
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_receiver_that_keeps_up_never_stalls_the_sender() {
        let mut sender = Window::default();
        let mut receiver = Window::default();
        for length in (0..5000).map(|round| round * 7919 % (MAX_DATA + 1)) {
            assert!(sender.is_open());
            sender.spend(length).unwrap();
            receiver.spend(length).unwrap();
            if let Some(credit) = receiver.consume(length) {
                sender.refund(credit).unwrap();
            }
        }
    }

    #[test]
    fn empty_frames_and_unearned_credit_overrun() {
        let mut window = Window::default();
        assert_eq!(window.refund(1), Err(WireError::WindowOverrun));
        let accepted = (0..WINDOW).take_while(|_| window.spend(0).is_ok()).count();
        assert_eq!(accepted as u32, WINDOW / FRAME_COST);
    }
}
