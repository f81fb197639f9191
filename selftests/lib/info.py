# SPDX-License-Identifier: GPL-2.0
"""The RDS_INFO_* socket options."""
import collections
import ctypes
import errno
import socket

from . import system, uapi
from .checks import check_equal

Connection = collections.namedtuple("Connection", "local remote transport flags")
IbConnection = collections.namedtuple(
    "IbConnection", "local remote local_gid remote_gid max_send_wr max_recv_wr max_send_sge mr_max mr_size tos sl "
    "padding cache_allocs")


def records(option, layout=None):
    """The option's records, as bytes. The buffer starts as 0xff, so that what the kernel leaves out shows."""
    with socket.socket(uapi.AF_RDS, socket.SOCK_SEQPACKET) as sock:
        room = 8192
        while True:
            data = ctypes.create_string_buffer(b"\xff" * room, room)
            length = ctypes.c_uint(room)
            each = system.libc.getsockopt(sock.fileno(), uapi.SOL_RDS, option, data, ctypes.byref(length))
            if each > 0:
                break
            if ctypes.get_errno() != errno.ENOSPC:
                system.raise_errno()
            room = 2 * length.value
    if layout:
        check_equal(each, layout.size, f"size of a record of option {option}")
    raw = data.raw
    return [raw[at:at + each] for at in range(0, length.value, each)]


def address_text(packed):
    if len(packed) == 4 or packed.startswith(bytes(10) + b"\xff\xff"):
        return socket.inet_ntop(socket.AF_INET, packed[-4:])
    return socket.inet_ntop(socket.AF_INET6, packed)


def counters():
    pairs = map(uapi.COUNTER.unpack, records(uapi.INFO_COUNTERS, uapi.COUNTER))
    return {name.rstrip(b"\0").decode(): value for name, value in pairs}


def connections():
    fields = map(uapi.CONNECTION6.unpack, records(uapi.INFO6_CONNECTIONS, uapi.CONNECTION6))
    return [Connection(address_text(local), address_text(remote), transport.split(b"\0")[0].decode(), flags)
            for _, _, local, remote, transport, flags in fields]


def ib_connections(option):
    layout = uapi.IB_CONNECTION if option == uapi.INFO_IB_CONNECTIONS else uapi.IB_CONNECTION6
    return [IbConnection(address_text(local), address_text(remote), *rest)
            for local, remote, *rest in map(layout.unpack, records(option, layout))]
