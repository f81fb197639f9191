/* SPDX-License-Identifier: GPL-2.0 */
/* Guarding siw's listening TCP sockets: see rust/rdma/workarounds/siw_listener.rs. */
#ifndef RDMA_ULP_SIW_SHIMS_H
#define RDMA_ULP_SIW_SHIMS_H

#include <rdma/iw_cm.h>

void ulp_siw_guard_listener(struct iw_cm_id *id);
void ulp_siw_unguard_connections(u16 port);

#endif
