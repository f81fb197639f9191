# SPDX-License-Identifier: GPL-2.0
"""Tests of the RDMA layer, and of what both protocols get from it, one group to a file."""
