// SPDX-License-Identifier: GPL-2.0
/* Compiled once for each module. */

#include <linux/module.h>

MODULE_VERSION(RDMA_ULP_BUILD);
