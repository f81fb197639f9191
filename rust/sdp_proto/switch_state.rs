// SPDX-License-Identifier: GPL-2.0

//! The messages by which each direction of a TCP connection goes over to RDMA.
//!
//! ```text
//! sender                 receiver
//!   | <------ Ready ------- |   no call waits inside TCP any more
//!   | --- Switch(seq) ----> |   my bytes on TCP end at `seq`
//!   | <----- Switched ----- |   those have all arrived
//!   | ------- Data -------> |
//! ```
//!
//! Before all that, the active side sends Confirm.

use crate::frame::{Frame, Message};
use crate::reason::Fault;

/// This end's part in Confirm, with the proof that the message carries.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Confirm {
    /// The active side's.
    Send(u64),
    /// The passive side's.
    Expect(u64),
}

/// How far one direction has come.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Outbound {
    AwaitsReady,
    MaySwitch,
    SwitchDue(u32),
    AwaitsSwitched,
    Rdma,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Inbound {
    NotReady,
    ReadyDue,
    AwaitsSwitch,
    AwaitsTcp(u32),
    SwitchedDue,
    Rdma,
}

#[derive(Debug)]
pub(crate) struct SwitchState {
    is_for_tcp: bool,
    /// Until it has been sent, or has arrived.
    confirm: Option<Confirm>,
    outbound: Outbound,
    inbound: Inbound,
    /// A Data message with payload has arrived.
    has_data: bool,
}

impl SwitchState {
    /// Plain SDP has no `confirm`, and is on RDMA from the start.
    pub(crate) fn new(confirm: Option<Confirm>) -> Self {
        let (outbound, inbound) = match confirm {
            Some(_) => (Outbound::AwaitsReady, Inbound::NotReady),
            None => (Outbound::Rdma, Inbound::Rdma),
        };
        Self {
            is_for_tcp: confirm.is_some(),
            confirm,
            outbound,
            inbound,
            has_data: false,
        }
    }

    #[inline]
    pub(crate) fn is_for_tcp(&self) -> bool {
        self.is_for_tcp
    }

    /// Whether the peer has proved that it is the other end of the TCP connection.
    pub(crate) fn is_proved(&self) -> bool {
        !matches!(self.confirm, Some(Confirm::Expect(_)))
    }

    #[inline]
    pub(crate) fn allows_data(&self) -> bool {
        self.outbound == Outbound::Rdma
    }

    pub(crate) fn may_switch(&self) -> bool {
        self.outbound == Outbound::MaySwitch
    }

    pub(crate) fn switch_at(&mut self, sequence: u32) {
        self.outbound = Outbound::SwitchDue(sequence);
    }

    pub(crate) fn owes_ready(&self) -> bool {
        self.inbound == Inbound::NotReady && self.is_proved()
    }

    pub(crate) fn announce_ready(&mut self) {
        self.inbound = Inbound::ReadyDue;
    }

    /// Where the peer's bytes on TCP end, while its Switch is unanswered.
    pub(crate) fn peer_switches_at(&self) -> Option<u32> {
        match self.inbound {
            Inbound::AwaitsTcp(sequence) => Some(sequence),
            _ => None,
        }
    }

    pub(crate) fn answer_switch(&mut self) {
        self.inbound = Inbound::SwitchedDue;
    }

    /// Checks and applies a frame on a connection that is for TCP.
    #[inline]
    pub(crate) fn receive(&mut self, frame: &Frame) -> Result<(), Fault> {
        match frame.message {
            _ if frame.urgent_pending => return Err(Fault::BadSwitch),
            Message::Data { urgent: false } if self.inbound == Inbound::Rdma => {
                self.has_data |= frame.payload != 0;
            }
            Message::Data { .. } if frame.payload == 0 => {}
            Message::AbortConn => {}
            Message::Confirm(proof) if self.confirm == Some(Confirm::Expect(proof)) => {
                self.confirm = None;
            }
            _ if !self.is_proved() => return Err(Fault::BadProof),
            Message::Ready if self.outbound == Outbound::AwaitsReady => {
                self.outbound = Outbound::MaySwitch;
            }
            Message::Switch(sequence) if self.inbound == Inbound::AwaitsSwitch => {
                self.inbound = Inbound::AwaitsTcp(sequence);
            }
            Message::Switched if self.outbound == Outbound::AwaitsSwitched => {
                self.outbound = Outbound::Rdma;
            }
            Message::SrcAvail(_) if self.has_data => {}
            Message::RdmaRdCompl(_) | Message::SendSm | Message::SrcAvailCancel => {}
            Message::ChRcvBuf(_) | Message::ChRcvBufAck(_) => {}
            // Urgent data and the end of the stream go by TCP.
            _ => return Err(Fault::BadSwitch),
        }
        Ok(())
    }

    #[inline]
    pub(crate) fn due(&self) -> Option<Message> {
        if !self.is_for_tcp {
            return None;
        }
        match (self.confirm, self.inbound, self.outbound) {
            (Some(Confirm::Send(proof)), ..) => Some(Message::Confirm(proof)),
            (_, Inbound::ReadyDue, _) => Some(Message::Ready),
            (_, Inbound::SwitchedDue, _) => Some(Message::Switched),
            (.., Outbound::SwitchDue(sequence)) => Some(Message::Switch(sequence)),
            _ => None,
        }
    }

    /// Takes a message from [`SwitchState::due`] as sent.
    pub(crate) fn sent(&mut self, message: Message) {
        match message {
            Message::Confirm(_) => self.confirm = None,
            Message::Ready => self.inbound = Inbound::AwaitsSwitch,
            Message::Switched => self.inbound = Inbound::Rdma,
            Message::Switch(_) => self.outbound = Outbound::AwaitsSwitched,
            _ => {}
        }
    }
}
