# SPDX-License-Identifier: GPL-2.0
"""Tests of sdp.ko, one group to a file."""
