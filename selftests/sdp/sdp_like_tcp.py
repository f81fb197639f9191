# SPDX-License-Identifier: GPL-2.0
"""The same calls on TCP and on SDP."""
import functools
import os
import random
from collections.abc import Callable
from socket import MSG_DONTWAIT, MSG_OOB, MSG_PEEK, MSG_WAITALL, SHUT_RD, SHUT_RDWR, SHUT_WR

from lib.checks import figures, rounds
from lib.differential import Trial, compare
from lib.host import Host
from lib.ksft import KsftNamedVariant, ksft_variants
from lib.registry import test

from .like_tcp import connections, data, endings, names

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


@test(needs=["sdp"], seconds=600)
def seeded(a: Host) -> None:
    """SDP_SEEDS=FIRST:END chooses other sequences."""
    seeds = range(*map(int, os.environ.get("SDP_SEEDS", f"0:{rounds(24)}").split(":")))
    figures(outcomes_compared=a.call(compare, [functools.partial(random_calls, seed) for seed in seeds]))
