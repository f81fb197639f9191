// SPDX-License-Identifier: GPL-2.0

//! Both ends of the patterns that use plain messages.

use super::payload;
use super::workload::Workload;
use anyhow::{anyhow, ensure, Context, Result};
use rds_socket::Socket;
use std::net::SocketAddr;
use std::ops::Range;

/// Without the right to force it, a send buffer is only as large as the system allows.
pub fn check_room(workload: &Workload, socket: &Socket) -> Result<()> {
    let (needed, room) = (workload.largest(), socket.longest_message()?);
    ensure!(
        needed <= room,
        "the send buffer takes only {room} bytes: be root, or raise net.core.wmem_max to {needed}"
    );
    Ok(())
}

pub struct Sender<'a> {
    workload: &'a Workload,
    sockets: &'a [Socket],
    to: SocketAddr,
    buffer: Vec<u8>,
}

impl<'a> Sender<'a> {
    pub fn new(workload: &'a Workload, sockets: &'a [Socket], to: SocketAddr) -> Self {
        let buffer = vec![0xa5; workload.largest()];
        Self {
            workload,
            sockets,
            to,
            buffer,
        }
    }

    pub fn send(&mut self, number: u64) -> Result<()> {
        let message = &mut self.buffer[..self.workload.size_of(number)];
        payload::fill(message, number, self.workload.check);
        self.sockets[(number % self.sockets.len() as u64) as usize]
            .send_to(message, self.to)
            .with_context(|| format!("cannot send message {number} of {} bytes", message.len()))
    }

    pub fn stream(&mut self, mut numbers: Range<u64>) -> Result<()> {
        numbers.try_for_each(|number| self.send(number))
    }
}

/// RDS orders the messages of each socket, but not those of different connections.
struct Order {
    next: Vec<u64>,
}

impl Order {
    fn new(senders: u64) -> Self {
        Self {
            next: (0..senders).collect(),
        }
    }

    fn admit(&mut self, number: u64) -> Result<()> {
        let senders = self.next.len() as u64;
        let next = &mut self.next[(number % senders) as usize];
        ensure!(
            number == *next,
            "message {number} arrived in the place of message {next}"
        );
        *next += senders;
        Ok(())
    }
}

pub struct Receiver<'a> {
    workload: &'a Workload,
    socket: &'a Socket,
    order: Order,
    buffer: Vec<u8>,
}

impl<'a> Receiver<'a> {
    pub fn new(workload: &'a Workload, socket: &'a Socket) -> Self {
        // The spare byte shows a message that is too long.
        let buffer = vec![0xa5; workload.largest() + 1];
        Self {
            workload,
            socket,
            order: Order::new(workload.senders()),
            buffer,
        }
    }

    pub fn receive(&mut self) -> Result<()> {
        let length = self
            .socket
            .receive(&mut self.buffer)
            .context("no message came")?;
        let message = &self.buffer[..length];
        let number = payload::number_of(message)?;
        self.order.admit(number)?;
        payload::verify(
            message,
            number,
            self.workload.size_of(number),
            self.workload.check,
        )
    }

    pub fn stream(&mut self, mut numbers: Range<u64>) -> Result<()> {
        numbers.try_for_each(|_| self.receive())
    }
}

pub fn two_way(sender: &mut Sender, receiver: &mut Receiver, numbers: Range<u64>) -> Result<()> {
    std::thread::scope(|scope| {
        let sending = scope.spawn(|| sender.stream(numbers.clone()));
        let received = receiver.stream(numbers.clone());
        // After a failure, keep the port from congesting: the peer could wait on it for ever.
        while received.is_err() && receiver.socket.receive(&mut receiver.buffer).is_ok() {}
        received.and(
            sending
                .join()
                .map_err(|_| anyhow!("the sending thread panicked"))?,
        )
    })
}

#[cfg(test)]
mod tests {
    use super::Order;

    fn admits(senders: u64, numbers: &[u64]) -> bool {
        let mut order = Order::new(senders);
        numbers.iter().all(|&number| order.admit(number).is_ok())
    }

    #[test]
    fn sockets_may_overtake_each_other_but_not_themselves() {
        assert!(admits(2, &[1, 3, 0, 2]));
        assert!(!admits(2, &[0, 1, 1]), "doubled");
        assert!(!admits(2, &[0, 4]), "lost");
        assert!(!admits(1, &[1, 0]), "reordered");
    }
}
