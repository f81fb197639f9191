// SPDX-License-Identifier: GPL-2.0

//! The system calls that wait for the supervisor, and the seccomp filter that picks them.
//!
//! They are as few as can be. Each costs two task switches, and until the supervisor has received
//! it, a signal handler without `SA_RESTART` makes it fail with EINTR. That rules out `close`.

use libc::{c_int, c_long, seccomp_data, sock_filter};
use libc::{AF_INET, AF_INET6, MSG_FASTOPEN, SOCK_CLOEXEC, SOCK_NONBLOCK, SOCK_STREAM};
use libc::{BPF_ABS, BPF_ALU, BPF_AND, BPF_JEQ, BPF_JMP, BPF_K, BPF_LD, BPF_RET, BPF_W};
use std::mem::offset_of;

const LITTLE_ENDIAN: bool = cfg!(target_endian = "little");
/// `AUDIT_ARCH_*` of `include/uapi/linux/audit.h`.
const ARCHITECTURE: u32 =
    sdp_run::program::MACHINE as u32 | (1 << 31) | ((LITTLE_ENDIAN as u32) << 30);

/// What the supervisor takes a call for.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Call {
    Socket,
    /// With the index of the address among the arguments. Its size comes next.
    Connect(usize),
    /// A connect whose address is in a `msghdr`.
    ConnectByMessage,
    Listen,
    /// The first argument may be a listener that another process has passed.
    Adopt,
    NewRing,
}

/// An `int` argument's index, a mask, and the value that it must have under the mask.
type Test = (usize, c_int, c_int);

const STREAM: Test = (1, !(SOCK_NONBLOCK | SOCK_CLOEXEC), SOCK_STREAM);

#[rustfmt::skip]
const CALLS: &[(c_long, &[Test], Call)] = &[
    (libc::SYS_socket, &[(0, !0, AF_INET), STREAM], Call::Socket),
    (libc::SYS_socket, &[(0, !0, AF_INET6), STREAM], Call::Socket),
    (libc::SYS_connect, &[], Call::Connect(1)),
    (libc::SYS_sendto, &[(3, MSG_FASTOPEN, MSG_FASTOPEN)], Call::Connect(4)),
    (libc::SYS_sendmsg, &[(2, MSG_FASTOPEN, MSG_FASTOPEN)], Call::ConnectByMessage),
    (libc::SYS_sendmmsg, &[(3, MSG_FASTOPEN, MSG_FASTOPEN)], Call::ConnectByMessage),
    (libc::SYS_listen, &[], Call::Listen),
    (libc::SYS_accept, &[], Call::Adopt),
    // An event loop would pay twice for each connection. Go's asks SO_TYPE of what it is passed.
    (libc::SYS_accept4, &[(3, SOCK_NONBLOCK, 0)], Call::Adopt),
    (libc::SYS_getsockopt, &[(1, !0, libc::SOL_SOCKET), (2, !0, libc::SO_TYPE)], Call::Adopt),
    (libc::SYS_io_uring_setup, &[], Call::NewRing),
];

impl Call {
    /// Of a call that the filter has picked.
    pub fn of(data: &seccomp_data) -> Option<Self> {
        let entry = CALLS.iter().find(|it| it.0 == c_long::from(data.nr))?;
        Some(entry.2)
    }
}

fn instruction(code: u32, k: u32, skip_if_false: usize) -> sock_filter {
    sock_filter {
        code: code as u16,
        jt: 0,
        jf: skip_if_false as u8,
        k,
    }
}

/// With rules, nothing can be done for a socket until its address is known.
pub fn compile(has_rules: bool) -> Vec<sock_filter> {
    let low_half = offset_of!(seccomp_data, args) + if LITTLE_ENDIAN { 0 } else { 4 };
    let mut program = Vec::new();
    for &(number, tests, call) in CALLS {
        if has_rules && matches!(call, Call::Socket | Call::NewRing) {
            continue;
        }
        // The number comes before any argument, so that the kernel can cache "allow" for the rest.
        let mut words = vec![
            (offset_of!(seccomp_data, nr), !0, number as u32),
            (offset_of!(seccomp_data, arch), !0, ARCHITECTURE),
        ];
        let word = |&(index, mask, value): &Test| (low_half + 8 * index, mask as u32, value as u32);
        words.extend(tests.iter().map(word));
        for (done, &(offset, mask, value)) in words.iter().enumerate() {
            let to_next_call = 3 * (words.len() - done - 1) + 1;
            program.extend([
                instruction(BPF_LD | BPF_W | BPF_ABS, offset as u32, 0),
                instruction(BPF_ALU | BPF_AND | BPF_K, mask, 0),
                instruction(BPF_JMP | BPF_JEQ | BPF_K, value, to_next_call),
            ]);
        }
        program.push(instruction(BPF_RET, libc::SECCOMP_RET_USER_NOTIF, 0));
    }
    program.push(instruction(BPF_RET, libc::SECCOMP_RET_ALLOW, 0));
    program
}
