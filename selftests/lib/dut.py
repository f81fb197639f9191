# SPDX-License-Identifier: GPL-2.0
"""Host a under the test peer's treatment, with a connection of its own that must go on meanwhile."""
import sys

from .checks import check, check_equal, during, figures, wait_for
from .pattern import pattern
from .peer import Peer
from .traffic import connect, ping_pong, seeds


class Dut:
    def __init__(self, a, b, address="address"):
        self.host = a
        self.peer = b.call(Peer, getattr(a, address))
        self.sock = a.socket(address)
        self.port = self.sock.name[1]
        self.bystanders = connect(a, a, tos=200)
        self.counters = a.counters()
        self.bystander_drops = self.drops_of_bystanders()

    def drops_of_bystanders(self):
        return sum(int(line["drops"]) for line in self.host.debugfs_connections() if line["tos"] == "200")

    def check_delivery(self, link, length=5000):
        """A good message is the next thing that the socket reads."""
        data = pattern(next(seeds), length)
        sequence = link.send_message(self.port, data)
        self.sock.expect(data, self.peer.name)
        return sequence

    def check_fatal(self, cases, connect=None):
        """Each (name, reason, frames) is counted and not delivered, and its connection can be made again."""
        connect, count = connect or self.peer.connect, 0
        for count, (name, reason, frames) in enumerate(cases, 1):
            with during(name):
                link = connect()
                self.check_delivery(link)
                before = self.host.count(f"ib_drop_{reason}")
                link.send_frames(frames)
                link.wait_for_end()
                wait_for(lambda: self.host.count(f"ib_drop_{reason}") > before, f"ib_drop_{reason} to count")
                self.sock.expect_nothing()
        self.check_delivery(connect())
        self.check_bystanders()
        figures(bad_frames=count)

    def check_refused(self, reason, **request):
        before = self.host.count(f"ib_reject_{reason}")
        link = self.peer.attempt(**request)
        check(link.their_offer() is None, f"the request was accepted with {link.their_offer()}")
        data = int.from_bytes(link.reject_data()[:4], sys.byteorder, signed=True)
        check(data <= 1, f"reject data {data} would stop a C peer from trying again")
        check_equal(self.host.count(f"ib_reject_{reason}"), before + 1, f"ib_reject_{reason}")

    def check_bystanders(self):
        ping_pong(*self.bystanders)
        check_equal(self.drops_of_bystanders(), self.bystander_drops, "drops of another connection")
