# SPDX-License-Identifier: GPL-2.0
"""Runs tests and reports them as KTAP."""
import collections
import os
import time

from . import agent, boot, registry
from .checks import check_equal, note
from .testbed import Testbed

# `unfit` says why the test is skipped, or is empty.
Run = collections.namedtuple("Run", "label test link roles unfit")
KSFT_SKIP = 4


def schedule(tests, link=None):
    """With unlike modules, a test runs in both roles if it can."""
    modules = boot.modules()
    link = link or boot.link()
    runs, features = [], boot.features(link)
    for test in sorted(tests, key=lambda test: test.adds_connections and "c" in modules.values()):
        fitting = []
        for roles in ("ab", "ba") if modules["a"] != modules["b"] else ("ab",):
            kinds = [modules[role] for role in roles]
            if test.needs <= features and registry.fits(test, kinds):
                fitting.append(Run(f"{test.name} {link} {'-'.join(kinds[:test.hosts])}", test, link, roles, ""))
        lacking = ", ".join(sorted(test.needs - features)) or "another MODULE"
        runs += fitting or [Run(f"{test.name} {link}", test, link, None, f"needs {lacking}")]
    return runs


def run(runs, parameters):
    """Returns the exit status. In guest b it only serves guest a."""
    if os.environ.get("ROLE") == "b":
        agent.serve_other_guest()
    print("KTAP version 1", flush=True)
    testbed = Testbed()
    try:
        check_equal(testbed.kinds, boot.modules(), "the modules that are loaded")
        return report(testbed, runs, parameters)
    finally:
        testbed.close()


def report(testbed, runs, parameters):
    print(f"1..{len(runs)}", flush=True)
    note(f"by their symbols, a runs the {testbed.kinds['a']} module and b the {testbed.kinds['b']} module")
    failed, link_in_use = 0, None
    for number, (label, test, link, roles, unfit) in enumerate(runs, 1):
        start = time.monotonic()
        if unfit:
            print(f"ok {number} {label} # SKIP {unfit}", flush=True)
            continue
        if testbed.broken:
            failed += 1
            print(f"not ok {number} {label} # not run: an earlier test left a kernel stuck", flush=True)
            continue
        if link != link_in_use:
            testbed.use_link(link)
            link_in_use = link
        passed = testbed.run(test, roles, parameters)
        failed += not passed
        print(f"{'ok' if passed else 'not ok'} {number} {label} # {time.monotonic() - start:.1f} s", flush=True)
    skipped = sum(bool(run.unfit) for run in runs)
    note(f"Totals: pass:{len(runs) - failed - skipped} fail:{failed} xfail:0 xpass:0 skip:{skipped} error:0")
    return 1 if failed else KSFT_SKIP if skipped == len(runs) else 0
