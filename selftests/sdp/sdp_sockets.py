# SPDX-License-Identifier: GPL-2.0
"""What an SDP socket has that a TCP socket has not."""
import errno
import os
import socket
import struct

from lib import module, sdp, system
from lib.checks import check, check_equal, during, fails_with
from lib.host import Host, one_for_each_kernel
from lib.registry import test
from lib.stream import Stream, checked
from lib.stream_traffic import join, listen, ping_pong

PRIVILEGED_PORT = 635


def create(kind: int, protocol: int) -> None:
    os.close(checked(system.libc.socket(sdp.AF_SDP, kind, protocol)))


def check_creation(host: Host) -> None:
    create(socket.SOCK_STREAM, socket.IPPROTO_TCP)
    for kind, protocol in (socket.SOCK_DGRAM, 0), (socket.SOCK_SEQPACKET, 0), (socket.SOCK_STREAM, socket.IPPROTO_UDP):
        with during(f"{kind}, {protocol}"), fails_with(errno.ESOCKTNOSUPPORT, errno.EPROTONOSUPPORT):
            create(kind, protocol)
    with Stream() as listener, Stream() as client:
        with fails_with(errno.EAGAIN):
            module.unload("sdp")
        name = struct.pack("H", sdp.AF_SDP) + struct.pack("!H4s8x", 7000, socket.inet_aton(host.address))
        listener.raw("bind", name, len(name))
        listener.listen()
        client.raw("connect", name, len(name))
        with listener.accept_one() as server:
            client.send(b"family 27")
            check_equal(server.recv(100), b"family 27", "what was read")


@test(needs=["sdp"])
def creation(a: Host) -> None:
    a.call(check_creation)


@test(needs=["sdp", "siw"])
def privileged_iwarp_port(a: Host, b: Host) -> None:
    for host in one_for_each_kernel(a, b):
        host.sdp_unload()
        host.sdp_load(iwarp_port=PRIVILEGED_PORT)
    listener = listen(b)
    check(f":{PRIVILEGED_PORT:04X} " in b.read("/proc/net/tcp"), "TCP has no listener on that port")
    ping_pong(*join(a, listener))
