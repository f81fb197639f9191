/* SPDX-License-Identifier: GPL-2.0 */
/* References to network namespaces, and data for each. */
#ifndef RDMA_ULP_NETNS_SHIMS_H
#define RDMA_ULP_NETNS_SHIMS_H

#include <net/net_namespace.h>

struct net *ulp_get_net(struct net *net);
struct net *ulp_maybe_get_net(struct net *net);
struct net *ulp_get_current_net(void);
void ulp_put_net(struct net *net);
u32 ulp_net_inode(struct net *net);
bool ulp_net_is_active(struct net *net);

struct ulp_pernet;

struct ulp_pernet *ulp_pernet_register(unsigned int *id, size_t size,
				       int (*init)(struct net *net),
				       void (*exit)(struct net *net));
void ulp_pernet_unregister(struct ulp_pernet *pernet);
void *ulp_net_generic(struct net *net, unsigned int id);

#endif
