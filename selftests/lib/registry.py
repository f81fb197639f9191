# SPDX-License-Identifier: GPL-2.0
"""Declaring tests, and choosing those that fit a boot."""
import collections
import fnmatch
import functools
import importlib
import inspect
import os

from . import boot
from .checks import SLOWDOWN
from .ksft import KsftCaseFunction

SELFTESTS = os.path.dirname(os.path.dirname(os.path.abspath(__file__)))
PACKAGES = "rdma", "rds", "sdp"

Test = collections.namedtuple(
    "Test", "name function hosts ours needs parameters seconds adds_connections tags no_sanitizers",
    defaults=[False, frozenset(), None])
# selftests/plan.yaml chooses the tests of each debug boot by these.
TAGS = {
    "sample-rxe": "in the short boot `debug`, on rxe",
    "sample-siw": "in the short boot `debug`, on siw",
    "sample-model": "in the short boot `dma-debug`",
    "reboots": "it reboots guest b, which wipes what lockdep and kmemleak have seen",
    "closes-listener": "it closes our listener while the peer connects, which on siw can turn lockdep off",
    "closes-tcp-listener": "it closes a TCP listener with connections waiting, after which siw turns lockdep off",
}
NEEDS = set(boot.offered(boot.link()))
declared = []


def test(ours="", needs=(), parameters=None, seconds=120, adds_connections=False, tags=(), no_sanitizers=None):
    """Declares a function of hosts a and b, or of a alone, as the test GROUP.FUNCTION. GROUP is the file's name.

    Above @ksft_variants, it declares GROUP.FUNCTION_VARIANT for each variant.

    ours: the hosts that must run our module: "a", "b" or "ab"; "any" for at least one; "a only" if b must not.
    needs: what the boot must have, out of the words of boot.offered. With "sdp", sdp.ko is loaded first, and
        the test fails unless its counters show that it was used.
    parameters: what our module is loaded with.
    adds_connections: it uses other lanes or addresses, which a C peer keeps reconnecting for the rest of the boot.
    tags: some of TAGS.
    no_sanitizers: why the test cannot run on the debug kernel, where it is then skipped.
    """
    if unknown := (set(tags) - set(TAGS)) | (set(needs) - NEEDS):
        raise ValueError(f"no such tag or need: {unknown}")

    def declare(case):
        if isinstance(case, KsftCaseFunction):
            function = case.original_func
            variants = {f"_{variant.name}": variant.params for variant in case.variants}
        else:
            function = case
            variants = {"": ()}
        name = f"{function.__module__.split('.')[-1]}.{function.__name__}"
        hosts = 2 if "b" in inspect.signature(function).parameters else 1
        for suffix, arguments in variants.items():
            body = functools.partial(with_arguments, function, arguments)
            declared.append(Test(name + suffix, body, hosts, ours, frozenset(needs), parameters or {},
                                 seconds * SLOWDOWN, adds_connections, frozenset(tags), no_sanitizers))
        return function
    return declare


def with_arguments(function, arguments, *hosts):
    function(*hosts, *arguments)


def import_all(packages=PACKAGES):
    for package in packages:
        for file in sorted(os.listdir(os.path.join(SELFTESTS, package))):
            if file.endswith(".py") and not file.startswith("_"):
                importlib.import_module(f"{package}.{file[:-3]}")


def matches(one, patterns):
    """A pattern is `tag:TAG`, `needs:NEED`, or a glob for the test's name or its group."""
    names = one.name, one.name.split(".")[0]
    labels = [f"tag:{tag}" for tag in one.tags] + [f"needs:{need}" for need in one.needs]
    return any(pattern in labels or fnmatch.fnmatchcase(name, pattern) for name in names for pattern in patterns)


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
