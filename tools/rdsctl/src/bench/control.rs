// SPDX-License-Identifier: GPL-2.0

//! What the two ends tell each other, as JSON, on sockets that carry no test traffic.

use super::workload::Workload;
use anyhow::{Context, Result};
use rds_socket::Socket;
use serde::{de::DeserializeOwned, Deserialize, Serialize};
use std::io;
use std::net::SocketAddr;

const LONGEST: usize = 2048;

#[derive(Serialize, Deserialize)]
pub struct Request {
    /// Tells a repeated request from a new one.
    pub run: u64,
    pub data_port: u16,
    pub workload: Workload,
}

#[derive(Serialize, Deserialize)]
pub enum Reply {
    Ready {
        data_port: u16,
    },
    /// All of a phase has arrived, and was right.
    Done,
    Failed(String),
}

pub fn send(socket: &Socket, message: &impl Serialize, to: SocketAddr) -> Result<()> {
    let text = serde_json::to_vec(message)?;
    socket
        .send_to(&text, to)
        .with_context(|| format!("cannot send to {to}"))
}

/// Passes over whatever is not a `T`. Returns `None` when the socket's time-out is up.
pub fn receive<T: DeserializeOwned>(socket: &Socket) -> Result<Option<(T, SocketAddr)>> {
    let mut buffer = [0; LONGEST];
    loop {
        match socket.receive_from(&mut buffer) {
            Ok((length, sender)) => {
                if let Ok(message) = serde_json::from_slice(&buffer[..length]) {
                    return Ok(Some((message, sender)));
                }
            }
            Err(error) if error.kind() == io::ErrorKind::TimedOut => return Ok(None),
            Err(error) => return Err(error).context("cannot receive"),
        }
    }
}
