// SPDX-License-Identifier: GPL-2.0

//! Checks each received frame, and turns frames into whole messages.

use super::io::{Delivery, RecvQueue, RxHost};
use crate::frame::{Control, Frame, Reassembly};
use crate::handshake::Negotiated;
use crate::header::Header;
use crate::host::{Failure, Stat};
use crate::outbound::AckState;
use crate::pack::Unpacker;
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

pub(super) struct Assembler<Q: RecvQueue> {
    frames: Reassembly,
    partial: Q::Partial,
}

impl<Q: RecvQueue> Assembler<Q> {
    pub(super) fn new(negotiated: &Negotiated) -> Self {
        Self {
            frames: Reassembly::new(negotiated),
            partial: Q::Partial::default(),
        }
    }

    /// The memory that the half-received message holds.
    #[inline]
    pub(super) fn memory(&self) -> usize {
        Q::memory(&self.partial)
    }

    /// Takes the next frame. After an error it must be given no more.
    #[inline]
    pub(super) fn receive(
        &mut self,
        host: &impl RxHost<Q>,
        frame: &mut Q::Frame,
        batch: &mut RecvBatch<impl Delivery<Q>>,
    ) -> Result<(), Failure> {
        let header = Header::parse(Q::head(frame)).inspect_err(|&fault| {
            if fault == Fault::BadChecksum {
                host.count(Stat::BadChecksum, 1);
            }
        })?;
        let data_len = Q::data_len(frame);
        let kind = self.frames.accept(&header, data_len)?;
        let shared = host.shared();
        if !shared.sequences().was_sent(header.ack.get()) {
            return Err(Fault::BadAck.into());
        }
        shared.credits().received(header.credit)?;
        if header.credit != 0 {
            host.count(Stat::GrantsReceived, 1);
        }
        batch.acks.frame(&header);

        match kind {
            Frame::Bare => host.count(Stat::AcksReceived, 1),
            Frame::Control(Control::Fill { frames }) => batch.acks.fillers = frames,
            Frame::Control(Control::Hello { incarnation }) => {
                if shared.sequences().peer_has_restarted(incarnation) {
                    host.forget_received();
                }
            }
            Frame::Pack => {
                batch.data_frames = batch.data_frames.wrapping_add(1);
                Self::unpack(frame, batch)?;
            }
            Frame::Fragment { first, last } => {
                batch.data_frames = batch.data_frames.wrapping_add(1);
                if first && last && data_len <= COPY_LIMIT {
                    batch.delivery.add_copy(&header, frame, 0)?;
                    batch.note_message(&header);
                } else {
                    Q::gather(&mut self.partial, frame, header.message_len())?;
                    if last {
                        self.finish(host, batch)?;
                    }
                }
            }
        }
        Ok(())
    }

    #[inline(never)]
    fn finish(
        &mut self,
        host: &impl RxHost<Q>,
        batch: &mut RecvBatch<impl Delivery<Q>>,
    ) -> Result<(), Failure> {
        let payload = core::mem::take(&mut self.partial);
        let header = self.frames.message();
        if !header.is_congestion_map() {
            batch.delivery.add_gathered(header, payload)?;
            batch.note_message(header);
        } else if !host.is_loopback() {
            // On a loopback connection it would overwrite this host's own map, which is newer.
            host.update_congestion(payload)?;
        }
        Ok(())
    }

    #[inline(never)]
    fn unpack(frame: &Q::Frame, batch: &mut RecvBatch<impl Delivery<Q>>) -> Result<(), Failure> {
        for record in Unpacker::new(Q::data_len(frame), |offset| Q::read_record(frame, offset)) {
            let (header, offset) = record?;
            batch.delivery.add_copy(&header, frame, offset)?;
            batch.note_message(&header);
        }
        Ok(())
    }
}
