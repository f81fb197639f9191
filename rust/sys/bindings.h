/* SPDX-License-Identifier: GPL-2.0 */
/* What bindgen reads. */

#include "shims.h"
#include "rds_shims.h"
#include "socket_shims.h"
