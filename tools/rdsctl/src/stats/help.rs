// SPDX-License-Identifier: GPL-2.0

//! What each of the kernel's counters counts.

/// Each line has a name, spaces and a help text.
const COUNTERS: &str = include_str!("counters.txt");

/// The prefix of counters that are named after a reason, and the help that precedes the reason.
const BY_REASON: [(&str, &str); 5] = [
    ("ib_drop_", "RDS connections and attempts that ended as"),
    ("ib_reject_", "RDS connect requests that were refused as"),
    ("sdp_drop_", "SDP connections and attempts that ended as"),
    ("sdp_reject_", "SDP connect requests that were refused as"),
    ("sdp_stay_", "Times that a connection was kept on TCP as"),
];

/// A kernel that is newer than this program may have counters that it does not know.
pub fn of(counter: &str) -> String {
    let listed = COUNTERS
        .lines()
        .find_map(|line| line.strip_prefix(counter)?.strip_prefix(' '));
    if let Some(help) = listed {
        return help.trim_start().into();
    }
    for (prefix, help) in BY_REASON {
        if let Some(reason) = counter.strip_prefix(prefix) {
            return format!("{help} {reason}");
        }
    }
    format!("The kernel's counter {counter}")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_name_is_not_taken_for_one_that_it_begins() {
        assert!(of("send_rdma").starts_with("RDMA operations"));
        assert!(of("send_rdma_bytes").starts_with("Bytes"));
        assert_eq!(of("send"), "The kernel's counter send");
    }

    #[test]
    fn a_new_reason_is_explained_by_its_prefix() {
        assert_eq!(
            of("ib_drop_novel"),
            "RDS connections and attempts that ended as novel"
        );
    }
}
