// SPDX-License-Identifier: GPL-2.0
/* Exports the Rust symbols of rdma_ulp.ko, which the build lists. */

#include <linux/export.h>

#define EXPORT_RUST(symbol) \
	extern int symbol;  \
	EXPORT_SYMBOL_GPL(symbol)

#include "exports_generated.h"
