/* SPDX-License-Identifier: GPL-2.0 */
/* Holding a TCP port with a kernel socket that is bound and never listens. */
#ifndef RDMA_ULP_PORT_SHIMS_H
#define RDMA_ULP_PORT_SHIMS_H

#include <linux/net.h>
#include <linux/uidgid.h>

struct socket *ulp_port_bind(struct net *net, struct sockaddr *address,
			     kuid_t owner, bool ipv6_only, bool reuse);
struct socket *ulp_port_reserve(struct sockaddr *wildcard);
void ulp_port_release(struct socket *socket);
void ulp_port_set_reuse(struct socket *socket, bool reuse);
bool ulp_port_has_conflict(struct socket *socket, bool reuse);
bool ulp_port_evict_one(struct socket *socket);

struct sock *ulp_port_find(struct net *net, u16 port,
			   bool (*matches)(const struct sock *, const void *),
			   const void *context);
bool ulp_port_is_reserved(struct net *net, u16 port);
kuid_t ulp_sock_owner(struct sock *sk);

#endif
