# SPDX-License-Identifier: GPL-2.0
"""Orders the tests of a boot, and has ksft_run run them."""
import collections
import functools
import os
import time

from . import agent, boot, registry
from .checks import SLOW_KERNEL, check_equal
from .ksft import KsftSkipEx, KsftTerminate, defer, ksft_exit, ksft_pr, run_cases
from .testbed import Testbed

# `unfit` says why the test is skipped, or is empty.
Run = collections.namedtuple("Run", "label test link roles unfit")
KSFT_SKIP = 4


def schedule(tests, link=None):
    """With unlike modules, a test runs in both roles if it can."""
    modules = boot.modules()
    link = link or boot.link()
    runs, features = [], boot.features(link)

    def position(test):
        """kmemleak and lockdep judge all that ran before, so their tests come last."""
        return "lockdep" in test.needs, "kmemleak" in test.needs, test.adds_connections and "c" in modules.values()
    for test in sorted(tests, key=position):
        fitting, unfit = [], "needs another MODULE"
        if lacking := test.needs - features:
            unfit = f"needs {', '.join(sorted(lacking))}"
        elif SLOW_KERNEL and test.no_sanitizers:
            unfit = f"not under the sanitizers: {test.no_sanitizers}"
        else:
            for roles in ("ab", "ba") if modules["a"] != modules["b"] else ("ab",):
                kinds = [modules[role] for role in roles]
                if registry.fits(test, kinds):
                    fitting.append(Run(f"{test.name} {link} {'-'.join(kinds[:test.hosts])}", test, link, roles, ""))
        runs += fitting or [Run(f"{test.name} {link}", test, link, None, unfit)]
    return runs


def run(runs, parameters):
    """Exits with the tests' status. In guest b it only serves guest a."""
    if os.environ.get("ROLE") == "b":
        agent.serve_other_guest()
    testbed = Testbed()
    try:
        check_equal(testbed.kinds, boot.modules(), "the modules that are loaded")
        ksft_pr(f"by their symbols, a runs the {testbed.kinds['a']} module and b the {testbed.kinds['b']} module")
        run_cases([(one.label, functools.partial(run_one, testbed, one, parameters)) for one in runs])
    finally:
        testbed.close()
    if all(one.unfit for one in runs):
        raise SystemExit(KSFT_SKIP)
    ksft_exit()


def run_one(testbed, one, parameters):
    if one.unfit:
        raise KsftSkipEx(one.unfit)
    if testbed.broken:
        raise KsftTerminate("an earlier test left a kernel stuck")
    start = time.monotonic()
    defer(lambda: ksft_pr(f"took {time.monotonic() - start:.1f} s"))
    testbed.run(one.test, one.link, one.roles, parameters)
