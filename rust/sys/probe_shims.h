/* SPDX-License-Identifier: GPL-2.0 */
/* A TCP connect that only asks whether a host is there. */
#ifndef RDMA_ULP_PROBE_SHIMS_H
#define RDMA_ULP_PROBE_SHIMS_H

#include <rdma/rdma_cm.h>

struct ulp_tcp_probe;

struct ulp_tcp_probe *ulp_tcp_probe_start(const struct rdma_addr *ends,
					  void (*refused)(void *context),
					  void *context);
void ulp_tcp_probe_end(struct ulp_tcp_probe *probe);

#endif
