// SPDX-License-Identifier: GPL-2.0

#include <linux/memcontrol.h>
#include <net/sock.h>

#include "account_shims.h"

/*
 * A module can charge a cgroup for socket memory only through a sock. An account is one that has no other use, so that
 * it can be shared, and holds no module.
 */
static struct proto account_proto = {
	.name = "ulp_account",
	.obj_size = sizeof(struct sock),
};

/* Its cgroup is that of `like`, or with NULL the calling task's. */
struct sock *ulp_account_alloc(struct sock *like)
{
	struct sock *sk = sk_alloc(&init_net, AF_UNSPEC, GFP_KERNEL_ACCOUNT,
				   &account_proto, 1);

	if (!sk)
		return NULL;
	/* The protocol keeps its own totals. */
	sk->sk_bypass_prot_mem = 1;
#ifdef CONFIG_MEMCG
	if (like) {
		mem_cgroup_put(sk->sk_memcg);
		sk->sk_memcg = like->sk_memcg;
		if (sk->sk_memcg)
			css_get(&sk->sk_memcg->css);
	}
#endif
	return sk;
}

void ulp_account_free(struct sock *account)
{
	sk_free(account);
}

/* The lowest limit on its cgroup or an ancestor, and whose that is. With none, its own cgroup, or 0. */
size_t ulp_account_limit(struct sock *account, u64 *cgroup)
{
	unsigned long lowest = PAGE_COUNTER_MAX;

	*cgroup = 0;
#ifdef CONFIG_MEMCG
	for (struct mem_cgroup *memcg = mem_cgroup_from_sk(account); memcg;
	     memcg = parent_mem_cgroup(memcg)) {
		unsigned long limit = min(READ_ONCE(memcg->memory.max),
					  READ_ONCE(memcg->memory.high));

		if (limit < lowest || !*cgroup) {
			lowest = limit;
			*cgroup = cgroup_id(memcg->css.cgroup);
		}
	}
#endif
	return lowest << PAGE_SHIFT;
}

bool ulp_account_is_under_pressure(struct sock *account)
{
	return mem_cgroup_sk_enabled(account) &&
	       mem_cgroup_sk_under_memory_pressure(account);
}

/* Both calls race on sk_forward_alloc, which nothing reads. */
bool ulp_account_charge(struct sock *account, int bytes)
{
	bool is_charged;

	/* With softirqs off the charge neither sleeps nor calls the OOM killer. */
	local_bh_disable();
	is_charged = __sk_mem_schedule(account, bytes, SK_MEM_RECV);
	local_bh_enable();
	return is_charged;
}

void ulp_account_uncharge(struct sock *account, int bytes)
{
	__sk_mem_reclaim(account, bytes);
}
