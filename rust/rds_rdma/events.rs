// SPDX-License-Identifier: GPL-2.0

//! Tells the netlink group `events` of each change of a connection.

use crate::data_path::DataTransport;
use crate::netlink_uapi::{attribute, command, put_event, put_key};
use crate::status::Recorded;
use kernel_ext::netlink::Group;
use kernel_ext::netns::NetNs;
use rds::Path;

pub(crate) static GROUP: Group = Group::new(c"events");

pub(crate) fn notify<T: DataTransport>(path: &Path<T>, recorded: &Recorded) {
    // A peer that is gone is retried for as long as a message waits, so repeats get ever rarer.
    if recorded.is_repeat && !recorded.entry.count.is_power_of_two() {
        return;
    }
    // Without memory the event is lost, and the history still has it.
    let _ = GROUP.send(&NetNs::init(), command::EVENT, |message| {
        put_key(message, path)?;
        put_event(message, &recorded.entry)?;
        match T::data_path(path).lock_tx().as_ref() {
            Some(tx) => message.put_str(attribute::DEVICE, tx.queue().raw().device().name()),
            None => Ok(()),
        }
    });
}
