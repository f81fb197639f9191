# SPDX-License-Identifier: GPL-2.0
"""The three ways in which an RDS connection paces its sender. The window extension implies credits."""
from . import adapter
from .checks import check_equal
from .ksft import KsftNamedVariant, KsftSkipEx

CREDIT_MODES = [
    KsftNamedVariant("with_window", {"extensions": 1, "flow_control": 0}),
    KsftNamedVariant("with_credits", {"extensions": 0, "flow_control": 1}),
    KsftNamedVariant("without_credits", {"extensions": 0, "flow_control": 0}),
]


def skip_unless_possible(host, sysctls):
    if not adapter.has_rnr_retry(host.link) and not any(sysctls.values()):
        raise KsftSkipEx("a device with no RNR retry always has credits")


def check_mode(a, b, sysctls):
    """The connection from a, which runs our module, is paced as the sysctls ask."""
    has_window = "window" in a.debugfs_connection(b.address)["features"].split(",")
    check_equal(has_window, b.ours and bool(sysctls["extensions"]), "whether the window was agreed")
    # Whether a C peer answers our credits with its own depends on its sysctl.
    if b.ours or not sysctls["flow_control"]:
        check_equal(a.uses_credits(b.address), b.ours and any(sysctls.values()), "whether credits are in use")
