# SPDX-License-Identifier: GPL-2.0
"""`make bench` and `make profile`. docs/performance.md gives the method."""
