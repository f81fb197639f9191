# SPDX-License-Identifier: GPL-2.0
"""Runs several sessions at once."""

import os
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

from . import session
from .settings import Variables, number

T = TypeVar("T")


def cores() -> int:
    return len(os.sched_getaffinity(0))


def jobs(variables: Variables) -> int:
    return number(variables, "JOBS", min(cores(), 8), 1, 256)


def run_all(tasks: Sequence[Callable[[], T]], at_once: int) -> list[T]:
    with ThreadPoolExecutor(at_once) as pool:
        futures = [pool.submit(task) for task in tasks]
        try:
            return [future.result() for future in futures]
        except BaseException:
            session.interrupted.set()
            pool.shutdown(cancel_futures=True)
            raise
