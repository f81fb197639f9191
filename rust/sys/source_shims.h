/* SPDX-License-Identifier: GPL-2.0 */
/* Whether a connection still has its GID and its link, and news of changes to them. */
#ifndef RDMA_ULP_SOURCE_SHIMS_H
#define RDMA_ULP_SOURCE_SHIMS_H

#include <linux/notifier.h>
#include <rdma/ib_cache.h>
#include <rdma/ib_verbs.h>

bool ulp_hold_roce_gid(struct ib_device *device, const struct ib_gid_attr *gid);
bool ulp_roce_gid_is_valid(const struct ib_gid_attr *gid);
bool ulp_port_is_down(struct ib_device *device, u32 port);
bool ulp_interface_has_carrier(struct net *net, u32 interface);

/* It is called in any context. */
struct ulp_listener {
	void (*call)(void *context);
	void *context;
};

struct ulp_network_notifier {
	struct notifier_block links, ipv4, ipv6;
	struct ulp_listener listener;
};

struct ulp_port_notifier {
	struct ib_event_handler handler;
	struct ulp_listener listener;
};

int ulp_register_network_notifier(struct ulp_network_notifier *notifier,
				  struct ulp_listener listener);
void ulp_unregister_network_notifier(struct ulp_network_notifier *notifier);
void ulp_register_port_notifier(struct ulp_port_notifier *notifier,
				struct ib_device *device,
				struct ulp_listener listener);

#endif
