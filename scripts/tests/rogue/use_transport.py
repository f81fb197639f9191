# SPDX-License-Identifier: GPL-2.0
"""Uses the rogue RDS transport beside this file. It loads modules, so run it only in a test guest."""

import ctypes
import os
import subprocess
import unittest
from pathlib import Path

from lib import uapi
from lib.leaks import pinned_pages
from lib.rds_socket import Socket

MODULE = Path(__file__).with_name("rogue_transport.ko")


class Rogue(unittest.TestCase):
    def pages_pinned_after_unloading(self, *parameters):
        """The message that the transport keeps is an atomic, which pins one page."""
        before, result = pinned_pages(), ctypes.c_uint64()
        subprocess.run(["insmod", MODULE, *parameters], check=True)
        sock = Socket(os.environ["ADDR_A"])
        sock.atomic(sock.name, uapi.CMSG_FADD, 1, ctypes.addressof(result), [1], token=7)
        self.assertEqual(sock.notification(), (7, uapi.Status.SUCCESS))
        sock.close()
        self.assertEqual(pinned_pages() - before, 1)
        subprocess.run(["rmmod", "rogue_transport"], check=True)
        return pinned_pages() - before

    def test_unloading_waits_for_a_message_that_is_dropped_with_its_transport(self):
        self.assertEqual(self.pages_pinned_after_unloading(), 0)

    def test_a_message_that_is_dropped_later_leaves_no_work_to_outlive_the_module(self):
        self.assertEqual(self.pages_pinned_after_unloading("late=1"), 1)

    def test_a_key_that_the_core_holds_cannot_be_given_again(self):
        subprocess.run(["insmod", MODULE], check=True)
        self.addCleanup(subprocess.run, ["rmmod", "rogue_transport"], check=True)
        sock, word = Socket(os.environ["ADDR_A"]), ctypes.c_uint64()
        self.addCleanup(sock.close)
        cookie = sock.get_mr(ctypes.addressof(word), 8)
        self.assertRaises(FileExistsError, sock.get_mr, ctypes.addressof(word), 8)
        sock.free_mr(cookie)
        self.assertEqual(sock.get_mr(ctypes.addressof(word), 8), cookie)


unittest.main()
