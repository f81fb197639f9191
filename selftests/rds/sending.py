# SPDX-License-Identifier: GPL-2.0
"""What the RDS core refuses to send, or to send again, whichever module is under it."""
import ctypes
import errno
import os
import socket
import struct

from lib import adapter, io_uring, system, uapi
from lib.checks import check_equal, during, fails_with, wait_for
from lib.operations import Target
from lib.registry import test
from lib.traffic import ping_pong
from lib.uapi import NOTIFY, PAGE, WRITE, Status

OPERATIONS = 6


def try_each_call(host):
    source, sink = host.socket(), host.socket()
    sock = source.sock
    sock.connect(sink.name)
    data = ctypes.create_string_buffer(b"data", 4)
    iovec = ctypes.create_string_buffer(struct.pack("PN", ctypes.addressof(data), len(data)))
    # Two of struct mmsghdr, which starts with a struct msghdr.
    headers = ctypes.create_string_buffer(struct.pack("PIPNPNiP", 0, 0, ctypes.addressof(iovec), 1, 0, 0, 0, 0) * 2)

    def sendmmsg(count):
        if system.libc.sendmmsg(sock.fileno(), headers, count, 0) < 0:
            system.raise_errno()

    for flag in socket.MSG_NOSIGNAL, socket.MSG_MORE, socket.MSG_EOR:
        with during(flag.name), fails_with(errno.EOPNOTSUPP):
            sock.send(b"data", flag)
    with during("write"), fails_with(errno.EOPNOTSUPP):
        os.write(sock.fileno(), b"data")
    with during("sendmmsg"), fails_with(errno.EOPNOTSUPP):
        sendmmsg(2)
    for opcode, argument, length in (io_uring.IORING_OP_SEND, data, 4), (io_uring.IORING_OP_SENDMSG, headers, 1):
        check_equal(io_uring.transfer(opcode, sock, ctypes.addressof(argument), length), -errno.EOPNOTSUPP,
                    f"the result of io_uring's operation {opcode}")
    ping_pong(source, sink)

    sendmmsg(1)
    sink.expect(b"data")
    sock.send(b"ring", socket.MSG_DONTWAIT)
    check_equal(io_uring.transfer(io_uring.IORING_OP_RECV, sink.sock, ctypes.addressof(data), 4), 4, "bytes received")
    check_equal(data.raw, b"ring", "what io_uring received")


@test(needs=["stock kernel"])
def refused_calls(a):
    a.call(try_each_call)


def send_behind_a_bad_key(sock, to, cookie, address, with_atomic):
    """The first write drops the connection under those that follow. Returns the status of each token."""
    with system.real_time():
        for token in range(OPERATIONS):
            key = cookie if token else cookie ^ 0x7FFF00
            if with_atomic and token == 1:
                sock.atomic(to, uapi.CMSG_FADD, key, address, [1], token=token, data=b"operation 1")
            else:
                sock.rdma(to, WRITE | NOTIFY, key, [(address, 8)], token=token, data=b"operation %d" % token)
            sock.send(to, b"plain %d" % token)
    return dict(sock.notification() for _ in range(OPERATIONS))


@test(ours="b")
def message_is_lost_with_its_rdma(a, b):
    """Plain messages round it arrive, and so does that of a dropped atomic."""
    target = Target(a, b, PAGE)
    target.register()
    with_atomic = a.ours and adapter.has_atomics(a.link)

    def drops_a_write():
        statuses = target.user.call(send_behind_a_bad_key, target.owner.name, target.cookie, target.local.address,
                                    with_atomic)
        with during(f"statuses {statuses}"):
            for token in range(OPERATIONS):
                if statuses[token] == Status.SUCCESS or (with_atomic and token == 1):
                    target.owner.expect(b"operation %d" % token)
                target.owner.expect(b"plain %d" % token)
            ping_pong(target.user, target.owner)
        return statuses[2] == Status.DROPPED
    wait_for(drops_a_write, "a write with a good key to be dropped")
