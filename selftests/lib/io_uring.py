# SPDX-License-Identifier: GPL-2.0
"""Socket calls through io_uring, by the bare system calls of include/uapi/linux/io_uring.h."""
import concurrent.futures
import contextlib
import ctypes
import mmap
import os
import select
import struct
import time

from .checks import PATIENCE, check, check_equal
from .system import libc, raise_errno

SYS_IO_URING_SETUP, SYS_IO_URING_ENTER = 425, 426
IORING_OFF_SQES = 0x10000000
IORING_SETUP_NO_SQARRAY = 1 << 16
IORING_OP_SENDMSG, IORING_OP_SEND, IORING_OP_RECV, IORING_OP_URING_CMD = 9, 26, 27, 46
SOCKET_URING_OP_SETSOCKOPT = 3
IOSQE_ASYNC = 1 << 4


def syscall(*arguments):
    result = libc.syscall(*map(ctypes.c_long, arguments))
    if result < 0:
        raise_errno()
    return result


def submit(sqe):
    """Returns the result, and the time.monotonic() at which a thread that watches the ring saw the CQE.

    Another thread submits."""
    params = ctypes.create_string_buffer(struct.pack("=8xI", IORING_SETUP_NO_SQARRAY), 120)
    with contextlib.ExitStack() as stack:
        ring = syscall(SYS_IO_URING_SETUP, 1, ctypes.addressof(params))
        stack.callback(os.close, ring)
        sq_tail, cqes = struct.unpack_from("=44xI52xI", params)
        rings = stack.enter_context(mmap.mmap(ring, mmap.PAGESIZE))
        sqes = stack.enter_context(mmap.mmap(ring, mmap.PAGESIZE, offset=IORING_OFF_SQES))
        sqes[:len(sqe)] = sqe
        struct.pack_into("=I", rings, sq_tail, 1)
        submitter = stack.enter_context(concurrent.futures.ThreadPoolExecutor(1))
        submitted = submitter.submit(syscall, SYS_IO_URING_ENTER, ring, 1, 0, 0, 0, 0)
        check(select.select([ring], [], [], PATIENCE)[0], "no CQE came")
        seen = time.monotonic()
        check_equal(submitted.result(), 1, "SQEs submitted")
        return struct.unpack_from("=8xi", rings, cqes)[0], seen


def setsockopt(sock, level, option, value, sqe_flags=0):
    """Returns the time at which the CQE was seen."""
    value = ctypes.create_string_buffer(value, len(value))
    result, seen = submit(struct.pack("=BB2xiI4xII20xIQ", IORING_OP_URING_CMD, sqe_flags, sock.fileno(),
                                      SOCKET_URING_OP_SETSOCKOPT, level, option, len(value), ctypes.addressof(value)))
    check_equal(result, 0, "the CQE's result")
    return seen


def transfer(opcode, sock, address, length):
    """Returns the CQE's result: a length, or a negative errno."""
    return submit(struct.pack("=B3xi8xQI", opcode, sock.fileno(), address, length))[0]
