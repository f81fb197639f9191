# SPDX-License-Identifier: GPL-2.0
"""Forbidding a TCP port by Landlock, and by a cgroup's BPF program."""
import ctypes
import os
import socket
import struct

from . import system
from .stream import checked

LANDLOCK_CREATE_RULESET, LANDLOCK_ADD_RULE, LANDLOCK_RESTRICT_SELF = 444, 445, 446
LANDLOCK_RULE_NET_PORT, LANDLOCK_ACCESS_NET_CONNECT_TCP = 2, 2
BPF = {"x86_64": 321, "aarch64": 280}
BPF_PROG_LOAD, BPF_LINK_CREATE = 5, 28
BPF_PROG_TYPE_CGROUP_SOCK_ADDR, BPF_CGROUP_INET4_CONNECT = 18, 10
CGROUPS = "/sys/fs/cgroup"


def syscall(number: int, *args: int | bytes) -> int:
    return checked(system.libc.syscall(number, *(ctypes.c_long(arg) if isinstance(arg, int) else arg for arg in args)))


def landlock_allow_only(port: int) -> None:
    """For the rest of this thread's life."""
    handled = struct.pack("QQ", 0, LANDLOCK_ACCESS_NET_CONNECT_TCP)
    ruleset = syscall(LANDLOCK_CREATE_RULESET, handled, len(handled), 0)
    rule = struct.pack("QQ", LANDLOCK_ACCESS_NET_CONNECT_TCP, port)
    syscall(LANDLOCK_ADD_RULE, ruleset, LANDLOCK_RULE_NET_PORT, rule, 0)
    syscall(LANDLOCK_RESTRICT_SELF, ruleset, 0)


def bpf(command: int, attributes: bytes) -> int:
    return syscall(BPF[os.uname().machine], command, attributes, len(attributes))


def cgroup_forbid(port: int) -> None:
    """For IPv4, until this process ends."""
    program = [(0x61, 0x12, 24, 0),  # r2 = ctx->user_port
               (0xb7, 0, 0, 1),  # r0 = 1
               (0x55, 2, 1, socket.htons(port)),  # if r2 != port, skip one
               (0xb7, 0, 0, 0),  # r0 = 0
               (0x95, 0, 0, 0)]  # exit
    code = ctypes.create_string_buffer(b"".join(struct.pack("BBhi", *instruction) for instruction in program))
    licence = ctypes.create_string_buffer(b"GPL")
    loaded = bpf(BPF_PROG_LOAD, struct.pack("IIQQ44xI", BPF_PROG_TYPE_CGROUP_SOCK_ADDR, len(program),
                                            ctypes.addressof(code), ctypes.addressof(licence),
                                            BPF_CGROUP_INET4_CONNECT))
    system.mount_once("cgroup2", CGROUPS)
    bpf(BPF_LINK_CREATE, struct.pack("IIII", loaded, os.open(CGROUPS, os.O_RDONLY), BPF_CGROUP_INET4_CONNECT, 0))
