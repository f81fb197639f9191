/* SPDX-License-Identifier: GPL-2.0 */
/* What bindgen reads for the sys crate. */

#include "memlock_shims.h"
#include "shims.h"
#include "verbs_shims.h"
#include "cm_shims.h"
#include "netlink_shims.h"
#include "netns_shims.h"
#include "port_shims.h"
#include "probe_shims.h"
#include "siw_shims.h"
#include "source_shims.h"
