# SPDX-License-Identifier: GPL-2.0
"""What the tests in cases/ are written with. docs/testing.md explains how the parts fit."""
