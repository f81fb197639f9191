/* SPDX-License-Identifier: GPL-2.0 */
/* Generic netlink's inline functions. */
#ifndef RDMA_ULP_NETLINK_SHIMS_H
#define RDMA_ULP_NETLINK_SHIMS_H

#include <net/genetlink.h>

struct sk_buff *ulp_genlmsg_new(gfp_t flags);
void ulp_nlmsg_free(struct sk_buff *skb);
void *ulp_skb_tail_pointer(struct sk_buff *skb);
void ulp_genlmsg_end(struct sk_buff *skb, void *header);
void ulp_genlmsg_cancel(struct sk_buff *skb, void *header);
int ulp_genlmsg_reply(struct sk_buff *skb, struct genl_info *info);
void ulp_genlmsg_multicast(const struct genl_family *family, struct net *net,
			   struct sk_buff *skb);
bool ulp_genl_has_listeners(const struct genl_family *family, struct net *net);
const struct genl_info *ulp_genl_info_dump(struct netlink_callback *cb);
struct net *ulp_genl_info_get_net(const struct genl_info *info);
uid_t ulp_netlink_from_kuid(const struct sk_buff *request, kuid_t user);

#endif
