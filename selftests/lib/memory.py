# SPDX-License-Identifier: GPL-2.0
"""User memory for RDMA."""
import ctypes
import mmap
import os

from . import lending
from .pattern import check_bytes, pattern
from .remote import Remote


class Buffer(Remote):
    """Page-aligned and zeroed: anonymous memory, or a shared mapping of the file at path."""

    constants = ("address", "size")

    def __init__(self, size, path=None):
        self.size = size
        if path:
            with open(path, "w+b") as file:
                os.posix_fallocate(file.fileno(), 0, size)
                self.map = mmap.mmap(file.fileno(), size)
        else:
            self.map = mmap.mmap(-1, size, mmap.MAP_PRIVATE)
        self.address = ctypes.addressof(ctypes.c_char.from_buffer(self.map))

    def read(self, offset, length):
        return self.map[offset:offset + length]

    def write(self, offset, data):
        self.write_unsynced(offset, data)
        lending.sync_for_device(self.address + offset, len(data))

    def write_unsynced(self, offset, data):
        self.map[offset:offset + len(data)] = data

    def fill(self, offset, length, seed, skip=0):
        self.write(offset, pattern(seed, length, skip))

    def clear(self):
        self.write(0, bytes(self.size))

    def word(self, offset):
        return int.from_bytes(self.read(offset, 8), "little")

    def set_word(self, offset, value):
        self.write(offset, value.to_bytes(8, "little"))

    def expect_part(self, offset, length, seed, skip=0):
        check_bytes(self.read(offset, length), pattern(seed, length, skip), f"the buffer from {offset}")

    def expect(self, *pieces):
        """The buffer holds these pieces, each given like the arguments of fill, and zeros everywhere else."""
        expected = bytearray(self.size)
        for offset, length, seed, *skip in pieces:
            expected[offset:offset + length] = pattern(seed, length, *skip)
        check_bytes(self.map[:], expected, "the buffer")
