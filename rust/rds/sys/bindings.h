/* SPDX-License-Identifier: GPL-2.0 */
/* What bindgen reads for the rds_sys crate. */

#include "rds_shims.h"
