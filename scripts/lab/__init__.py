# SPDX-License-Identifier: GPL-2.0
"""The lab: a toolchain root, kernels built in it, and guests that run them."""
