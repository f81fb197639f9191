/* SPDX-License-Identifier: GPL-2.0 */
/* What a TCP socket's options and route ask of its bytes. Nothing here takes the socket's lock. */
#ifndef RDMA_ULP_TCP_POLICY_SHIMS_H
#define RDMA_ULP_TCP_POLICY_SHIMS_H

#include <linux/net.h>

enum ulp_tcp_obstacle {
	ULP_TCP_NO_OBSTACLE,
	ULP_TCP_NO_INTERFACE,
	ULP_TCP_ROUTE,
	ULP_TCP_IPSEC,
	ULP_TCP_SIGNED,
	ULP_TCP_FILTER,
	ULP_TCP_OPTION,
	ULP_TCP_KERNEL_USER,
};

/* The options that need the bytes in TCP's queues before they are set. */
enum ulp_tcp_option_kind {
	ULP_TCP_ORDINARY,
	ULP_TCP_NEEDS_QUEUES,
	ULP_TCP_OTHER_ULP,
};

struct ulp_tcp_options {
	u32 notsent_lowat;
	u32 user_timeout_ms;
	u8 tos;
	bool no_delay;
	bool cork;
	bool wants_inq;
	bool has_own_sndbuf;
	bool has_own_rcvbuf;
};

void ulp_tcp_options(struct sock *sk, struct ulp_tcp_options *options);
enum ulp_tcp_option_kind ulp_tcp_option_kind(int level, int name,
					     sockptr_t value, unsigned int len);
void ulp_tcp_addresses(struct sock *sk, struct sockaddr *local,
		       struct sockaddr *remote);
enum ulp_tcp_obstacle ulp_tcp_obstacle(struct sock *sk);

#endif
