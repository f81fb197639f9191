# SPDX-License-Identifier: GPL-2.0
"""Assertions, waiting and diagnostics.

ksft_eq, ksft_raises and ksft_busy_wait only set a flag in their own process, and go on. Most checks here run in an
agent, so they raise instead: the exception reaches the runner.
"""
import contextlib
import errno
import os
import time

from .ksft import KsftFailEx, ksft_pr

SLOW_KERNEL = os.environ.get("KERNEL") == "debug"
SLOWDOWN = 4 if SLOW_KERNEL else 1
# Seconds after which something that should be immediate counts as hung.
PATIENCE = int(os.environ.get("PATIENCE", 30)) * SLOWDOWN
# What the module promises, from the end of any outage, loss or hung attempt.
RECOVERY_SECONDS = 10 * SLOWDOWN


def check(condition, complaint):
    if not condition:
        raise KsftFailEx(complaint)


def check_equal(found, expected, what):
    if found != expected:
        raise KsftFailEx(f"{what}: found {found!r:.300}, expected {expected!r:.300}")


@contextlib.contextmanager
def fails_with(*numbers):
    expected = " or ".join(errno.errorcode[number] for number in numbers)
    try:
        yield
    except OSError as error:
        check(error.errno in numbers, f"failed with {error}, expected {expected}")
    else:
        raise KsftFailEx(f"succeeded, expected {expected}")


@contextlib.contextmanager
def during(what):
    """Names the round of a sweep in whatever it raises."""
    try:
        yield
    except Exception as error:
        error.add_note(f"during: {what}")
        raise


def wait_for(condition, what, seconds=PATIENCE):
    """Returns the first true value of condition()."""
    end = time.monotonic() + seconds
    pause = 0.005
    while not (value := condition()):
        check(time.monotonic() < end, f"waited {seconds} s for {what}")
        time.sleep(pause)
        pause = min(pause * 1.5, 0.1)
    return value


def rounds(many):
    """How often to repeat a scenario: many times, or a few on the debug kernel."""
    return max(2, many // 10) if SLOW_KERNEL else many


def figures(**values):
    ksft_pr("figures: " + " ".join(f"{name}={round(value, 2)}" for name, value in values.items()))
