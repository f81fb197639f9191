# SPDX-License-Identifier: GPL-2.0
"""The scripts of sdp_like_tcp. An `sdp=` marks a difference that docs/sdp.md lists."""
