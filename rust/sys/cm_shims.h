/* SPDX-License-Identifier: GPL-2.0 */
/* Which network interface a connect request came by, or a connection would leave by. */
#ifndef RDMA_ULP_CM_SHIMS_H
#define RDMA_ULP_CM_SHIMS_H

#include <rdma/ib_cache.h>
#include <rdma/ib_sa.h>
#include <rdma/ib_verbs.h>
#include <rdma/iw_cm.h>
#include <rdma/rdma_cm.h>

/* `net` is counted, or is NULL for no interface. */
struct ulp_interface {
	struct net *net;
	u32 index;
};

struct ulp_interface ulp_roce_interface(const struct ib_gid_attr *gid);
struct ulp_interface ulp_ipoib_interface(struct ib_device *device, u32 port,
					 u16 pkey, const u8 *gid,
					 const struct sockaddr *local);
struct ulp_interface ulp_bound_interface(struct rdma_cm_id *id);
u32 ulp_iwarp_interface(struct ib_device *device, const struct sockaddr *local,
			u32 *port);
bool ulp_netdev_is_in_init_net(struct ib_device *device, u32 port);
bool ulp_path_is_loopback(struct ib_device *device, u32 port,
			  struct sa_path_rec *path);

bool ulp_interface_owns(struct net *net, u32 interface,
			const struct sockaddr *address);
bool ulp_interface_has_neighbour(struct net *net, u32 interface,
				 const struct sockaddr *address);
bool ulp_interface_reaches(struct net *net, u32 interface,
			   const struct sockaddr *local,
			   const struct sockaddr *remote);

#endif
