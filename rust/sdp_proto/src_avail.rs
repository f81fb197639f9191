// SPDX-License-Identifier: GPL-2.0

//! The source's side of a zero-copy write: REG_MR, SrcAvail, the sink's answer, and LOCAL_INV.
//!
//! The writer sleeps until the LOCAL_INV has completed, since until then the peer can read its
//! pages. The MR is then kept for the next write.

use crate::frame::{SrcAvail, MAX_HEAD_LEN};
use crate::io::MAX_COPIED_FRAME;
use crate::reason::BrokenInvariant;
use crate::sdp_state::SdpState;

/// How many of the buffer's first bytes a SrcAvail carries as payload.
pub const INLINE_LEN: usize = MAX_COPIED_FRAME - MAX_HEAD_LEN;

/// A writer's buffer, ready to be advertised.
pub struct Offer<M> {
    /// The MR, mapped to the buffer and not yet registered.
    pub mr: M,
    /// What the peer is told. The buffer is longer than [`INLINE_LEN`].
    pub src_avail: SrcAvail,
    /// A copy of the buffer's first bytes.
    pub inline: [u8; INLINE_LEN],
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Step {
    Idle,
    /// REG_MR waits for earlier data to go, and for credits.
    RegMr,
    SendSrcAvail,
    AwaitSink,
    /// LOCAL_INV waits for the MR to come back from REG_MR.
    LocalInv,
    AwaitLocalInv,
}

/// The next WR to stage.
pub(crate) enum Wr<'a, M> {
    RegMr(M),
    SrcAvail(SrcAvail, &'a [u8]),
    LocalInv(M),
}

pub(crate) struct SrcAvailTx<M> {
    step: Step,
    /// `None` while the send queue or the writer has it.
    mr: Option<M>,
    src_avail: SrcAvail,
    inline: [u8; INLINE_LEN],
    /// How much the peer has taken, once that is final.
    taken: usize,
}

impl<M> SrcAvailTx<M> {
    pub(crate) fn new() -> Self {
        Self {
            step: Step::Idle,
            mr: None,
            src_avail: SrcAvail::default(),
            inline: [0; INLINE_LEN],
            taken: 0,
        }
    }

    pub(crate) fn start(&mut self, offer: Offer<M>) {
        *self = Self {
            step: Step::RegMr,
            mr: Some(offer.mr),
            src_avail: offer.src_avail,
            inline: offer.inline,
            ..Self::new()
        };
    }

    /// Whether the writer must keep waiting.
    #[inline]
    pub(crate) fn is_pending(&self) -> bool {
        self.step != Step::Idle
    }

    /// How much the peer has taken so far, the inline bytes included.
    pub(crate) fn taken(&self, sdp: Option<&SdpState>) -> usize {
        match sdp {
            Some(sdp) if self.step == Step::AwaitSink => sdp.source().taken() as usize,
            _ => self.taken,
        }
    }

    /// Stops waiting for the sink. Returns how many bytes of the stream it has taken.
    pub(crate) fn settle(&mut self, sdp: &SdpState) -> usize {
        if self.step != Step::AwaitSink {
            return 0;
        }
        self.step = Step::LocalInv;
        self.taken = sdp.source().taken() as usize;
        self.taken
    }

    /// Takes the next step, if it can be taken now. `is_next` says that no older data is unsent.
    #[inline]
    pub(crate) fn next_wr(&mut self, sdp: &SdpState, is_next: bool) -> Option<Wr<'_, M>> {
        match self.step {
            Step::RegMr if is_next && sdp.allows_data() => {
                let mr = self.mr.take()?;
                self.step = Step::SendSrcAvail;
                Some(Wr::RegMr(mr))
            }
            Step::SendSrcAvail if sdp.allows_data() => {
                self.step = Step::AwaitSink;
                let room = sdp.peer_size().saturating_sub(MAX_HEAD_LEN);
                let payload = self.inline.get(..room).unwrap_or(&self.inline);
                Some(Wr::SrcAvail(self.src_avail, payload))
            }
            Step::LocalInv => {
                let mr = self.mr.take()?;
                self.step = Step::AwaitLocalInv;
                Some(Wr::LocalInv(mr))
            }
            _ => None,
        }
    }

    /// Takes the completion of REG_MR or LOCAL_INV.
    pub(crate) fn completed(&mut self, mr: Option<M>) -> Result<(), BrokenInvariant> {
        self.mr = Some(mr.ok_or(BrokenInvariant)?);
        if self.step == Step::AwaitLocalInv {
            self.step = Step::Idle;
        }
        Ok(())
    }

    /// Gets the writer its buffer back as soon as possible.
    pub(crate) fn cancel(&mut self, sdp: &mut SdpState) {
        match self.step {
            Step::RegMr => self.step = Step::Idle,
            Step::SendSrcAvail => self.step = Step::LocalInv,
            Step::AwaitSink => sdp.source_mut().cancel(),
            Step::Idle | Step::LocalInv | Step::AwaitLocalInv => {}
        }
    }

    pub(crate) fn has_mr(&self) -> bool {
        self.mr.is_some()
    }

    pub(crate) fn take_mr(&mut self) -> Option<M> {
        self.mr.take()
    }

    pub(crate) fn keep_mr(&mut self, mr: M) {
        self.mr = Some(mr);
    }

    /// Lets the writer go, once the QP and the MR are gone.
    pub(crate) fn qp_destroyed(&mut self) {
        self.step = Step::Idle;
    }
}

/// Has large writes copied for a while, after the peer has not read one to its end.
#[derive(Default)]
pub struct ZcopyBackoff {
    writes_left: u32,
    last_penalty: u32,
}

impl ZcopyBackoff {
    /// Counts a large write. Returns whether it should try zero copy.
    pub fn allows(&mut self) -> bool {
        let is_allowed = self.writes_left == 0;
        self.writes_left = self.writes_left.saturating_sub(1);
        is_allowed
    }

    /// Takes the outcome of a SrcAvail.
    pub fn record(&mut self, was_taken_whole: bool) {
        self.last_penalty = if was_taken_whole {
            0
        } else {
            self.last_penalty.saturating_mul(2).clamp(4, 256)
        };
        self.writes_left = self.last_penalty;
    }
}

#[cfg(test)]
mod tests {
    use super::ZcopyBackoff;

    #[test]
    fn the_backoff_doubles_up_to_a_limit_and_a_success_resets_it() {
        let mut backoff = ZcopyBackoff::default();
        let mut copies_after = |was_taken_whole| {
            backoff.record(was_taken_whole);
            (0..1000).take_while(|_| !backoff.allows()).count()
        };
        assert_eq!(
            [false; 8].map(&mut copies_after),
            [4, 8, 16, 32, 64, 128, 256, 256]
        );
        assert_eq!([true, false].map(&mut copies_after), [0, 4]);
    }
}
