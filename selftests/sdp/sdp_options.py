# SPDX-License-Identifier: GPL-2.0
"""A socket does not pretend: to obey an option, to be TCP's, or to have no security label."""
import ctypes
import errno
import os
import select
import socket
import struct

from lib import sdp, system, undo
from lib.checks import PATIENCE, check, check_equal, during, fails_with
from lib.host import Host
from lib.pattern import check_bytes
from lib.registry import test
from lib.stream import Stream, checked, stream_bytes
from lib.stream_traffic import connect, join, listen, ping_pong
from lib.uapi import KIB

SO_ATTACH_FILTER, SO_MAX_PACING_RATE, SO_BINDTOIFINDEX = 26, 47, 62
TRACEFS = "/sys/kernel/tracing"
IOCB_CMD_POLL = 5
# io_setup, io_destroy, io_submit and io_getevents
AIO_CALLS = {"x86_64": (206, 207, 209, 208), "aarch64": (0, 1, 2, 4)}


def set_restrictions(a: Host) -> None:
    drop_all = ctypes.create_string_buffer(struct.pack("HBBI", 6, 0, 0, 0))
    restrictions = {socket.SO_BINDTODEVICE: b"lo", SO_BINDTOIFINDEX: 1, socket.SO_MARK: 5, socket.SO_DONTROUTE: 1,
                    SO_ATTACH_FILTER: struct.pack("HP", 1, ctypes.addressof(drop_all)), SO_MAX_PACING_RATE: 1000}
    left, right = connect(a, a)
    for name, value in restrictions.items():
        with during(f"option {name}"):
            Stream(sdp=False).setsockopt(socket.SOL_SOCKET, name, value)
            for sock in a.stream(), left:
                with fails_with(errno.EOPNOTSUPP):
                    sock.setsockopt(socket.SOL_SOCKET, name, value)
    left.setsockopt(socket.SOL_SOCKET, socket.SO_BINDTODEVICE, b"")
    check_equal(left.set(SO_MARK=0, SO_PRIORITY=1).get("SO_MARK"), 0, "the mark")
    with socket.socket(fileno=checked(system.libc.socket(sdp.AF_SDP, socket.SOCK_STREAM, socket.IPPROTO_TCP))) as sock:
        check_equal(sock.getsockopt(socket.SOL_SOCKET, socket.SO_PROTOCOL), 0, "SO_PROTOCOL")
    ping_pong(left, right)


@test(needs=["sdp"])
def restrictions_are_refused(a: Host) -> None:
    a.call(set_restrictions)


def trace_accept(a: Host) -> None:
    listener = listen(a)
    client = a.stream().connect_to(listener.getsockname())
    listener.await_event("IN")
    system.mount_once("tracefs", TRACEFS)
    system.write(f"{TRACEFS}/kprobe_events", "p:label security_sk_clone")
    undo.later(system.run, ["sh", "-c", f": >{TRACEFS}/kprobe_events"])
    with open(f"{TRACEFS}/trace", "w"):
        a.change(f"{TRACEFS}/events/kprobes/label/enable", 1)
    server = listener.accept_one()
    caller = f"-{system.libc.gettid()} "
    check(any(caller in line and " label: " in line for line in system.read(f"{TRACEFS}/trace").splitlines()),
          "accept did not ask the security modules to copy the listener's label")
    ping_pong(client, server)


@test(needs=["sdp", "stock kernel"])
def accepted_socket_gets_a_label(a: Host) -> None:
    """The guests have no policy, under which labels would differ, so this sees the call that copies one."""
    a.call(trace_accept)


def poll_by_aio(a: Host) -> None:
    setup, destroy, submit, get_events = AIO_CALLS[os.uname().machine]
    listener = listen(a)
    context, event = ctypes.c_ulong(), ctypes.create_string_buffer(32)
    checked(system.libc.syscall(setup, 1, ctypes.byref(context)))
    request = ctypes.create_string_buffer(
        struct.pack("=QIIHhIQ32x", 0, 0, 0, IOCB_CMD_POLL, 0, listener.fileno(), select.POLLIN))
    for client in a.stream(), a.stream():
        checked(system.libc.syscall(submit, context, 1, ctypes.byref(ctypes.c_void_p(ctypes.addressof(request)))))
        check_equal(system.libc.syscall(get_events, context, 0, 1, event, None), 0, "events before a client")
        client.connect_to(listener.getsockname())
        check_equal(system.libc.syscall(get_events, context, 1, 1, event, struct.pack("ll", PATIENCE, 0)), 1, "events")
        check_equal(struct.unpack("QQqq", event.raw)[2] & select.POLLIN, select.POLLIN, "the event")
        ping_pong(client, listener.accept_one())
    checked(system.libc.syscall(destroy, context))


@test(needs=["sdp"])
def aio_polls_a_listener(a: Host) -> None:
    a.call(poll_by_aio)


def splice_stream(a: Host) -> None:
    (left, right), (out, into) = join(a, listen(a)), os.pipe()
    with fails_with(errno.EAGAIN):
        os.splice(right.blocking(False).fileno(), into, 10)
    right.blocking(True)
    for length, piece in (1, 100), (5000, 4097), (200 * KIB, 1024 * KIB):
        left.write_all(length)
        while right.received < left.sent:
            count = os.splice(right.fileno(), into, piece)
            check(0 < count <= piece, f"splice gave {count} bytes")
            expected = bytes(stream_bytes(right.receive_seed, right.received, count))
            check_bytes(os.read(out, 1024 * KIB), expected, "the pipe")
            right.received += count
    left.close()
    check_equal(os.splice(right.fileno(), into, 10), 0, "the end of the stream")


@test(needs=["sdp"])
def splice(a: Host) -> None:
    a.call(splice_stream)
