// SPDX-License-Identifier: GPL-2.0

#include <net/sock.h>

#include "netlink_shims.h"

struct sk_buff *ulp_genlmsg_new(gfp_t flags)
{
	return genlmsg_new(GENLMSG_DEFAULT_SIZE, flags);
}
EXPORT_SYMBOL_GPL(ulp_genlmsg_new);

void ulp_nlmsg_free(struct sk_buff *skb)
{
	nlmsg_consume(skb);
}
EXPORT_SYMBOL_GPL(ulp_nlmsg_free);

void *ulp_skb_tail_pointer(struct sk_buff *skb)
{
	return skb_tail_pointer(skb);
}
EXPORT_SYMBOL_GPL(ulp_skb_tail_pointer);

void ulp_genlmsg_end(struct sk_buff *skb, void *header)
{
	genlmsg_end(skb, header);
}
EXPORT_SYMBOL_GPL(ulp_genlmsg_end);

void ulp_genlmsg_cancel(struct sk_buff *skb, void *header)
{
	genlmsg_cancel(skb, header);
}
EXPORT_SYMBOL_GPL(ulp_genlmsg_cancel);

int ulp_genlmsg_reply(struct sk_buff *skb, struct genl_info *info)
{
	return genlmsg_reply(skb, info);
}
EXPORT_SYMBOL_GPL(ulp_genlmsg_reply);

/* A listener whose buffer is full is told by ENOBUFS, so the sender has nothing to do about an error. */
void ulp_genlmsg_multicast(const struct genl_family *family, struct net *net,
			   struct sk_buff *skb)
{
	genlmsg_multicast_netns(family, net, skb, 0, 0, GFP_ATOMIC);
}
EXPORT_SYMBOL_GPL(ulp_genlmsg_multicast);

bool ulp_genl_has_listeners(const struct genl_family *family, struct net *net)
{
	return genl_has_listeners(family, net, 0) > 0;
}
EXPORT_SYMBOL_GPL(ulp_genl_has_listeners);

const struct genl_info *ulp_genl_info_dump(struct netlink_callback *cb)
{
	return genl_info_dump(cb);
}
EXPORT_SYMBOL_GPL(ulp_genl_info_dump);

struct net *ulp_genl_info_get_net(const struct genl_info *info)
{
	return maybe_get_net(genl_info_net(info));
}
EXPORT_SYMBOL_GPL(ulp_genl_info_get_net);

uid_t ulp_netlink_from_kuid(const struct sk_buff *request, kuid_t user)
{
	return from_kuid_munged(sk_user_ns(NETLINK_CB(request).sk), user);
}
EXPORT_SYMBOL_GPL(ulp_netlink_from_kuid);
