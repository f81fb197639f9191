# SPDX-License-Identifier: GPL-2.0
"""RDS's pools of MRs, made small enough to exhaust."""
from .checks import check, wait_for
from .rds_socket import unless_busy
from .uapi import KIB

LARGE, SMALL = 3, 5
TINY = {"rds_ib_mr_1m_pool_size": LARGE, "rds_ib_mr_8k_pool_size": SMALL}


def take_all(sock, address, length):
    cookies = []
    while len(cookies) < 100 and (cookie := unless_busy(sock.get_mr, address, length)):
        cookies += cookie
    return cookies


def check_capacity(sock, address):
    """Large regions first, since a small one may borrow from their pool."""
    def both():
        sock.free_mr(0)
        taken = take_all(sock, address, 64 * KIB), take_all(sock, address, 4 * KIB)
        for cookie in sum(taken, []):
            sock.free_mr(cookie)
        check(len(taken[0]) <= LARGE and len(taken[1]) <= SMALL, f"the pools gave {list(map(len, taken))} regions")
        return list(map(len, taken)) == [LARGE, SMALL]
    wait_for(both, "the pools to give all their regions")


def count_failures(sock, address, count):
    failures = 0
    for number in range(count):
        try:
            sock.free_mr(sock.get_mr(address, (4 * KIB, 40 * KIB)[number % 2]))
        except OSError:
            failures += 1
    return failures
