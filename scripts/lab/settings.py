# SPDX-License-Identifier: GPL-2.0
"""The variables of `make run`, checked."""

import os
import shlex
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from .report import LabError

Variables = Mapping[str, str]
NAMES = ("GUESTS", "MODULE", "LINK", "KERNEL", "BUILD", "MTU", "CPUS", "MEMORY", "TIMEOUT", "ICOUNT", "SHARE",
         "APPEND", "RELAY", "SEED", "SLOW_RXE", "ADAPTER", "DMA", "INTERRUPTS", "PORTS")
# The models that pose as another driver, and the link that each is made from.
VENDORS = {"mlx5": "rxe", "bnxt_re": "rxe", "irdma": "rxe", "hns": "rxe", "erdma": "rxe", "cxgb4": "siw"}


def choice(variables: Variables, name: str, *allowed: str) -> str:
    """The first of `allowed` is the default."""
    value = variables.get(name) or allowed[0]
    if value not in allowed:
        raise LabError(f"{name}={value} is not one of {', '.join(allowed)}")
    return value


def default_kernel() -> str:
    """Debian's own, unless the user has given a source to build one from."""
    return "fast" if os.environ.get("KERNEL_SRC") else "stock"


def switch(variables: Variables, name: str) -> bool:
    return choice(variables, name, "0", "1") == "1"


def number(variables: Variables, name: str, default: int, least: int, most: int) -> int:
    value = variables.get(name) or str(default)
    if not (value.isascii() and value.isdigit() and len(value) < 20 and least <= int(value) <= most):
        raise LabError(f"{name}={value} is not a whole number from {least} to {most}")
    return int(value)


def patterns(variables: Variables, name: str) -> list[str]:
    return variables.get(name, "").replace(",", " ").split()


def shared_directory(given: str | None) -> Path | None:
    if not given:
        return None
    path = Path(given).expanduser().resolve()
    if not path.is_dir():
        raise LabError(f"SHARE={given} is not a directory")
    return path


def kernel_arguments(given: str) -> tuple[str, ...]:
    try:
        return tuple(shlex.split(given))
    except ValueError:
        raise LabError(f"APPEND={given} has an unclosed quotation") from None


@dataclass(frozen=True)
class Settings:
    guests: int
    module: str
    link: str
    kernel: str
    build: str
    mtu: int
    cpus: int
    memory_mib: int
    timeout_s: int
    icount: bool
    share: Path | None
    append: tuple[str, ...]
    relay: bool
    seed: int
    slow_rxe: bool
    adapter: str
    bounce: bool
    interrupts: str
    ports: int

    @staticmethod
    def parse(variables: Variables) -> "Settings":
        guests = int(choice(variables, "GUESTS", "1", "2"))
        kernel = choice(variables, "KERNEL", "stock", "fast", "debug") if variables.get("KERNEL") else default_kernel()
        icount = switch(variables, "ICOUNT")
        one_cpu = icount or (guests == 2 and kernel != "debug")
        adapter = choice(variables, "ADAPTER", "none", "generic", *VENDORS)
        link = choice(variables, "LINK", "rxe", "siw") if variables.get("LINK") else VENDORS.get(adapter, "rxe")
        settings = Settings(
            guests=guests,
            module=choice(variables, "MODULE", "rust", "c", "mixed"),
            link=link,
            kernel=kernel,
            build=choice(variables, "BUILD", "production", "test", "kunit"),
            mtu=number(variables, "MTU", 9000, 1280, 65535),
            cpus=number(variables, "CPUS", 1 if one_cpu else 2, 1, 8),
            memory_mib=number(variables, "MEMORY", 2048, 256, 1 << 20),
            timeout_s=number(variables, "TIMEOUT", 600, 1, 10_000_000),
            icount=icount,
            share=shared_directory(variables.get("SHARE")),
            append=kernel_arguments(variables.get("APPEND", "")),
            relay=switch(variables, "RELAY"),
            seed=number(variables, "SEED", 1, 0, (1 << 63) - 1),
            slow_rxe=switch(variables, "SLOW_RXE"),
            adapter=adapter,
            bounce=choice(variables, "DMA", "direct", "bounce") == "bounce",
            interrupts=choice(variables, "INTERRUPTS", "direct", "hard", "late", "remote"),
            ports=int(choice(variables, "PORTS", "1", "2")),
        )
        if guests == 1 and settings.module == "mixed":
            raise LabError("MODULE=mixed needs GUESTS=2: a kernel holds one rds_rdma")
        if guests == 1 and settings.relay:
            raise LabError("RELAY=1 needs GUESTS=2: the relay stands between two guests")
        if guests == 1 and settings.ports == 2:
            raise LabError("PORTS=2 needs GUESTS=2: the router stands between two guests")
        if settings.build == "kunit" and kernel != "debug":
            raise LabError("BUILD=kunit needs KERNEL=debug: no other kernel has KUnit")
        if icount and settings.cpus != 1:
            raise LabError("ICOUNT=1 needs CPUS=1: the clock would count the instructions of every processor")
        settings.check_adapter()
        return settings

    def check_adapter(self) -> None:
        if self.adapter == "none":
            if self.bounce:
                raise LabError("DMA=bounce needs an ADAPTER=: the plain drivers do no DMA")
            if self.interrupts != "direct":
                raise LabError(f"INTERRUPTS={self.interrupts} needs an ADAPTER=: the plain drivers have none")
        elif self.slow_rxe:
            raise LabError(f"ADAPTER={self.adapter} and SLOW_RXE=1 each replace rxe: choose one")
        if VENDORS.get(self.adapter, self.link) != self.link:
            raise LabError(f"ADAPTER={self.adapter} needs LINK={VENDORS[self.adapter]}")
        if self.interrupts == "remote" and self.cpus == 1:
            raise LabError("INTERRUPTS=remote needs CPUS=2 or more")
        if self.bounce and self.memory_mib < 1024:
            raise LabError("DMA=bounce needs MEMORY=1024 or more: the bounce buffers take 256 MiB")

    @property
    def roles(self) -> str:
        return "ab"[:self.guests]

    def module_of(self, role: str) -> str:
        if self.module == "mixed":
            return "rust" if role == "a" else "c"
        return self.module
