#!/usr/bin/env python3
# SPDX-License-Identifier: GPL-2.0
"""Works the two ports and the router that PORTS=2 gives guest a."""
import argparse

from lib import boot
from lib.host import interface_of
from lib.ports import PORTS, Ports

ACTIONS = {
    "move": "move the addresses to PORT",
    "route": "have the router send to PORT",
    "unplug": "take the link of PORT down",
    "plug_in": "bring the link of PORT up, and have the router send to it",
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    actions = parser.add_subparsers(dest="action", required=True)
    actions.add_parser("build", help="make the ports, as the lab does at boot")
    for name, about in ACTIONS.items():
        actions.add_parser(name, help=about).add_argument("port", metavar="PORT", type=int, choices=PORTS)
    arguments = vars(parser.parse_args())
    getattr(Ports(interface_of("a"), boot.link()), arguments.pop("action"))(**arguments)


if __name__ == "__main__":
    main()
