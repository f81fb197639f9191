# SPDX-License-Identifier: GPL-2.0
"""Batches of RDMA operations that may be cut by faults, and the proof that each notification told the truth."""
import collections

from . import adapter, uapi
from .checks import check, check_equal
from .operations import Target
from .traffic import ping_pong, seeds
from .uapi import NOTIFY, Status

SLOT = 12 * uapi.KIB
OPERATIONS = 18


def offsets(kind, kinds):
    return [(token, token * SLOT) for token in range(OPERATIONS) if kinds[token % len(kinds)] == kind]


def set_out(buffer, kind, kinds, seed):
    """Puts the bytes to be moved in the slots that are the source of this kind of operation."""
    buffer.clear()
    for token, offset in offsets(kind, kinds):
        buffer.fill(offset, SLOT, seed + token)


def issue(sock, to, cookie, buffer, kinds):
    for token in range(OPERATIONS):
        kind, offset, data = kinds[token % len(kinds)], token * SLOT, b"%d" % token
        if kind == "add":
            sock.atomic(to, uapi.CMSG_FADD, cookie, buffer.address + offset, [1], offset, NOTIFY, token, data)
        else:
            direction = uapi.WRITE if kind == "write" else uapi.READ
            sock.rdma(to, direction | NOTIFY, cookie, [(buffer.address + offset, SLOT)], offset, token, data)
    notifications = [sock.notification() for _ in range(OPERATIONS)]
    check_equal(sorted(token for token, _ in notifications), list(range(OPERATIONS)), "tokens notified")
    sock.send(to, b"end")
    return dict(notifications)


def check_moved(buffer, kind, kinds, seed, statuses):
    for token, offset in offsets(kind, kinds):
        if statuses[token] == Status.SUCCESS:
            buffer.expect_part(offset, SLOT, seed + token)


def check_messages(sock, statuses):
    delivered = [int(data) for data in iter(lambda: sock.receive().data, b"end")]
    check_equal(delivered, sorted(set(delivered)), "the messages of a batch, once and in order")
    missing = [token for token, status in statuses.items() if status == Status.SUCCESS and token not in delivered]
    check(not missing, f"operations {missing} were reported done, but their messages were lost: {statuses}")


def check_owner(buffer, kinds, seed, statuses):
    check_moved(buffer, "write", kinds, seed, statuses)
    for token, offset in offsets("add", kinds):
        runs = buffer.word(offset)
        check(runs == 1 or (runs == 0 and statuses[token] != Status.SUCCESS),
              f"atomic {token} ran {runs} times and was reported as {statuses[token]!r}")


class Batches:
    """Writes, reads and, where the device has them, atomics, each with a message and a slot of its own."""

    def __init__(self, user, owner):
        self.kinds = ("write", "read") + ("add",) * (adapter.has_atomics(user.link) and user.ours and owner.ours)
        self.target = Target(user, owner, OPERATIONS * SLOT)
        self.target.register()
        self.statuses = collections.Counter()
        self.seed = self.job = None

    def start(self):
        target, self.seed = self.target, next(seeds) * OPERATIONS
        target.local.call(set_out, "write", self.kinds, self.seed)
        target.remote.call(set_out, "read", self.kinds, self.seed)
        self.job = target.user.start(issue, target.owner.name, target.cookie, target.local, self.kinds)

    def check(self, allowed=(Status.SUCCESS, Status.DROPPED), is_key_dead=False):
        target, statuses = self.target, self.job.result()
        check(set(statuses.values()) <= set(allowed), f"unexpected statuses: {statuses}")
        target.local.call(check_moved, "read", self.kinds, self.seed, statuses)
        target.owner.call(check_messages, statuses)
        if not is_key_dead:
            target.collect()
        target.remote.call(check_owner, self.kinds, self.seed, statuses)
        self.statuses.update(statuses.values())

    def run_undisturbed(self):
        self.start()
        self.check([Status.SUCCESS])

    def finish(self):
        """Shows that the region still works, and that no operation was notified twice."""
        ping_pong(self.target.user, self.target.owner)
        self.run_undisturbed()
        self.target.user.expect_nothing()
        return {"operations": self.statuses.total(), "reported_dropped": self.statuses[Status.DROPPED]}
