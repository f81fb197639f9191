// SPDX-License-Identifier: GPL-2.0

#include <linux/inetdevice.h>
#include <net/addrconf.h>
#include <net/ip6_route.h>
#include <net/l3mdev.h>
#include <net/route.h>
#include <net/tcp.h>

#include "tcp_policy_shims.h"

/* An IPv6 socket can be connected over IPv4. */
static bool uses_ipv6(const struct sock *sk)
{
#if IS_ENABLED(CONFIG_IPV6)
	return sk->sk_family == AF_INET6 &&
	       !ipv6_addr_v4mapped(&sk->sk_v6_daddr);
#else
	return false;
#endif
}

void ulp_tcp_options(struct sock *sk, struct ulp_tcp_options *options)
{
	struct tcp_sock *tp = tcp_sk(sk);
	u8 tos = uses_ipv6(sk) ? inet6_sk(sk)->tclass :
				 READ_ONCE(inet_sk(sk)->tos);

	*options = (struct ulp_tcp_options){
		.notsent_lowat = tcp_notsent_lowat(tp),
		.user_timeout_ms = READ_ONCE(inet_csk(sk)->icsk_user_timeout),
		.tos = tos & ~INET_ECN_MASK,
		.no_delay = tp->nonagle & TCP_NAGLE_OFF,
		.cork = tp->nonagle & TCP_NAGLE_CORK,
		.wants_inq = tp->recvmsg_inq,
		.has_own_sndbuf = sk->sk_userlocks & SOCK_SNDBUF_LOCK,
		.has_own_rcvbuf = sk->sk_userlocks & SOCK_RCVBUF_LOCK,
	};
}

enum ulp_tcp_option_kind ulp_tcp_option_kind(int level, int name,
					     sockptr_t value, unsigned int len)
{
	/* The value with which the option is off. */
	int off = 0, given;

	if (level == SOL_TCP && name == TCP_ULP)
		return ULP_TCP_OTHER_ULP;
	if (level == SOL_SOCKET && name == SO_RCVLOWAT)
		off = 1;
	else if (level == SOL_SOCKET && name == SO_PEEK_OFF)
		off = -1;
	else if (!(level == SOL_TCP && name == TCP_REPAIR) &&
		 !(level == SOL_SOCKET && (name == SO_TIMESTAMPING_OLD ||
					   name == SO_TIMESTAMPING_NEW)))
		return ULP_TCP_ORDINARY;
	if (len < sizeof(given) ||
	    copy_from_sockptr(&given, value, sizeof(given)) || given == off)
		return ULP_TCP_ORDINARY;
	return ULP_TCP_NEEDS_QUEUES;
}

static void set_address(struct sockaddr *address, const struct sock *sk,
			bool is_local)
{
	const struct inet_sock *inet = inet_sk(sk);
	__be16 port = is_local ? inet->inet_sport : inet->inet_dport;

#if IS_ENABLED(CONFIG_IPV6)
	if (uses_ipv6(sk)) {
		const struct in6_addr *ip = is_local ? &sk->sk_v6_rcv_saddr :
						       &sk->sk_v6_daddr;

		*(struct sockaddr_in6 *)address = (struct sockaddr_in6){
			.sin6_family = AF_INET6,
			.sin6_port = port,
			.sin6_addr = *ip,
			.sin6_scope_id = ipv6_iface_scope_id(
				ip, READ_ONCE(sk->sk_bound_dev_if)),
		};
		return;
	}
#endif
	*(struct sockaddr_in *)address = (struct sockaddr_in){
		.sin_family = AF_INET,
		.sin_port = port,
		.sin_addr.s_addr = is_local ? inet->inet_saddr :
					      inet->inet_daddr,
	};
}

/* Each has room for an IPv6 address. */
void ulp_tcp_addresses(struct sock *sk, struct sockaddr *local,
		       struct sockaddr *remote)
{
	set_address(local, sk, true);
	set_address(remote, sk, false);
}

static enum ulp_tcp_obstacle option_obstacle(struct sock *sk)
{
	struct ipv6_pinfo *ipv6 = uses_ipv6(sk) ? inet6_sk(sk) : NULL;
	struct tcp_sock *tp = tcp_sk(sk);

#ifdef CONFIG_XFRM
	if (rcu_access_pointer(sk->sk_policy[0]) ||
	    rcu_access_pointer(sk->sk_policy[1]))
		return ULP_TCP_IPSEC;
#endif
#ifdef CONFIG_TCP_MD5SIG
	if (rcu_access_pointer(tp->md5sig_info))
		return ULP_TCP_SIGNED;
#endif
#ifdef CONFIG_TCP_AO
	if (rcu_access_pointer(tp->ao_info))
		return ULP_TCP_SIGNED;
#endif
	if (rcu_access_pointer(sk->sk_filter) ||
	    READ_ONCE(inet_sk(sk)->min_ttl) ||
	    (ipv6 && READ_ONCE(ipv6->min_hopcount)))
		return ULP_TCP_FILTER;
	if (READ_ONCE(sk->sk_user_data))
		return ULP_TCP_KERNEL_USER;
	if (READ_ONCE(sk->sk_mark) ||
	    rcu_access_pointer(inet_sk(sk)->inet_opt) ||
	    (ipv6 && rcu_access_pointer(ipv6->opt)))
		return ULP_TCP_ROUTE;
	if (READ_ONCE(sk->sk_tsflags) & SOF_TIMESTAMPING_MASK ||
	    sock_flag(sk, SOCK_RCVTSTAMP) || sock_flag(sk, SOCK_TXTIME) ||
	    READ_ONCE(sk->sk_max_pacing_rate) != ~0UL ||
	    READ_ONCE(sk->sk_rcvlowat) > 1 || READ_ONCE(sk->sk_peek_off) >= 0 ||
	    tp->repair || tp->tcp_tx_delay)
		return ULP_TCP_OPTION;
	return ULP_TCP_NO_OBSTACLE;
}

/* Where a packet goes next. An `interface` of 0 stands for no route. */
struct next_hop {
	int interface;
	bool is_local;
	bool is_transformed;
	bool is_encapsulated;
	struct in6_addr gateway;
};

static struct next_hop next_hop_of(struct dst_entry *dst)
{
	struct net_device *device = dst_dev_rcu(dst);
	/* Until a policy has its SA, packets are queued, or go to a black hole on the loopback device. */
	bool awaits_sa = dst->flags & DST_XFRM_QUEUE ||
			 READ_ONCE(dst->output) == dst_discard_out;

	return (struct next_hop){
		.interface = dst->error ? 0 : device->ifindex,
		.is_local = device->flags & IFF_LOOPBACK,
		.is_transformed = dst_xfrm(dst) || awaits_sa,
		.is_encapsulated = dst->lwtstate,
	};
}

/* With an `interface`, the look-up is that of rdma_cm. With 0 it is TCP's. */
static struct next_hop route_ipv4(struct sock *sk, int interface)
{
	struct inet_sock *inet = inet_sk(sk);
	struct flowi4 flow = { .flowi4_oif = interface,
			       .daddr = inet->inet_daddr,
			       .saddr = inet->inet_saddr };
	struct next_hop hop = {};
	struct rtable *route;

	if (!interface)
		inet_sk_init_flowi4(inet, &flow);
	route = ip_route_output_flow(sock_net(sk), &flow,
				     interface ? NULL : sk);
	if (IS_ERR(route))
		return hop;
	scoped_guard(rcu) {
		hop = next_hop_of(&route->dst);
	}
	if (route->rt_gw_family == AF_INET)
		ipv6_addr_set_v4mapped(route->rt_gw4, &hop.gateway);
	else if (route->rt_gw_family == AF_INET6)
		hop.gateway = route->rt_gw6;
	ip_rt_put(route);
	return hop;
}

static struct next_hop route_ipv6(struct sock *sk, int interface)
{
	struct next_hop hop = {};
#if IS_ENABLED(CONFIG_IPV6)
	struct flowi6 flow = { .flowi6_oif = interface,
			       .daddr = sk->sk_v6_daddr,
			       .saddr = sk->sk_v6_rcv_saddr };
	struct dst_entry *dst;

	if (!interface) {
		flow.flowi6_oif = READ_ONCE(sk->sk_bound_dev_if);
		flow.flowi6_proto = IPPROTO_TCP;
		flow.flowi6_uid = sk_uid(sk);
		flow.flowlabel = ip6_make_flowinfo(inet6_sk(sk)->tclass, 0);
		flow.fl6_sport = inet_sk(sk)->inet_sport;
		flow.fl6_dport = inet_sk(sk)->inet_dport;
		security_sk_classify_flow(sk, flowi6_to_flowi_common(&flow));
	}
	dst = ip6_dst_lookup_flow(sock_net(sk), interface ? NULL : sk, &flow,
				  NULL);
	if (IS_ERR(dst))
		return hop;
	scoped_guard(rcu) {
		hop = next_hop_of(dst);
	}
	if (dst_rt6_info(dst)->rt6i_flags & RTF_GATEWAY)
		hop.gateway = dst_rt6_info(dst)->rt6i_gateway;
	dst_release(dst);
#endif
	return hop;
}

/* The interface that has the local address, which is the one that RDMA would use. Negative if that is in a VRF. */
static int local_interface(struct sock *sk)
{
	struct net *net = sock_net(sk);
	struct net_device *device = NULL;

	guard(rcu)();
	if (!uses_ipv6(sk))
		device = __ip_dev_find(net, inet_sk(sk)->inet_saddr, false);
#if IS_ENABLED(CONFIG_IPV6)
	else
		device = ipv6_dev_find(
			net, &sk->sk_v6_rcv_saddr,
			dev_get_by_index_rcu(net,
					     READ_ONCE(sk->sk_bound_dev_if)));
#endif
	if (!device || device->flags & IFF_LOOPBACK)
		return 0;
	return l3mdev_master_ifindex_rcu(device) ? -1 : device->ifindex;
}

static enum ulp_tcp_obstacle route_obstacle(struct sock *sk)
{
	typeof(route_ipv4) *route = uses_ipv6(sk) ? route_ipv6 : route_ipv4;
	int interface = local_interface(sk);
	struct next_hop by_tcp, by_rdma;

	if (interface <= 0)
		return interface ? ULP_TCP_ROUTE : ULP_TCP_NO_INTERFACE;
	by_tcp = route(sk, 0);
	if (by_tcp.is_transformed)
		return ULP_TCP_IPSEC;
	if (by_tcp.interface && by_tcp.is_local)
		return ULP_TCP_NO_OBSTACLE;
	by_rdma = route(sk, interface);
	if (by_tcp.interface != interface || by_tcp.is_encapsulated ||
	    !ipv6_addr_equal(&by_tcp.gateway, &by_rdma.gateway))
		return ULP_TCP_ROUTE;
	/* The peer's netfilter can send its packets another way than its routes say. */
	if (rcu_access_pointer(sk->sk_rx_dst) &&
	    READ_ONCE(sk->sk_rx_dst_ifindex) != interface)
		return ULP_TCP_ROUTE;
	return ULP_TCP_NO_OBSTACLE;
}

/* Why the bytes of a socket that has a peer must go by TCP, if they must. */
enum ulp_tcp_obstacle ulp_tcp_obstacle(struct sock *sk)
{
	return option_obstacle(sk) ?: route_obstacle(sk);
}
