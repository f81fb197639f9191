# SPDX-License-Identifier: GPL-2.0
"""Tests of rds_rdma.ko, one group to a file."""
