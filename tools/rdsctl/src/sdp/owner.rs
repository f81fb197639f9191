// SPDX-License-Identifier: GPL-2.0

//! The user of a socket, and the processes that have it open.

use serde::ser::{Serialize, SerializeMap, Serializer};
use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::path::Path;
use std::sync::LazyLock;

/// By the socket's inode. Reading all of `/proc` is slow, so it waits until an owner is shown.
static PROCESSES: LazyLock<BTreeMap<u64, BTreeSet<Process>>> = LazyLock::new(scan);

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, serde::Serialize)]
struct Process {
    pid: u32,
    name: String,
}

fn socket_inode(descriptor: &Path) -> Option<u64> {
    let target = fs::read_link(descriptor).ok()?;
    let number = target.to_str()?.strip_prefix("socket:[")?;
    number.strip_suffix(']')?.parse().ok()
}

/// `None` for what is no process, for one that has gone, and for one that we may not look into.
fn sockets_of(directory: &Path) -> Option<(Process, Vec<u64>)> {
    let pid = directory.file_name()?.to_str()?.parse().ok()?;
    let descriptors = fs::read_dir(directory.join("fd")).ok()?.flatten();
    let inodes = descriptors.filter_map(|it| socket_inode(&it.path()));
    let name = fs::read(directory.join("comm")).ok()?;
    let name = String::from_utf8_lossy(name.strip_suffix(b"\n")?).into_owned();
    Some((Process { pid, name }, inodes.collect()))
}

fn scan() -> BTreeMap<u64, BTreeSet<Process>> {
    let mut found = BTreeMap::<_, BTreeSet<_>>::new();
    let directories = fs::read_dir("/proc").into_iter().flatten().flatten();
    for (process, inodes) in directories.filter_map(|it| sockets_of(&it.path())) {
        for inode in inodes {
            found.entry(inode).or_default().insert(process.clone());
        }
    }
    found
}

/// A socket has neither before `accept`, and no inode after `close`.
#[derive(Default)]
pub struct Owner {
    pub uid: Option<u64>,
    pub inode: Option<u64>,
}

impl Owner {
    fn processes(&self) -> Vec<&Process> {
        let found = self.inode.and_then(|inode| PROCESSES.get(&inode));
        found.into_iter().flatten().collect()
    }

    /// The cells for the user and the process.
    pub fn cells(&self) -> [String; 2] {
        let user = self.uid.map_or("-".into(), |uid| uid.to_string());
        [user, summary(&self.processes())]
    }
}

/// A process chooses its name, so that is escaped before a terminal gets it.
fn summary(processes: &[&Process]) -> String {
    let show = |it: &Process| format!("{}/{}", it.pid, it.name.escape_default());
    match processes {
        [] => "-".into(),
        [only] => show(only),
        [first, others @ ..] => format!("{} (+{})", show(first), others.len()),
    }
}

impl Serialize for Owner {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let mut map = serializer.serialize_map(None)?;
        map.serialize_entry("uid", &self.uid)?;
        map.serialize_entry("inode", &self.inode)?;
        map.serialize_entry("processes", &self.processes())?;
        map.end()
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use std::os::fd::AsRawFd;
    use std::os::unix::net::UnixStream;

    #[test]
    fn a_process_is_found_once_however_many_descriptors_it_has() {
        let (socket, _peer) = UnixStream::pair().unwrap();
        let _copy = socket.try_clone().unwrap();
        let path = format!("/proc/self/fd/{}", socket.as_raw_fd());
        let inode = socket_inode(Path::new(&path)).unwrap();
        let all = scan();
        let ours = all[&inode].iter().filter(|it| it.pid == std::process::id());
        assert_eq!(ours.count(), 1);
    }

    #[test]
    fn a_name_stays_text() {
        let name = "a\n\x1b[2J\u{202e}".into();
        let process = Process { pid: 7, name };
        assert_eq!(summary(&[&process]), r"7/a\n\u{1b}[2J\u{202e}");
        assert!(summary(&[&process; 3]).ends_with("} (+2)"));
    }
}
