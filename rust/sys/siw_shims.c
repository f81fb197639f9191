// SPDX-License-Identifier: GPL-2.0
/*
 * A new TCP socket inherits its listener's sk_state_change and sk_user_data. So a callback that we
 * put on siw's listener runs on each new socket, and can take the listener's endpoint from it.
 */

#include <net/tcp.h>
#include <rdma/ib_verbs.h>

#include "port_shims.h"
#include "siw_shims.h"

/* siw_cm_llp_state_change(), which is not exported. */
static void (*siw_state_change)(struct sock *sk);

static void guarded_state_change(struct sock *sk);

/* siw may have put TCP's own callback back, which must then stay. */
static void unguard(struct sock *sk)
{
	cmpxchg(&sk->sk_state_change, guarded_state_change,
		READ_ONCE(siw_state_change));
}

/* The caller has locked `sk`, so siw's worker cannot accept it before this returns. */
static void guarded_state_change(struct sock *sk)
{
	bool is_accepted_or_listener = READ_ONCE(sk->sk_socket);

	unguard(sk);
	if (is_accepted_or_listener || sk->sk_state == TCP_ESTABLISHED)
		READ_ONCE(siw_state_change)(sk);
	/* siw ignores a socket with no endpoint, and gives it one as it accepts it. */
	if (!is_accepted_or_listener)
		WRITE_ONCE(sk->sk_user_data, NULL);
}

struct listener {
	int family;
	int interface;
};

/* TCP allows one wildcard listener for each port, family and interface. */
static bool is_the_listener(const struct sock *sk, const void *context)
{
	const struct listener *wanted = context;

	return READ_ONCE(sk->sk_state) == TCP_LISTEN &&
	       sk->sk_family == wanted->family &&
	       READ_ONCE(sk->sk_bound_dev_if) == wanted->interface &&
	       READ_ONCE(sk->sk_user_data);
}

/* `id` is siw's, and listens on a wildcard. */
void ulp_siw_guard_listener(struct iw_cm_id *id)
{
	const struct sockaddr_in *local = (const void *)&id->local_addr;
	struct net_device *netdev = ib_device_get_netdev(id->device, 1);
	struct listener wanted = { .family = local->sin_family };
	struct sock *sk;

	if (!netdev)
		return;
	wanted.interface = netdev->ifindex;
	dev_put(netdev);
	/* Both families keep the port at the same offset. */
	sk = ulp_port_find(&init_net, ntohs(local->sin_port), is_the_listener,
			   &wanted);
	if (!sk)
		return;
	WRITE_ONCE(siw_state_change, sk->sk_state_change);
	smp_store_release(&sk->sk_state_change, guarded_state_change);
	sock_put(sk);
}
EXPORT_SYMBOL_GPL(ulp_siw_guard_listener);

static bool is_guarded_connection(const struct sock *sk, const void *unused)
{
	return READ_ONCE(sk->sk_state_change) == guarded_state_change &&
	       READ_ONCE(sk->sk_state) != TCP_LISTEN &&
	       READ_ONCE(sk->sk_socket);
}

/*
 * With TCP Fast Open, siw can accept a socket before its first change of state. That socket outlives
 * its listener, and could call this module after it has gone.
 */
void ulp_siw_unguard_connections(u16 port)
{
	struct sock *sk;

	while ((sk = ulp_port_find(&init_net, port, is_guarded_connection,
				   NULL))) {
		unguard(sk);
		sock_put(sk);
	}
}
EXPORT_SYMBOL_GPL(ulp_siw_unguard_connections);
