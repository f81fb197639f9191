// SPDX-License-Identifier: GPL-2.0

//! Requests, dumps and multicast messages of one generic netlink family.

use super::attributes::Attributes;
use anyhow::{Context, Result};
use netlink_packet_core::{
    DefaultMessage, Emitable, NetlinkHeader, NetlinkMessage, NetlinkPayload, NLM_F_ACK, NLM_F_DUMP,
    NLM_F_REQUEST,
};
use netlink_sys::{protocols::NETLINK_GENERIC, Socket, SocketAddr};
use std::collections::BTreeMap;
use std::io;

const CONTROLLER: u16 = libc::GENL_ID_CTRL as u16;
const VERSION: u8 = 1;
/// The size of `struct genlmsghdr`.
const HEADER_LEN: usize = 4;
/// The most that the kernel puts in one datagram of a dump.
const DATAGRAM_LEN: usize = 32 << 10;

/// A family that the kernel has. An errno that it answers with is an [`io::Error`].
pub struct Family {
    socket: Socket,
    id: u16,
    groups: BTreeMap<String, u32>,
}

/// A multicast message.
pub struct Notification {
    pub command: u8,
    pub attributes: Attributes,
}

impl Family {
    /// Gives `None` if this network namespace has no such family.
    pub fn open(name: &str) -> Result<Option<Self>> {
        let controller = Self::controller()?;
        // Asking by name would have the kernel run modprobe each time that the family is absent.
        for family in controller.dump(libc::CTRL_CMD_GETFAMILY as u8, &Attributes::new())? {
            if family_name(&family)?.as_deref() == Some(name) {
                return Self::new(controller.socket, &family).map(Some);
            }
        }
        Ok(None)
    }

    fn controller() -> Result<Self> {
        let mut socket = Socket::new(NETLINK_GENERIC).context("cannot open a netlink socket")?;
        socket.bind_auto()?;
        // A connected socket takes no datagram from another process.
        socket.connect(&SocketAddr::new(0, 0))?;
        Ok(Self {
            socket,
            id: CONTROLLER,
            groups: BTreeMap::new(),
        })
    }

    fn new(socket: Socket, family: &Attributes) -> Result<Self> {
        let id = family.number(libc::CTRL_ATTR_FAMILY_ID as u16)?;
        let mut groups = BTreeMap::new();
        for list in family.nests(libc::CTRL_ATTR_MCAST_GROUPS as u16)? {
            for group in list.elements()? {
                let name = group.string(libc::CTRL_ATTR_MCAST_GRP_NAME as u16)?;
                let id = group.number(libc::CTRL_ATTR_MCAST_GRP_ID as u16)?;
                let (name, id) = name.zip(id).context("a netlink group has no name or id")?;
                groups.insert(name, id.try_into()?);
            }
        }
        Ok(Self {
            socket,
            id: id.context("a netlink family has no id")?.try_into()?,
            groups,
        })
    }

    /// Runs a command, and returns its replies, of which there may be none.
    pub fn request(&self, command: u8, attributes: &Attributes) -> Result<Vec<Attributes>> {
        self.exchange(NLM_F_ACK, command, attributes)
    }

    /// Runs a command with `NLM_F_DUMP`.
    pub fn dump(&self, command: u8, attributes: &Attributes) -> Result<Vec<Attributes>> {
        self.exchange(NLM_F_DUMP, command, attributes)
    }

    fn exchange(
        &self,
        flags: u16,
        command: u8,
        attributes: &Attributes,
    ) -> Result<Vec<Attributes>> {
        let mut payload = vec![command, VERSION, 0, 0];
        attributes.emit(&mut payload)?;
        let header = NetlinkHeader::new(NLM_F_REQUEST | flags, 0, 0);
        let message = NetlinkMessage::new(header, DefaultMessage::new(self.id, payload).into());
        let mut request = Vec::new();
        message.emit(&mut request)?;
        self.socket.send(&request, 0)?;

        let mut replies = Vec::new();
        loop {
            for payload in self.receive()? {
                match payload {
                    NetlinkPayload::InnerMessage(it) => replies.push(parse(&it)?.attributes),
                    NetlinkPayload::Error(error) if !error.is_ack() => Err(error.to_io())?,
                    NetlinkPayload::Done(done) if done.code.is_some_and(|code| code < 0) => {
                        Err(io::Error::from_raw_os_error(-done.code.unwrap_or(0)))?
                    }
                    NetlinkPayload::Error(_) | NetlinkPayload::Done(_) => return Ok(replies),
                    _ => {}
                }
            }
        }
    }

    fn receive(&self) -> Result<Vec<NetlinkPayload<DefaultMessage>>> {
        let mut datagram = Vec::with_capacity(DATAGRAM_LEN);
        self.socket.recv(&mut datagram, 0)?;
        let mut payloads = Vec::new();
        let mut rest = datagram.as_slice();
        while !rest.is_empty() {
            let message = NetlinkMessage::<DefaultMessage>::deserialize(rest)?;
            let len = (message.header.length as usize).next_multiple_of(4);
            rest = rest.get(len..).unwrap_or_default();
            payloads.push(message.payload);
        }
        Ok(payloads)
    }

    /// Joins a multicast group.
    pub fn subscribe(self, group: &str) -> Result<Subscription> {
        let controller = Self::open("nlctrl")?.context("netlink has no controller")?;
        for (family, group) in [(&self, group), (&controller, "notify")] {
            let id = family.groups.get(group);
            let id = id.with_context(|| format!("there is no netlink group {group}"))?;
            self.socket.add_membership(*id)?;
        }
        Ok(Subscription(self))
    }
}

pub struct Subscription(Family);

impl Subscription {
    /// Waits for messages. Gives `None` once the family has been unregistered. It fails with
    /// `ENOBUFS` if some were lost.
    pub fn wait(&self) -> Result<Option<Vec<Notification>>> {
        let mut notifications = Vec::new();
        for payload in self.0.receive()? {
            let NetlinkPayload::InnerMessage(message) = payload else {
                continue;
            };
            let parsed = parse(&message)?;
            if message.message_type() == self.0.id {
                notifications.push(parsed);
            } else if parsed.command == libc::CTRL_CMD_DELFAMILY as u8 {
                let id = parsed.attributes.number(libc::CTRL_ATTR_FAMILY_ID as u16)?;
                if id == Some(self.0.id.into()) {
                    return Ok(None);
                }
            }
        }
        Ok(Some(notifications))
    }
}

fn family_name(family: &Attributes) -> Result<Option<String>> {
    family.string(libc::CTRL_ATTR_FAMILY_NAME as u16)
}

fn parse(message: &DefaultMessage) -> Result<Notification> {
    let parts = message.payload().split_first_chunk::<HEADER_LEN>();
    let ([command, ..], attributes) = parts.context("a netlink message is cut short")?;
    Ok(Notification {
        command: *command,
        attributes: Attributes::parse(attributes)?,
    })
}

/// The errno with which the kernel refused a request, if that is what `error` is.
pub fn errno(error: &anyhow::Error) -> Option<i32> {
    error.downcast_ref::<io::Error>()?.raw_os_error()
}
