// SPDX-License-Identifier: GPL-2.0

//! Checks each received frame, and turns frames into whole messages.

use super::io::{Delivery, RecvError, RecvQueue, RxHost};
use crate::frame::{Control, Frame, Reassembly};
use crate::handshake::Negotiated;
use crate::header::Header;
use crate::host::Stat;
use crate::outbound::AckState;
use crate::pack::{Unpacker, RECORD_LEN};
use crate::{Fault, COPY_LIMIT};

/// What one poll of the receive CQ has brought.
pub(crate) struct RecvBatch<D> {
    pub(crate) delivery: D,
    pub(crate) acks: AckState,
    pub(crate) messages: usize,
    /// Packs and fragments.
    pub(crate) data_frames: usize,
}

impl<D> RecvBatch<D> {
    #[inline]
    pub(crate) fn new(delivery: D) -> Self {
        Self {
            delivery,
            acks: AckState::default(),
            messages: 0,
            data_frames: 0,
        }
    }

    #[inline]
    fn note_message(&mut self, header: &Header) {
        self.messages = self.messages.wrapping_add(1);
        self.acks.message(header);
    }
}

/// A step in taking the data of a frame that has passed its checks. Each can lack memory.
#[derive(Clone, Copy)]
enum Step {
    /// Copy a short message that the frame holds whole.
    Copy,
    /// Copy the messages of a pack, from the record at this offset.
    Unpack(usize),
    /// Add a fragment to its message.
    Gather { last: bool },
    /// Make a message of the gathered fragments.
    Finish,
}

pub(super) struct Assembler<Q: RecvQueue> {
    frames: Reassembly,
    partial: Q::Partial,
    /// What is left to do for the frame that found no memory.
    unfinished: Option<Step>,
}

impl<Q: RecvQueue> Assembler<Q> {
    pub(super) fn new(negotiated: &Negotiated) -> Self {
        Self {
            frames: Reassembly::new(negotiated),
            partial: Q::Partial::default(),
            unfinished: None,
        }
    }

    /// The memory that the half-received message holds.
    #[inline]
    pub(super) fn memory(&self) -> usize {
        Q::memory(&self.partial)
    }

    /// Takes the next frame. After [`RecvError::NoMemory`] that frame must go to
    /// [`Assembler::retry`], and after any other error it must be given no more.
    #[inline(always)]
    pub(super) fn receive(
        &mut self,
        host: &impl RxHost<Q>,
        frame: &mut Q::Frame,
        batch: &mut RecvBatch<impl Delivery<Q>>,
    ) -> Result<(), RecvError> {
        let header = Header::parse(Q::head(frame)).inspect_err(|&fault| {
            if fault == Fault::BadChecksum {
                host.count(Stat::BadChecksum, 1);
            }
        })?;
        let data_len = Q::data_len(frame);
        let kind = self.frames.accept(header, data_len)?;
        let shared = host.shared();
        if !shared.sequences().was_sent(header.ack.get()) {
            return Err(Fault::BadAck.into());
        }
        shared.credits().received(header.credit)?;
        if header.credit != 0 {
            host.count(Stat::GrantsReceived, 1);
        }
        batch.acks.frame(header);

        let step = match kind {
            Frame::Bare => {
                host.count(Stat::AcksReceived, 1);
                return Ok(());
            }
            Frame::Control(Control::Fill { frames }) => {
                batch.acks.fillers = frames;
                return Ok(());
            }
            Frame::Control(Control::Hello { incarnation }) => {
                if shared.sequences().peer_has_restarted(incarnation) {
                    host.forget_received();
                }
                return Ok(());
            }
            Frame::Pack => Step::Unpack(0),
            Frame::Fragment { first, last } if first && last && data_len <= COPY_LIMIT => {
                Step::Copy
            }
            Frame::Fragment { last, .. } => Step::Gather { last },
        };
        batch.data_frames = batch.data_frames.wrapping_add(1);
        self.take_data(host, frame, batch, step)
    }

    /// Takes a frame that was kept: the one that found no memory, or one behind it.
    #[cold]
    pub(super) fn retry(
        &mut self,
        host: &impl RxHost<Q>,
        frame: &mut Q::Frame,
        batch: &mut RecvBatch<impl Delivery<Q>>,
    ) -> Result<(), RecvError> {
        let Some(step) = self.unfinished.take() else {
            return self.receive(host, frame, batch);
        };
        batch.acks.heard = true;
        self.take_data(host, frame, batch, step)
    }

    #[inline(always)]
    fn take_data(
        &mut self,
        host: &impl RxHost<Q>,
        frame: &mut Q::Frame,
        batch: &mut RecvBatch<impl Delivery<Q>>,
        step: Step,
    ) -> Result<(), RecvError> {
        match step {
            Step::Copy => {
                let header = self.frames.message();
                if let Err(error) = batch.delivery.add_copy(header, frame, 0) {
                    return self.stop_at(step, error);
                }
                batch.note_message(header);
                Ok(())
            }
            Step::Unpack(start) => self.unpack(frame, batch, start),
            Step::Gather { last } => match Q::gather(&mut self.partial, frame) {
                Err(error) => self.stop_at(step, error),
                Ok(()) if last => self.finish(host, batch),
                Ok(()) => Ok(()),
            },
            Step::Finish => self.finish(host, batch),
        }
    }

    #[cold]
    fn stop_at(&mut self, step: Step, error: RecvError) -> Result<(), RecvError> {
        self.unfinished = Some(step);
        Err(error)
    }

    #[inline(never)]
    fn finish(
        &mut self,
        host: &impl RxHost<Q>,
        batch: &mut RecvBatch<impl Delivery<Q>>,
    ) -> Result<(), RecvError> {
        let header = self.frames.message();
        if !header.is_congestion_map() {
            if let Err(error) = batch.delivery.add_gathered(header, &mut self.partial) {
                return self.stop_at(Step::Finish, error);
            }
            batch.note_message(header);
        } else if !host.is_loopback() {
            // On a loopback connection it would overwrite this host's own map, which is newer.
            host.update_congestion(&mut self.partial)?;
        }
        self.partial = Q::Partial::default();
        Ok(())
    }

    #[inline(never)]
    fn unpack(
        &mut self,
        frame: &Q::Frame,
        batch: &mut RecvBatch<impl Delivery<Q>>,
        start: usize,
    ) -> Result<(), RecvError> {
        let records = Unpacker::new(Q::data_len(frame), |offset| Q::read_record(frame, offset));
        for record in records.starting_at(start) {
            let (header, payload) = record?;
            if let Err(error) = batch.delivery.add_copy(&header, frame, payload) {
                return self.stop_at(Step::Unpack(payload.saturating_sub(RECORD_LEN)), error);
            }
            batch.note_message(&header);
        }
        Ok(())
    }
}
