# SPDX-License-Identifier: GPL-2.0
"""On-demand paging, which the core asks for when it may not pin: here, a file on ext4 with DAX."""
import errno
import mmap
import os

from lib import system, uapi
from lib.checks import check, fails_with, wait_for
from lib.operations import Target
from lib.registry import test
from lib.traffic import ping_pong
from lib.uapi import KIB

MOUNT = "/tmp/rds-dax"
SIZE = 64 * KIB
MAP_FIXED = 0x10
READ_WRITE = mmap.PROT_READ | mmap.PROT_WRITE


def dax_buffer(host):
    if not os.path.ismount(MOUNT):
        host.run("modprobe -a nd_e820 nd_pmem ext4")
        wait_for(lambda: os.path.exists("/dev/pmem0"), "/dev/pmem0")
        host.run("mkfs.ext4 -q -F -b 4096 -O ^has_journal /dev/pmem0")
        os.makedirs(MOUNT, exist_ok=True)
        host.run(f"mount -o dax /dev/pmem0 {MOUNT}")
    return host.buffer(SIZE, f"{MOUNT}/{host.role}")


def dax_buffer_at_zero(host):
    """A region's remote addresses start at 0, and rxe takes those of an on-demand one for virtual addresses."""
    buffer = dax_buffer(host)
    with open(f"{MOUNT}/{host.role}", "r+b") as file:
        if system.libc.mmap(None, SIZE, READ_WRITE, mmap.MAP_SHARED | MAP_FIXED, file.fileno(), 0):
            system.raise_errno()
    buffer.address = 0
    return buffer


@test(ours="b", needs=["plain drivers", "pmem"])
def region(a, b):
    target = Target(a, b, SIZE)
    target.remote = b.call(dax_buffer_at_zero)
    if b.link == "siw":
        with fails_with(errno.EOPNOTSUPP):
            target.owner.get_mr(target.remote.address, SIZE)
        ping_pong(target.user, target.owner)
        return
    pinned = b.pinned_pages()
    for length in SIZE, 20000:
        cookie = target.register(0, length)
        wait_for(lambda: b.pinned_pages() == pinned, "no page to be pinned, although the region is live")
        target.round_trip(length, length)
        target.refused(uapi.WRITE, [(0, 1)], length)
        ping_pong(target.user, target.owner)
        target.owner.free_mr(cookie, uapi.INVALIDATE)
        target.refused(uapi.WRITE, [(0, 1)])
        ping_pong(target.user, target.owner)


@test(ours="ab", needs=["plain drivers", "pmem", "rxe", "test build"])
def failed_registration(a, b):
    target = Target(a, b, SIZE)
    target.remote = b.call(dax_buffer_at_zero)
    b.inject("register 1")
    with fails_with(errno.ENOMEM):
        target.owner.get_mr(target.remote.address, SIZE)
    target.register()
    target.round_trip(SIZE, 1)


@test(ours="a", needs=["plain drivers", "pmem"])
def local_buffer(a, b):
    target = Target(a, b, SIZE)
    target.register()
    target.local = a.call(dax_buffer)
    if a.link == "siw":
        with fails_with(errno.EOPNOTSUPP):
            target.start(uapi.WRITE, [(0, SIZE)])
    else:
        for length in 100, SIZE:
            target.round_trip(length, length)
    ping_pong(target.user, target.owner)
    check(not target.user.pending()[1], "a stray notification")
