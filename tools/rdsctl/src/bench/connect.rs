// SPDX-License-Identifier: GPL-2.0

//! The shortest connection: a connect, a byte each way, and a close by the client.

use super::ulp;
use anyhow::{ensure, Context, Result};
use socket2::Socket;
use std::io::{Read, Write};
use std::net::SocketAddr;
use std::ops::Range;

fn receive(mut socket: &Socket, number: u64) -> Result<()> {
    let mut byte = [0];
    socket
        .read_exact(&mut byte)
        .with_context(|| format!("the byte of connection {number} did not arrive"))?;
    ensure!(
        byte == [number as u8],
        "connection {number} has a wrong byte"
    );
    Ok(())
}

/// Returns the socket, still open.
pub fn exchange(mut socket: Socket, server: SocketAddr, number: u64) -> Result<Socket> {
    socket
        .connect(&server.into())
        .with_context(|| format!("cannot make connection {number}"))?;
    socket.write_all(&[number as u8])?;
    receive(&socket, number)?;
    Ok(socket)
}

pub fn answer(listener: &Socket, numbers: Range<u64>, until_moved: bool) -> Result<()> {
    for number in numbers {
        let (mut socket, _) = listener
            .accept_raw()
            .with_context(|| format!("connection {number} did not come"))?;
        receive(&socket, number)?;
        socket.write_all(&[number as u8])?;
        if until_moved {
            ulp::answer_until_moved(&socket)?;
        }
        let more = socket.read(&mut [0])?;
        ensure!(more == 0, "connection {number} has a second byte");
    }
    Ok(())
}
