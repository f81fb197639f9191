# SPDX-License-Identifier: GPL-2.0
"""Shares a run's instructions between the host and the device, by the call chains that perf has sampled."""

import bisect
import re
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from enum import StrEnum


class Owner(StrEnum):
    TRANSPORT = "transport"
    # With the programs, and their system calls.
    CORE = "core"
    # With the network below it: what an adapter does in silicon.
    DEVICE = "device"
    # An idle processor, or perf.
    NOBODY = "nobody"


@dataclass(frozen=True)
class Symbol:
    module: str
    name: str


MODULES = {
    **dict.fromkeys(("rds_rdma", "rdma_ulp", "sdp", "smc", "rds_tcp"), Owner.TRANSPORT),
    "rds": Owner.CORE,
    **dict.fromkeys(("rdma_rxe", "siw", "veth"), Owner.DEVICE),
}
PROGRAMS = ("rdsctl", "sdp-run")
USER_SPACE = Symbol("user space", "-")
# Taking a sample costs as much as walking this many frames, before it walks any.
FIXED_FRAMES = 3
# What `perf script --fields comm,time,ip` prints for one sample.
SAMPLE = re.compile(r"^ *(\S.*?) +(\d+\.\d+): *\n((?:\s+[0-9a-f]+\n)*)", re.MULTILINE)


class Symbols:
    def __init__(self, kallsyms: str) -> None:
        lines = (line.split() for line in kallsyms.splitlines())
        code = sorted((int(address, 16), module[0].strip("[]") if module else "kernel", name)
                      for address, kind, name, *module in lines if kind in "tTwW" and not name.startswith("__pfx_"))
        self.starts = [start for start, _, _ in code]
        self.symbols = [USER_SPACE, *(Symbol(module, name) for _, module, name in code)]

    def at(self, address: int) -> Symbol:
        return self.symbols[bisect.bisect_right(self.starts, address)]


@dataclass(frozen=True)
class Sample:
    task: str
    # From the leaf.
    chain: tuple[Symbol, ...]

    def owner(self, is_tcp: bool) -> tuple[Owner, int]:
        """With the depth of the frame that decides it. TCP's own work runs below `net_rx_action`."""
        for depth, symbol in enumerate(self.chain):
            if symbol.module in MODULES:
                return MODULES[symbol.module], depth
            if symbol.name.startswith("veth_") or (symbol.name == "net_rx_action" and not is_tcp):
                return Owner.DEVICE, depth
        if self.task.startswith(("swapper", "perf")):
            return Owner.NOBODY, len(self.chain)
        return Owner.CORE if is_tcp or self.task in PROGRAMS else Owner.DEVICE, len(self.chain)


def parse(script: str, symbols: Symbols, started: float, seconds: float) -> list[Sample]:
    """The samples of the measured part of a run."""
    return [Sample(task, tuple(symbols.at(int(address, 16)) for address in chain.split()) or (USER_SPACE,))
            for task, time, chain in SAMPLE.findall(script) if 0 <= float(time) - started <= seconds]


def weigh(samples: Sequence[Sample], cost: float, sampled_cost: float) -> dict[Sample, float]:
    """Shares out the `cost` of a run without sampling.

    A timer that expires while a sample is taken repeats that sample. The deeper the chain, the likelier that is, so
    the device's deep chains would count for too much.
    """
    counts = Counter(samples)
    frames = {sample: FIXED_FRAMES + len(sample.chain) for sample in counts}
    repeated = max(0.0, 1 - cost / sampled_cost) * len(samples) / sum(frames[sample] for sample in samples)
    weights = {sample: count * (1 - repeated * frames[sample]) for sample, count in counts.items()}
    total = sum(weights.values())
    return {sample: weight * cost / total for sample, weight in weights.items()}


def shares(weights: Mapping[Sample, float], is_tcp: bool) -> dict[str, float]:
    found = dict.fromkeys(Owner, 0.0)
    for sample, weight in weights.items():
        found[sample.owner(is_tcp)[0]] += weight
    return {"host": found[Owner.TRANSPORT] + found[Owner.CORE], "transport": found[Owner.TRANSPORT],
            "device": found[Owner.DEVICE]}
