# SPDX-License-Identifier: GPL-2.0
"""The kernel's failslab and fail_page_alloc, aimed at one of our modules by the filter on stack traces."""
import contextlib
import itertools
from collections.abc import Callable, Iterator, Sequence

from . import network, system
from .checks import check, during, figures
from .host import Host
from .ksft import KsftNamedVariant
from .remote import Remote

ALLOCATORS = [KsftNamedVariant("slab", "failslab"), KsftNamedVariant("pages", "fail_page_alloc")]
# Enough frames to get from inside the allocator to its caller.
STACK_DEPTH = 12
# A low one lets a connect get far before it fails. A high one reaches what allocates seldom.
PERCENTAGES = {"failslab": (2, 10, 50), "fail_page_alloc": (20, 100)}
MOST_ROUNDS = 100
# As `times`, more than any test allocates.
ENDLESS = 1_000_000


def text_ranges(*modules: str) -> dict[str, tuple[int, int]]:
    """From each module's first function to its last."""
    symbols = system.run(["grep", "-F", *(f"-e[{name}]" for name in modules), "/proc/kallsyms"])
    addresses: dict[str, list[int]] = {name: [] for name in modules}
    for line in symbols.splitlines():
        address, kind, _, module = line.split()
        if kind in "tT":
            addresses[module.strip("[]")].append(int(address, 16))
    return {name: (min(found), max(found)) for name, found in addresses.items()}


class Injector(Remote):
    """Fails allocations that have the chosen module on their stack, and not the RDMA driver."""

    constants = ("allocator",)

    def __init__(self, host: Host, allocator: str, protocol: str) -> None:
        self.allocator = allocator
        self.directory = f"/sys/kernel/debug/{allocator}"
        driver = network.DRIVERS[host.link]
        self.ranges = text_ranges(protocol, "rdma_ulp", driver)
        self.times = 0
        settings = {"verbose": 0, "ignore-gfp-wait": "N", "stacktrace-depth": STACK_DEPTH, "probability": 0}
        if allocator == "fail_page_alloc":
            settings["min-order"] = 0
        for name, value in settings.items():
            host.change(f"{self.directory}/{name}", value)
        self.set_range("reject", driver)

    def set_range(self, kind: str, module: str) -> None:
        for edge, address in zip(("start", "end"), self.ranges[module]):
            system.write(f"{self.directory}/{kind}-{edge}", hex(address))

    def arm(self, module: str, percentage: int, times: int) -> None:
        self.times = times
        self.set_range("require", module)
        system.write(f"{self.directory}/times", times)
        system.write(f"{self.directory}/probability", percentage)

    def disarm(self) -> None:
        system.write(f"{self.directory}/probability", 0)

    def failures(self) -> int:
        """Since it was last armed."""
        return self.times - int(system.read(f"{self.directory}/times"))


@contextlib.contextmanager
def failing(injector: Injector, module: str, percentage: int, times: int) -> Iterator[None]:
    with during(f"{percentage}% of the allocations of {module} failing"):
        injector.arm(module, percentage, times)
        try:
            yield
        finally:
            injector.disarm()


def repeat_until_failed(injector: Injector, modules: Sequence[str], wanted: int, workload: Callable[..., object],
                        times: int = 3, prepare: Callable[[], tuple[object, ...]] = tuple) -> None:
    """Runs the workload until `wanted` allocations have failed under each of the modules.

    At most `times` fail in one round, so that the workload can end. None fails in `prepare`, which gives the
    workload its arguments.
    """
    for module in modules:
        failures, percentages = 0, itertools.cycle(PERCENTAGES[injector.allocator])
        for _ in range(MOST_ROUNDS):
            arguments = prepare()
            with failing(injector, module, next(percentages), times):
                workload(*arguments)
            failures += injector.failures()
            if failures >= wanted:
                break
        check(failures >= wanted, f"only {failures} allocations of {module} failed in {MOST_ROUNDS} rounds")
        figures(**{f"failures_in_{module}": failures})
