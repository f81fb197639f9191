# SPDX-License-Identifier: GPL-2.0
"""What the tests in rdma/, rds/ and sdp/ are written with. docs/testing.md explains how the parts fit."""
