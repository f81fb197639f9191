# SPDX-License-Identifier: GPL-2.0
"""The same calls on TCP, on SDP, and on TCP sockets whose bytes move."""
import functools
import os
import random
from collections.abc import Callable
from socket import MSG_DONTWAIT, MSG_OOB, MSG_PEEK, MSG_WAITALL, SHUT_RD, SHUT_RDWR, SHUT_WR

from lib.checks import check, figures, rounds
from lib.differential import MovedTrial, Trial, compare
from lib.host import Host
from lib.ksft import KsftNamedVariant, ksft_variants
from lib.moving import move_at_once
from lib.registry import test

from .like_tcp import connections, data, endings, names, only_tcp

GROUPS = {"names": names, "connections": connections, "data": data, "endings": endings}


def random_calls(seed: int, t: Trial) -> None:
    rng, ends, history = random.Random(seed), t.pair(SO_OOBINLINE=seed % 4 == 3), []
    urgent = MSG_OOB if seed % 2 else 0
    for step in range(30):
        alive = [end for end in ends if end.fileno() >= 0]
        if not alive:
            return
        end, size = rng.choice(alive), rng.choice((1, 2, 100, 4096, 4097))
        # Little enough that neither kind of socket runs out of room.
        sends = [("send", rng.randbytes(size), flags) for flags in (0, 0, urgent) if end.sent < 20000]
        reads = [("recv", size, flags | MSG_DONTWAIT) for flags in (0, 0, MSG_PEEK, MSG_WAITALL, urgent)]
        endings = [*(("shutdown", how) for how in (SHUT_RD, SHUT_WR, SHUT_WR, SHUT_RDWR)), ("close",), ("abort",)]
        name, *args = rng.choice(endings if rng.random() < step / 100 else [*sends, *sends, *reads, ("error",)])
        end.sent += size if name == "send" else 0
        history.append(f"{'LR'[ends.index(end)]}.{name}{[len(arg) if type(arg) is bytes else arg for arg in args]}")
        t.context = f"seed {seed}, step {step}, after {' '.join(history[-8:])}"
        t.see(getattr(end, name), *args)
        t.settle(*ends)


@test(needs=["sdp"], seconds=300, tags=["closes-tcp-listener"])
@ksft_variants([KsftNamedVariant(name, group.SCRIPTS) for name, group in GROUPS.items()])
def scripted(a: Host, scripts: list[Callable[[Trial], None]]) -> None:
    figures(outcomes_compared=a.call(compare, scripts))


def seeded_scripts() -> list[Callable[[Trial], None]]:
    """SDP_SEEDS=FIRST:END chooses other sequences."""
    seeds = range(*map(int, os.environ.get("SDP_SEEDS", f"0:{rounds(24)}").split(":")))
    return [functools.partial(random_calls, seed) for seed in seeds]


@test(needs=["sdp"], seconds=600)
def seeded(a: Host) -> None:
    figures(outcomes_compared=a.call(compare, seeded_scripts()))


@test(needs=["sdp"], seconds=300, tags=["closes-tcp-listener"])
@ksft_variants([KsftNamedVariant(f"{name}{'_returning' * stirs}", group.SCRIPTS, stirs)
                for name, group in (GROUPS | {"only_tcp": only_tcp}).items() for stirs in (False, True)
                if name != "names" or not stirs])
def moved(a: Host, scripts: list[Callable[[Trial], None]], stirs: bool) -> None:
    """Each connection is on RDMA before the script gets it. With `stirs` it returns and moves at random."""
    move_at_once(a)
    figures(outcomes_compared=a.call(compare, scripts, functools.partial(MovedTrial, stirs=stirs)),
            moves=a.sdp_count("moves"), returns=a.sdp_count("returns"))
    check(a.sdp_count("moves"), "nothing has moved")


@test(needs=["sdp"], seconds=600)
def moved_seeded(a: Host) -> None:
    move_at_once(a)
    figures(outcomes_compared=a.call(compare, seeded_scripts(), functools.partial(MovedTrial, stirs=True)),
            moves=a.sdp_count("moves"), returns=a.sdp_count("returns"))
    check(a.sdp_count("moves") > 2 * len(seeded_scripts()), "no connection has moved a second time")
