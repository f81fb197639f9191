// SPDX-License-Identifier: GPL-2.0

//! What every RDS part starts and ends with.

use super::Done;
use crate::check::drops;
use crate::check::failure::{Result, Side};
use crate::check::session::Session;
use crate::check::step::{Batch, Step};

/// An RDS socket on each host.
pub struct Sockets<'a> {
    pub session: &'a mut Session,
    /// The longest message that both can send.
    pub room: usize,
}

impl Sockets<'_> {
    pub fn send(&mut self, from: Side, count: u16, size: usize) -> Result {
        let first = self.session.numbers(count.into());
        let batch = Batch { first, count, size };
        self.session
            .together(from, Step::Send(batch), Step::Receive(batch))
            .map_err(|it| it.during(format!("{count} x {size} bytes from the {from}")))
    }

    pub fn each_way(&mut self, count: u16, size: usize) -> Result {
        Side::BOTH
            .into_iter()
            .try_for_each(|from| self.send(from, count, size))
    }
}

/// Runs `part` on a connection that is up, and fails if that is dropped meanwhile.
pub fn connected(
    session: &mut Session,
    part: impl FnOnce(&mut Sockets) -> Result<Done>,
) -> Result<Done> {
    let [client, server]: [(u16, usize); 2] = session.call_both(Step::Open)?;
    session.run(Side::Client, Step::Join(server.0))?;
    session.run(Side::Server, Step::Join(client.0))?;
    let room = client.1.min(server.1);
    let mut sockets = Sockets { session, room };
    sockets
        .each_way(1, 8)
        .map_err(|it| it.during("connecting"))?;
    let before = sockets.session.call_both(Step::Drops)?;

    let result = part(&mut sockets).and_then(|done| {
        // These show a stray message. They also make both hosts count a drop before they are asked.
        sockets
            .each_way(1, 8)
            .map_err(|it| it.during("afterwards"))?;
        Ok(done)
    });
    let after = session.call_both(Step::Drops);
    match result {
        Ok(done) => drops::expect_none(before, after?).map(|()| done),
        Err(failure) => {
            let dropped = after
                .ok()
                .and_then(|it| drops::expect_none(before, it).err());
            session.other_failures.extend(dropped);
            Err(failure)
        }
    }
}
