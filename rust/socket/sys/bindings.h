/* SPDX-License-Identifier: GPL-2.0 */
/* What bindgen reads for the socket_sys crate. */

#include <net/sock.h>

#include "account_shims.h"
#include "socket_shims.h"
#include "tcp_policy_shims.h"
#include "tcp_stream_shims.h"
#include "tcp_ulp_shims.h"
