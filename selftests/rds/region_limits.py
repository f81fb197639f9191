# SPDX-License-Identifier: GPL-2.0
"""What an ordinary user may register: pages up to RLIMIT_MEMLOCK, and a share of each pool."""
import errno
import resource

from lib.checks import check, check_equal, fails_with
from lib.children import in_child, succeeds
from lib.host import Host
from lib.ksft import KsftNamedVariant, ksft_variants
from lib.limits import OTHER_USER, USER, as_user
from lib.rds_socket import Socket, unless_busy
from lib.registry import test
from lib.traffic import connect
from lib.uapi import KIB, MIB

POOL = 64


def limit_locked_memory(limit: int) -> None:
    resource.setrlimit(resource.RLIMIT_MEMLOCK, (limit, resource.RLIM_INFINITY))


def register_past_the_limit(a: Host) -> None:
    (sock, _), buffer = connect(a, a), a.buffer(MIB)
    address = buffer.address
    limit_locked_memory(64 * KIB)
    pinned = a.pinned_pages()

    def is_refused() -> None:
        with fails_with(errno.ENOMEM):
            sock.get_mr(address, 1)
        with fails_with(errno.ENOMEM):
            sock.send_mapping(sock.name, address, 1)
    with as_user(USER):
        with fails_with(errno.ENOMEM):
            sock.get_mr(address, MIB)
        cookies = [sock.get_mr(address + offset, 32 * KIB) for offset in (0, 32 * KIB)]
        is_refused()
        check(succeeds(in_child(is_refused)), "a new process of the user has a limit of its own")
        # A freed region must count no longer, though its pages are unpinned later.
        for _ in range(20):
            sock.free_mr(cookies.pop(0))
            cookies.append(sock.get_mr(address, 32 * KIB))
    with as_user(OTHER_USER):
        cookies.append(sock.get_mr(address, 64 * KIB))
    cookies.append(sock.get_mr(address, MIB // 2))
    for cookie in cookies:
        sock.free_mr(cookie)
    sock.free_mr(0)
    check_equal(a.pinned_pages(), pinned, "pinned pages")


@test(ours="a", tags=["sample-rxe"])
def locked_memory(a: Host) -> None:
    a.call(register_past_the_limit)


def take_all(sock: Socket, address: int, length: int) -> list[int]:
    cookies: list[int] = []
    while len(cookies) <= POOL and (cookie := unless_busy(sock.get_mr, address, length)):
        cookies += cookie
    return cookies


def share_a_pool(a: Host, length: int) -> None:
    sock, buffer = a.socket(), a.buffer(length)
    limit_locked_memory(resource.RLIM_INFINITY)
    for _ in range(2):
        shares = []
        for user in USER, OTHER_USER, 0:
            with as_user(user):
                shares.append(take_all(sock, buffer.address, length))
        check_equal(list(map(len, shares)), [56, 6, 2], "the regions of two users and of root")
        for cookie in sum(shares, []):
            sock.free_mr(cookie)
        sock.free_mr(0)


@test(ours="a", parameters={"rds_ib_mr_1m_pool_size": POOL, "rds_ib_mr_8k_pool_size": POOL})
@ksft_variants([KsftNamedVariant("small", 4 * KIB), KsftNamedVariant("large", 16 * KIB)])
def share_of_the_pool(a: Host, length: int) -> None:
    a.call(share_a_pool, length)
