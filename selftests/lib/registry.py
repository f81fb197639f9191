# SPDX-License-Identifier: GPL-2.0
"""Declaring tests, and choosing those that fit a boot."""
import collections
import fnmatch
import functools
import importlib
import inspect
import os

from .checks import SLOWDOWN

SELFTESTS = os.path.dirname(os.path.dirname(os.path.abspath(__file__)))
PACKAGES = "rdma", "rds", "sdp"

Test = collections.namedtuple("Test", "name function hosts ours needs parameters seconds adds_connections",
                              defaults=[False])
declared = []


def test(ours="", needs=(), parameters=None, seconds=120, variants=None, adds_connections=False):
    """Declares a function of hosts a and b, or of a alone, as the test GROUP.FUNCTION.

    ours: the hosts that must run our module: "a", "b" or "ab"; "any" for at least one; "a only" if b must not.
    needs: what the boot must have, out of the words of boot.features. With "sdp", sdp.ko is loaded first, and
        the test fails unless its counters show that it was used.
    parameters: what our module is loaded with.
    variants: {suffix: further arguments}, each a test of its own.
    adds_connections: it uses other lanes or addresses, which a C peer keeps reconnecting for the rest of the boot.
    """
    def declare(function):
        name = f"{function.__module__.split('.')[-1]}.{function.__name__}"
        hosts = 2 if "b" in inspect.signature(function).parameters else 1
        for suffix, arguments in (variants or {"": ()}).items():
            body = functools.partial(with_arguments, function, arguments)
            declared.append(Test(f"{name}_{suffix}" if suffix else name, body, hosts, ours, frozenset(needs),
                                 parameters or {}, seconds * SLOWDOWN, adds_connections))
        return function
    return declare


def with_arguments(function, arguments, *hosts):
    function(*hosts, *arguments)


def import_all():
    for package in PACKAGES:
        for file in sorted(os.listdir(os.path.join(SELFTESTS, package))):
            if file.endswith(".py") and not file.startswith("_"):
                importlib.import_module(f"{package}.{file[:-3]}")


def matches(one, patterns):
    """Whether the test, or its group, matches any of the globs."""
    names = one.name, one.name.split(".")[0]
    return any(fnmatch.fnmatchcase(name, pattern) for name in names for pattern in patterns)


def named(patterns):
    """The tests that the globs select, in the order of the globs."""
    found = {}
    for pattern in patterns:
        selected = {one.name: one for one in declared if matches(one, [pattern])}
        if not selected:
            raise SystemExit(f"no test is called {pattern}: --list shows the names")
        found |= selected
    return list(found.values())


def fits(one, kinds):
    """Whether a test applies when its hosts a and b run these modules."""
    a, b = (kind == "rust" for kind in kinds)
    if one.hosts == 1 and kinds[0] != kinds[1]:
        return False
    return {"": True, "a": a, "b": b, "ab": a and b, "any": a or b, "a only": a and not b}[one.ours]
