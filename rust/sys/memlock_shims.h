/* SPDX-License-Identifier: GPL-2.0 */
/* Accounting of pinned pages, and the identity of the calling user. */
#ifndef RDMA_ULP_MEMLOCK_SHIMS_H
#define RDMA_ULP_MEMLOCK_SHIMS_H

#include <linux/types.h>

struct ulp_memlock {
	/* A struct user_struct, or null if no limit applies. */
	void *user;
	/* A struct mm_struct, or null for a kernel thread. */
	void *mm;
	unsigned long pages;
};

int ulp_memlock_charge(struct ulp_memlock *charge, unsigned long pages);
void ulp_memlock_uncharge(const struct ulp_memlock *charge);

u32 ulp_current_user(bool *is_root);

#endif
