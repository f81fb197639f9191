// SPDX-License-Identifier: GPL-2.0

//! What a transport provides.

use crate::{Address, ConnectionInfo, Key, Keys, Message, Path, HEADER_LEN};
use kernel::prelude::*;
use kernel_ext::memory::Cursor;
use kernel_ext::pinned::PinnedPages;

/// How far a message has been sent.
#[derive(Clone, Copy, Debug)]
pub struct Position {
    /// The bytes of payload that have been taken.
    pub sent: usize,
    /// The next one.
    pub cursor: Cursor,
}

/// A user's memory that is to be given a key.
pub enum Lendable {
    /// Pages for a peer. They are the transport's if it succeeds.
    Pinned(PinnedPages),
    /// Addresses of the calling process that cannot be pinned.
    OnDemand {
        /// The first.
        start: u64,
        /// How many.
        len: u64,
        /// They are for a peer, who counts from 0, and not for this host's own transfer.
        for_peer: bool,
    },
}

/// What the core holds of registered memory. No method may assume that it can sleep.
pub trait Region: Send + Sync + 'static {
    /// Lets the CPU see what a peer wrote, or the reverse.
    fn sync(&self, for_cpu: bool);

    /// Ends it. With `invalidate`, and where the caller may sleep, the key is dead on return.
    fn free(self, invalidate: bool);
}

/// An RDS transport.
///
/// The methods marked *control* may sleep, and never overlap for one path. Those marked *sending*
/// must not sleep, and overlap neither each other nor `shut_down` for one path.
pub trait Transport: Sized + Send + Sync + 'static {
    /// Its part of each connection.
    type Connection: Send + Sync;
    /// Its part of each registration of memory.
    type Region: Region;

    /// Whether it can serve an address of the first network namespace. It may sleep, but must not
    /// wait for the connection manager.
    fn serves(&self, address: Address) -> Result;

    /// Makes its part of a connection, without sleeping.
    fn new_connection() -> impl PinInit<Self::Connection>;

    /// *Control:* the path has become [`State::Connecting`](crate::State::Connecting).
    fn connect(path: &Path<Self>);

    /// *Control:* the path has been dropped, perhaps without having connected. Nothing may be
    /// delivered afterwards.
    fn shut_down(path: &Path<Self>);

    /// *Control:* [`Path::wake`] was called, a timer has expired, or the path has become
    /// [`State::Down`](crate::State::Down).
    fn attend(path: &Path<Self>);

    /// *Control:* the path has come up, or [`Path::request_refill`] was called. After `ENOMEM` it
    /// is called again shortly.
    fn refill(path: &Path<Self>) -> Result;

    /// *Sending:* takes the operations of a message, all or none. It then owes
    /// [`Message::finish_operations`]. After an error it owes [`Path::restart_sending`].
    fn send_operations(path: &Path<Self>, message: &Message) -> Result;

    /// *Sending:* takes a message's header, if `position` is at 0, and some of its payload. Returns
    /// how much payload. After an error it owes [`Path::restart_sending`].
    fn send(path: &Path<Self>, message: &Message, position: Position) -> Result<usize>;

    /// *Sending:* the core has no more for now.
    fn sent_all(path: &Path<Self>);

    /// A user has finished with the [`Incoming`](crate::Incoming) that was made with `header`. It
    /// must not sleep, nor take a lock that is held while one is dropped or delivered.
    fn consumed(path: &Path<Self>, header: &[u8; HEADER_LEN], cost: usize);

    /// Registers memory of a socket that is bound to `local`, and claims its key. It may sleep.
    fn register(
        &self,
        local: Address,
        path: Option<&Path<Self>>,
        memory: Lendable,
        keys: &Keys,
    ) -> Result<(Self::Region, Key)>;

    /// Kills the keys of freed regions, and unpins their pages. It may sleep.
    fn flush_regions(&self);

    /// The counter at `index`: its name in parts, and its value. It must not sleep.
    fn counter(&self, index: usize) -> Option<([&'static str; 3], u64)>;

    /// Describes a path, without sleeping.
    fn describe(path: &Path<Self>) -> ConnectionInfo;
}
