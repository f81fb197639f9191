// SPDX-License-Identifier: GPL-2.0

#include <linux/capability.h>
#include <linux/cred.h>
#include <linux/export.h>
#include <linux/sched/mm.h>
#include <linux/sched/signal.h>
#include <linux/sched/user.h>
#include <linux/user_namespace.h>

#include "memlock_shims.h"

static bool add_within(atomic_long_t *total, unsigned long pages,
		       unsigned long limit)
{
	long seen = atomic_long_read(total);

	while (seen + pages <= limit)
		if (atomic_long_try_cmpxchg(total, &seen, seen + pages))
			return true;
	return false;
}

int ulp_memlock_charge(struct ulp_memlock *charge, unsigned long pages)
{
	unsigned long limit = rlimit(RLIMIT_MEMLOCK);
	struct user_struct *user = current_user();
	struct mm_struct *mm = current->mm;

	*charge = (struct ulp_memlock){ .mm = mm, .pages = pages };
	/* An exempt process is not counted, so that it cannot use up the limit of its user's other processes. */
	if (limit != RLIM_INFINITY &&
	    !ns_capable_noaudit(&init_user_ns, CAP_IPC_LOCK)) {
		if (!add_within(&user->locked_vm, pages, limit >> PAGE_SHIFT))
			return -ENOMEM;
		charge->user = get_uid(user);
	}
	if (mm) {
		mmgrab(mm);
		atomic64_add(pages, &mm->pinned_vm);
	}
	return 0;
}
EXPORT_SYMBOL_GPL(ulp_memlock_charge);

void ulp_memlock_uncharge(const struct ulp_memlock *charge)
{
	struct user_struct *user = charge->user;
	struct mm_struct *mm = charge->mm;

	if (user) {
		atomic_long_sub(charge->pages, &user->locked_vm);
		free_uid(user);
	}
	if (mm) {
		atomic64_sub(charge->pages, &mm->pinned_vm);
		mmdrop(mm);
	}
}
EXPORT_SYMBOL_GPL(ulp_memlock_uncharge);

/* The ids of a user namespace all count as the user who made it. */
u32 ulp_current_user(bool *is_root)
{
	struct user_namespace *namespace = current_user_ns();
	kuid_t user = current_euid();

	*is_root = uid_eq(user, GLOBAL_ROOT_UID);
	for (; namespace->parent; namespace = namespace->parent) {
		/* Root's containers have ids of their own, which stay apart. */
		if (!uid_eq(namespace->owner, GLOBAL_ROOT_UID))
			user = namespace->owner;
	}
	return __kuid_val(user);
}
EXPORT_SYMBOL_GPL(ulp_current_user);
