# SPDX-License-Identifier: GPL-2.0
"""The kernel's mptcp_connect, with `-s TCP`, swaps two files in each of its modes: plainly, and under sdp-run."""
from typing import NamedTuple

from lib import system
from lib.checks import PATIENCE, check, check_equal, during, figures, wait_for
from lib.host import Host
from lib.ksft import KsftNamedVariant, ksft_variants
from lib.moving import move_at_once
from lib.programs import Program, random_file
from lib.registry import test
from lib.uapi import MIB

PORT = 4300
# The client sends data in its SYN and the server takes it, with no cookie.
FAST_OPEN_ALWAYS = 0x207


class Mode(NamedTuple):
    flags: str
    size: int = 8 * MIB
    address: str = "address"
    connections: int = 1
    # The client closes, with bytes unread, once so many have gone each way.
    cut: int | None = None
    # Why it must stay on TCP.
    stays: str | None = None


MODES = {
    "poll": Mode("-m poll"),
    "mmap": Mode("-m mmap"),
    "sendfile": Mode("-m sendfile"),
    "splice": Mode("-m splice"),
    "ipv6": Mode("-6", address="address6"),
    "with_peek": Mode("-P saveWithPeek"),
    "after_peek": Mode("-P saveAfterPeek"),
    "small_buffers": Mode("-S 16384 -R 65536", size=2 * MIB),
    "fast_open": Mode("-o MPTFO"),
    "transparent": Mode("-o TRANSPARENT"),
    "disconnect": Mode("", size=4 * MIB, connections=3),
    "fast_close": Mode("", cut=4 * MIB),
    "slow": Mode("-r 100", size=500),
    # It refuses a TCP_INQ above 1 KiB.
    "inq": Mode("-c TCPINQ -r 200", size=1000),
    "time_stamps": Mode("-c TIMESTAMPNS", size=MIB, stays="option"),
    "mark": Mode("-M 1", size=MIB, stays="route"),
}


def check_copy(host: Host, copy: str, original: str, times: int, least: int | None) -> None:
    with open(copy, "rb") as file, open(original, "rb") as other:
        found, expected = file.read(), other.read() * times
    least = len(expected) if least is None else least
    check(len(found) >= least and expected.startswith(found), f"{copy}, of {len(found)} bytes, is wrong")


@test(needs=["sdp", "one guest"], seconds=300)
@ksft_variants([KsftNamedVariant(name, mode) for name, mode in MODES.items()])
def mode(a: Host, b: Host, mode: Mode) -> None:
    def start(host: Host, file: str, options: list[object] | None, *flags: object) -> Program:
        command = [system.built_file("mptcp_connect"), "-s", "TCP", "-t", PATIENCE, "-p", PORT, "-i", file,
                   "-I", mode.connections, *mode.flags.split(), *flags, getattr(b, mode.address)]
        preload = [] if mode.stays else ["env", f"LD_PRELOAD={system.built_file('await_move.so')}"]
        return host.call(Program, command, options, ("sh", "-c", f'exec "$@" >{file}.got', "-", *preload))

    move_at_once(a, b)
    a.change("/proc/sys/net/ipv4/tcp_fastopen", FAST_OPEN_ALWAYS)
    request, answer = a.call(random_file, mode.size), b.call(random_file, mode.size)
    for options in None, []:
        with during("on TCP" if options is None else "under sdp-run"):
            check_equal(a.sdp_count("moves"), 0, "moves on plain TCP")
            server = start(b, answer, options, "-l", *(["-f", -1] if mode.cut else []))
            wait_for(lambda: server.listens(PORT), "the server")
            client = start(a, request, options, *(["-f", mode.cut] if mode.cut else []))
            check_equal((client.finish(), server.finish()), ("", ""), "their complaints")
            a.call(check_copy, f"{request}.got", answer, mode.connections, mode.cut)
            # A reset drops what the server has not read.
            b.call(check_copy, f"{answer}.got", request, mode.connections, mode.cut and 0)

    moves, moved = a.sdp_count("moves"), a.sdp_count("rx_bytes")
    figures(moved_ends=moves, rdma_bytes=moved)
    if mode.stays:
        check(not moved and a.sdp_count(f"stay_{mode.stays}"), f"it has not stayed on TCP for its {mode.stays}")
    else:
        # The tail of each direction goes by TCP.
        check(moves >= 2 * mode.connections and moved >= mode.connections * mode.size // 4, "too little has moved")
