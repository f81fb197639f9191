# SPDX-License-Identifier: GPL-2.0
"""Tests with programs that only the root of `make matrix` has. scripts/matrix/build-outside.sh builds their parts."""
