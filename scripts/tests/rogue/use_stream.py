# SPDX-License-Identifier: GPL-2.0
"""Uses the rogue socket family beside this file. It loads modules, so run it only in a test guest."""

import ctypes
import errno
import os
import socket
import subprocess
import time
import unittest
from pathlib import Path

MODULE = Path(__file__).with_name("rogue_stream.ko")
FAMILY = 27
libc = ctypes.CDLL(None, use_errno=True)


def is_listed():
    return "ROGUE" in Path("/proc/net/protocols").read_text()


class Rogue(unittest.TestCase):
    def open(self):
        subprocess.run(["insmod", MODULE], check=True)
        self.addCleanup(subprocess.run, ["rmmod", "rogue_stream"], check=True)
        return self.enterContext(socket.socket(FAMILY))

    def test_false_counts_are_cut(self):
        sock, (out, into) = self.open(), os.pipe()
        self.assertEqual(os.splice(sock.fileno(), into, 4096), 4096)
        self.assertEqual(os.splice(out, sock.fileno(), 4096), 4096)
        self.assertEqual((sock.send(b"abc"), sock.recv_into(bytearray(5))), (3, 5))
        with self.assertRaises(OSError) as caught:
            sock.send(b"x", socket.MSG_OOB)
        self.assertEqual(caught.exception.errno, errno.EIO)

    def test_splice_shows_no_unwritten_memory(self):
        sock, (out, into) = self.open(), os.pipe()
        for _ in range(8):
            # These pages are freed just before the next splice takes some.
            os.write(into, b"x" * 32768)
            os.read(out, 32768)
            self.assertEqual(os.read(out, os.splice(sock.fileno(), into, 32768)), bytes(32768))

    def test_a_family_that_is_dropped_early_leaves_the_list(self):
        sock = self.open()
        self.assertTrue(is_listed())
        sock.listen()
        self.assertFalse(is_listed())
        self.assertEqual(sock.send(b"abc"), 3)

    def test_a_failing_init_waits_for_whoever_asks(self):
        with subprocess.Popen(["insmod", MODULE, "fails=1"], stderr=subprocess.DEVNULL) as loading:
            while not is_listed():
                self.assertIsNone(loading.poll())
                time.sleep(0.02)
            self.assertEqual((libc.socket(FAMILY, socket.SOCK_STREAM, 0), ctypes.get_errno()), (-1, errno.EAFNOSUPPORT))
        self.assertEqual((loading.returncode, is_listed()), (1, False))


unittest.main()
