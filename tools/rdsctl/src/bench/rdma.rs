// SPDX-License-Identifier: GPL-2.0

//! Both ends of the RDMA patterns. For each operation the client registers its memory afresh and
//! sends the cookie; the server reads or writes, and its answer frees the registration.

use super::payload;
use super::workload::{Pattern, Workload};
use anyhow::{bail, ensure, Context, Result};
use rds_socket::rdma::{Cookie, Event, Memory, Operation};
use rds_socket::{Socket, MAX_MESSAGE};
use std::io::ErrorKind;
use std::net::SocketAddr;
use std::sync::atomic::{fence, AtomicU64, Ordering};
use std::time::{Duration, Instant};

const RETRY_PAUSE: Duration = Duration::from_micros(100);

/// Aligned, as 1 MiB that is not needs one page more than some devices can register.
#[repr(align(65536))]
struct Aligned([AtomicU64; MAX_MESSAGE / payload::WORD]);
static MEMORY: Aligned = Aligned([const { AtomicU64::new(0) }; MAX_MESSAGE / payload::WORD]);

pub struct End<'a> {
    workload: &'a Workload,
    socket: &'a Socket,
    peer: SocketAddr,
    /// The next request, if it overtook the completion of our read.
    early: Option<(u64, Option<Cookie>)>,
}

impl<'a> End<'a> {
    pub fn new(workload: &'a Workload, socket: &'a Socket, peer: SocketAddr) -> Self {
        Self {
            workload,
            socket,
            peer,
            early: None,
        }
    }

    fn memory(&self, number: u64) -> Memory {
        &MEMORY.0[..self.workload.size_of(number) / payload::WORD]
    }

    fn words(&self, number: u64) -> impl Iterator<Item = (usize, u64)> {
        payload::words(number, self.workload.size_of(number), self.workload.check)
    }

    fn fill(&self, number: u64) {
        for (index, value) in self.words(number) {
            MEMORY.0[index].store(value.to_le(), Ordering::Relaxed);
        }
        fence(Ordering::Release);
    }

    fn verify(&self, number: u64) -> Result<()> {
        fence(Ordering::Acquire);
        for (index, value) in self.words(number) {
            let right = MEMORY.0[index].load(Ordering::Relaxed) == value.to_le();
            ensure!(
                right,
                "operation {number} is wrong at byte {}",
                index * payload::WORD
            );
        }
        Ok(())
    }

    /// Waits for a completion, or for a message, which it keeps in `early`.
    fn next_event(&mut self) -> Result<Option<(u64, i32)>> {
        let mut buffer = [0; payload::WORD];
        match self
            .socket
            .next_event(&mut buffer)
            .context("no message came")?
        {
            Event::Completed { token, status } => Ok(Some((token, status))),
            Event::Message(length, cookie) => {
                let message = (payload::number_of(&buffer[..length])?, cookie);
                ensure!(
                    self.early.replace(message).is_none(),
                    "a message came out of turn"
                );
                Ok(None)
            }
        }
    }

    fn message(&mut self, number: u64) -> Result<Option<Cookie>> {
        if self.early.is_none() {
            self.next_event()?;
        }
        match self.early.take() {
            Some((found, cookie)) if found == number => Ok(cookie),
            _ => bail!("something else arrived in the place of message {number}"),
        }
    }

    /// The client's side of one operation.
    pub fn request(&mut self, number: u64, patience: Duration) -> Result<()> {
        let reading = self.workload.pattern == Pattern::RdmaRead;
        if reading {
            self.fill(number);
        }
        let mut first_refusal = None;
        while let Err(error) =
            self.socket
                .offer(self.memory(number), &number.to_le_bytes(), self.peer)
        {
            let waited = first_refusal.get_or_insert_with(Instant::now).elapsed();
            if error.kind() != ErrorKind::WouldBlock || waited > patience {
                return Err(error).context("cannot register memory");
            }
            std::thread::sleep(RETRY_PAUSE);
        }
        self.message(number)?;
        if reading {
            Ok(())
        } else {
            self.verify(number)
        }
    }

    /// The server's side of one operation.
    pub fn serve(&mut self, number: u64) -> Result<()> {
        let cookie = self
            .message(number)?
            .context("a request came with no cookie")?;
        let reading = self.workload.pattern == Pattern::RdmaRead;
        let operation = if reading {
            Operation::Read(number)
        } else {
            self.fill(number);
            Operation::Write
        };
        self.socket
            .operate(
                operation,
                self.memory(number),
                cookie,
                &number.to_le_bytes(),
                self.peer,
            )
            .context("cannot start the operation")?;
        if !reading {
            return Ok(());
        }
        loop {
            match self.next_event()? {
                None => {}
                Some((token, 0)) if token == number => return self.verify(number),
                Some((token, status)) => bail!("read {token} ended with status {status}"),
            }
        }
    }
}
