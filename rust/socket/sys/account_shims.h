/* SPDX-License-Identifier: GPL-2.0 */
/* Charging sockets' memory to a memory cgroup. */
#ifndef RDMA_ULP_ACCOUNT_SHIMS_H
#define RDMA_ULP_ACCOUNT_SHIMS_H

#include <linux/types.h>

struct sock;

struct sock *ulp_account_alloc(struct sock *like);
void ulp_account_free(struct sock *account);
size_t ulp_account_limit(struct sock *account, u64 *cgroup);
bool ulp_account_is_under_pressure(struct sock *account);
bool ulp_account_charge(struct sock *account, int bytes);
void ulp_account_uncharge(struct sock *account, int bytes);

#endif
