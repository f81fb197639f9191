# SPDX-License-Identifier: GPL-2.0
"""The alert rules fire when they should. selftests/rds/metrics.py checks them against real metrics."""

from support import MakeCase


class Alerts(MakeCase):
    def test_rules_pass_their_tests(self):
        command = "promtool check rules monitoring/alerts.yml && promtool test rules monitoring/alerts_test.yml"
        self.assertEqual(self.make("toolchain", CMD=command).stdout.count("SUCCESS"), 2)
