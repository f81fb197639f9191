// SPDX-License-Identifier: GPL-2.0

#include <linux/nsproxy.h>
#include <linux/sched.h>
#include <linux/slab.h>
#include <net/netns/generic.h>

#include "netns_shims.h"

struct net *ulp_get_net(struct net *net)
{
	return get_net(net);
}
EXPORT_SYMBOL_GPL(ulp_get_net);

struct net *ulp_maybe_get_net(struct net *net)
{
	return maybe_get_net(net);
}
EXPORT_SYMBOL_GPL(ulp_maybe_get_net);

/* An exiting task runs its last task work without namespaces. */
struct net *ulp_get_current_net(void)
{
	if (!in_task() || !current->nsproxy)
		return NULL;
	return get_net(current->nsproxy->net_ns);
}
EXPORT_SYMBOL_GPL(ulp_get_current_net);

void ulp_put_net(struct net *net)
{
	put_net(net);
}
EXPORT_SYMBOL_GPL(ulp_put_net);

u32 ulp_net_inode(struct net *net)
{
	return net->ns.inum;
}
EXPORT_SYMBOL_GPL(ulp_net_inode);

bool ulp_net_is_active(struct net *net)
{
	return net_eq(net, &init_net) || ns_ref_active_read(net);
}
EXPORT_SYMBOL_GPL(ulp_net_is_active);

struct ulp_pernet {
	struct pernet_operations operations;
};

struct ulp_pernet *ulp_pernet_register(unsigned int *id, size_t size,
				       int (*init)(struct net *net),
				       void (*exit)(struct net *net))
{
	/* Copied, because two of its members are const. */
	struct ulp_pernet filled = {
		{ .init = init, .exit = exit, .id = id, .size = size }
	};
	struct ulp_pernet *pernet;
	int error;

	pernet = kmemdup(&filled, sizeof(filled), GFP_KERNEL);
	if (!pernet)
		return ERR_PTR(-ENOMEM);
	error = register_pernet_subsys(&pernet->operations);
	if (!error)
		return pernet;
	kfree(pernet);
	return ERR_PTR(error);
}
EXPORT_SYMBOL_GPL(ulp_pernet_register);

void ulp_pernet_unregister(struct ulp_pernet *pernet)
{
	unregister_pernet_subsys(&pernet->operations);
	kfree(pernet);
}
EXPORT_SYMBOL_GPL(ulp_pernet_unregister);

void *ulp_net_generic(struct net *net, unsigned int id)
{
	return net_generic(net, id);
}
EXPORT_SYMBOL_GPL(ulp_net_generic);
