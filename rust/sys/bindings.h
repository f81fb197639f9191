/* SPDX-License-Identifier: GPL-2.0 */
/* What bindgen reads. */

#include "memlock_shims.h"
#include "account_shims.h"
#include "shims.h"
#include "cm_shims.h"
#include "port_shims.h"
#include "probe_shims.h"
#include "socket_shims.h"
#ifdef RDMA_ULP_WITH_RDS
#include "rds_shims.h"
#endif
