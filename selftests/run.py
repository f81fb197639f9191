#!/usr/bin/env python3
# SPDX-License-Identifier: GPL-2.0
"""Runs the selftests. It loads and unloads modules and deletes devices: run it as root in a test guest."""
import argparse
import sys

from lib import boot, registry, runner, standalone

LINKS = "rxe", "siw"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tests", nargs="*", metavar="NAME",
                        help="a test, a group, a glob, tag:TAG or needs:NEED; "
                             "NAME@LINK for one link only (default: all)")
    parser.add_argument("--only", action="append", metavar="GLOB", default=[],
                        help="of those, only the ones that match; may be repeated")
    parser.add_argument("--without", action="append", metavar="GLOB", default=[],
                        help="of those, leave out the ones that match; may be repeated")
    parser.add_argument("--list", action="store_true", help="name those that fit this boot, and run nothing")
    parser.add_argument("--list-all", action="store_true", help="the same, with those that would be skipped")
    parser.add_argument("--link", action="append", choices=LINKS, default=[],
                        help="run on this kind of device, replacing the guest's; may be repeated")
    parser.add_argument("--parameter", action="append", metavar="NAME=VALUE", default=[],
                        help="load our module with this parameter; may be repeated")
    parser.add_argument("--outside", action="store_true",
                        help="choose from the tests in outside/, whose programs `make matrix` provides")
    options = parser.parse_args()
    if not all("=" in word for word in options.parameter):
        parser.error("--parameter takes NAME=VALUE")
    registry.import_all(["outside"] if options.outside else registry.PACKAGES)
    patterns = [word.partition("@") for word in options.tests or ["*"]]
    if not all(link in ("", *LINKS) for _, _, link in patterns):
        parser.error(f"a link after @ is one of {', '.join(LINKS)}")
    runs = []
    for link in options.link or [boot.link()]:
        tests = [test for test in registry.named([name for name, _, its_link in patterns if its_link in ("", link)])
                 if registry.matches(test, options.only or ["*"]) and not registry.matches(test, options.without)]
        runs += runner.schedule(tests, link)
    if options.list or options.list_all:
        for name in dict.fromkeys(run.test.name for run in runs if options.list_all or not run.unfit):
            print(name)
        return 0
    if reason := standalone.obstacle():
        print(f"TAP version 13\n1..0 # SKIP {reason}")
        return runner.KSFT_SKIP
    with standalone.link():
        runner.run(runs, dict(word.split("=", 1) for word in options.parameter))


if __name__ == "__main__":
    sys.exit(main())
