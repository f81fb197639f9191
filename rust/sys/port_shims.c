// SPDX-License-Identifier: GPL-2.0
/*
 * TCP's bind compares users only between two sockets with SO_REUSEPORT. To hold a port beside any
 * socket of the same user, we bind by force and judge the port's other sockets ourselves.
 */

#include <linux/module.h>
#include <net/inet_hashtables.h>
#include <net/ip.h>
#include <net/ipv6.h>
#include <net/tcp.h>

#include "port_shims.h"

struct binding {
	struct net *net;
	/* IPv4 addresses are mapped. */
	struct in6_addr address;
	u16 port;
	int interface;
	bool ipv6_only;
	bool reuse;
	kuid_t owner;
};

static struct binding binding_of(const struct sock *sk)
{
	struct binding binding = {
		.net = sock_net(sk),
		.port = sk->sk_num,
		.interface = READ_ONCE(sk->sk_bound_dev_if),
		.ipv6_only = sk->sk_ipv6only,
		.reuse = sk->sk_reuse && READ_ONCE(sk->sk_state) != TCP_LISTEN,
		.owner = sk_uid(sk),
	};

	ipv6_addr_set_v4mapped(sk->sk_rcv_saddr, &binding.address);
#if IS_ENABLED(CONFIG_IPV6)
	if (sk->sk_family == AF_INET6)
		binding.address = sk->sk_v6_rcv_saddr;
#endif
	return binding;
}

static void set_address(struct binding *binding, const struct sockaddr *address)
{
	const struct sockaddr_in6 *six = (const void *)address;
	const struct sockaddr_in *four = (const void *)address;

	if (address->sa_family == AF_INET) {
		ipv6_addr_set_v4mapped(four->sin_addr.s_addr,
				       &binding->address);
		binding->port = ntohs(four->sin_port);
		return;
	}
	binding->address = six->sin6_addr;
	binding->port = ntohs(six->sin6_port);
	if (ipv6_addr_type(&six->sin6_addr) & IPV6_ADDR_LINKLOCAL)
		binding->interface = six->sin6_scope_id;
}

static bool covers(const struct binding *wide, const struct binding *narrow)
{
	bool is_ipv4 = ipv6_addr_v4mapped(&narrow->address);

	if (ipv6_addr_any(&wide->address))
		return !is_ipv4 || !wide->ipv6_only;
	if (ipv6_addr_v4mapped(&wide->address) && !wide->address.s6_addr32[3])
		return is_ipv4;
	return ipv6_addr_equal(&wide->address, &narrow->address);
}

static bool conflicts(const struct sock *sk, const void *context)
{
	const struct binding *ours = context;
	struct binding theirs = binding_of(sk);

	/* ulp_port_reserve() has made it. */
	if (!uid_valid(theirs.owner))
		return true;
	if (uid_eq(theirs.owner, ours->owner) || (theirs.reuse && ours->reuse))
		return false;
	if (theirs.interface && ours->interface &&
	    theirs.interface != ours->interface)
		return false;
	return covers(&theirs, ours) || covers(ours, &theirs);
}

static struct inet_bind_hashbucket *chain_of(struct net *net, u16 port)
{
	struct inet_hashinfo *table = net->ipv4.tcp_death_row.hashinfo;

	return &table->bhash[inet_bhashfn(net, port, table->bhash_size)];
}

/* Returns a socket on that port which matches, with a reference. TIME_WAIT has no user. */
struct sock *ulp_port_find(struct net *net, u16 port,
			   bool (*matches)(const struct sock *, const void *),
			   const void *context)
{
	struct inet_bind_hashbucket *chain = chain_of(net, port);
	struct inet_bind2_bucket *by_address;
	struct inet_bind_bucket *by_port;
	struct sock *sk;

	guard(spinlock_bh)(&chain->lock);
	inet_bind_bucket_for_each(by_port, &chain->chain) {
		if (!net_eq(ib_net(by_port), net) || by_port->port != port ||
		    by_port->l3mdev)
			continue;
		hlist_for_each_entry(by_address, &by_port->bhash2, bhash_node) {
			sk_for_each_bound(sk, &by_address->owners) {
				if (sk_fullsock(sk) && matches(sk, context) &&
				    refcount_inc_not_zero(&sk->sk_refcnt))
					return sk;
			}
		}
	}
	return NULL;
}

static bool has_conflict(const struct binding *ours)
{
	struct sock *sk = ulp_port_find(ours->net, ours->port, conflicts, ours);

	if (sk)
		sock_put(sk);
	return sk;
}

static int bind_to(struct socket *socket, struct sockaddr *address, int reuse)
{
	socket->sk->sk_reuse = reuse;
	return kernel_bind(socket, (struct sockaddr_unsized *)address,
			   sizeof(struct sockaddr_in6));
}

/* Ends a bind: `address` gets the port, or the socket is released. */
static struct socket *finish(struct socket *socket, struct sockaddr *address,
			     int error)
{
	if (!error)
		error = min(kernel_getsockname(socket, address), 0);
	if (!error)
		return socket;
	sock_release(socket);
	return ERR_PTR(error);
}

struct socket *ulp_port_bind(struct net *net, struct sockaddr *address,
			     kuid_t owner, bool ipv6_only, bool reuse)
{
	struct binding wanted = { .net = net,
				  .ipv6_only = ipv6_only,
				  .reuse = reuse,
				  .owner = owner };
	struct socket *socket;
	int error = sock_create_kern(net, address->sa_family, SOCK_STREAM,
				     IPPROTO_TCP, &socket);

	if (error)
		return ERR_PTR(error);
	set_address(&wanted, address);
	socket->sk->sk_uid = owner;
	socket->sk->sk_ipv6only = ipv6_only && address->sa_family == AF_INET6;
	/* So that the owner can still bind a TCP socket, by setting it too. */
	socket->sk->sk_reuseport = 1;
	error = bind_to(socket, address, reuse ? SK_CAN_REUSE : SK_NO_REUSE);
	/* Look first: even a brief bind could make the true owner's listen fail. */
	if (error == -EADDRINUSE && wanted.port && !has_conflict(&wanted))
		error = bind_to(socket, address, SK_FORCE_REUSE);
	if (!error) {
		ulp_port_set_reuse(socket, reuse);
		if (ulp_port_has_conflict(socket, reuse))
			error = -EADDRINUSE;
	}
	return finish(socket, address, error);
}
EXPORT_SYMBOL_GPL(ulp_port_bind);

/* Binds whoever has the port. The socket is no user's, and so conflicts with all. */
struct socket *ulp_port_reserve(struct sockaddr *wildcard)
{
	struct socket *socket;
	int error = sock_create_kern(&init_net, wildcard->sa_family,
				     SOCK_STREAM, IPPROTO_TCP, &socket);

	if (error)
		return ERR_PTR(error);
	socket->sk->sk_uid = INVALID_UID;
	socket->sk->sk_ipv6only = 0;
	error = bind_to(socket, wildcard, SK_FORCE_REUSE);
	if (!error)
		ulp_port_set_reuse(socket, false);
	return finish(socket, wildcard, error);
}
EXPORT_SYMBOL_GPL(ulp_port_reserve);

void ulp_port_release(struct socket *socket)
{
	sock_release(socket);
}
EXPORT_SYMBOL_GPL(ulp_port_release);

void ulp_port_set_reuse(struct socket *socket, bool reuse)
{
	struct sock *sk = socket->sk;
	struct inet_bind_bucket *by_port;

	lock_sock(sk);
	by_port = inet_csk(sk)->icsk_bind_hash;
	if (by_port) {
		guard(spinlock_bh)(
			&chain_of(sock_net(sk), by_port->port)->lock);

		sk->sk_reuse = reuse ? SK_CAN_REUSE : SK_NO_REUSE;
		/* While either is set, inet_csk_get_port() may skip looking for conflicts. */
		by_port->fastreuse = 0;
		by_port->fastreuseport = 0;
	}
	release_sock(sk);
}
EXPORT_SYMBOL_GPL(ulp_port_set_reuse);

bool ulp_port_has_conflict(struct socket *socket, bool reuse)
{
	struct binding ours;

	lock_sock(socket->sk);
	ours = binding_of(socket->sk);
	release_sock(socket->sk);
	ours.reuse = reuse;
	/* Without a port it has been evicted. */
	return !ours.port || has_conflict(&ours);
}
EXPORT_SYMBOL_GPL(ulp_port_has_conflict);

static bool is_evictable(const struct sock *sk, const void *unused)
{
	kuid_t owner = sk_uid(sk);

	/* siw frees a listener whose socket is closed under it, and then uses it. */
	if (!sk->sk_kern_sock && READ_ONCE(sk->sk_user_data))
		return false;
	/* A port that connect() has picked is nobody's choice, and takes no connections. */
	if (sk->sk_userlocks & SOCK_CONNECT_BIND)
		return false;
	return uid_valid(owner) && !uid_eq(owner, GLOBAL_ROOT_UID);
}

/* Aborts and unbinds an ordinary user's socket on the same port. Says whether there was one. */
bool ulp_port_evict_one(struct socket *socket)
{
	struct binding ours = binding_of(socket->sk);
	struct sock *sk =
		ulp_port_find(ours.net, ours.port, is_evictable, NULL);
	bool is_open = false;

	if (!sk)
		return false;
	pr_warn_ratelimited("rdma_ulp: taking TCP port %u from user %u\n",
			    ours.port,
			    from_kuid_munged(&init_user_ns, sk_uid(sk)));
	lock_sock(sk);
	if (sk->sk_num == ours.port) {
		/* Without this lock, the change to TCP_CLOSE gives up the port. */
		sk->sk_userlocks &= ~SOCK_BINDPORT_LOCK;
		is_open = sk->sk_state != TCP_CLOSE;
		if (!is_open && inet_csk(sk)->icsk_bind_hash)
			sk->sk_prot->put_port(sk);
	}
	release_sock(sk);
	if (is_open)
		tcp_abort(sk, ECONNABORTED);
	sock_put(sk);
	return true;
}
EXPORT_SYMBOL_GPL(ulp_port_evict_one);

bool ulp_port_is_reserved(struct net *net, u16 port)
{
	return inet_is_local_reserved_port(net, port);
}
EXPORT_SYMBOL_GPL(ulp_port_is_reserved);

kuid_t ulp_sock_owner(struct sock *sk)
{
	return sk_uid(sk);
}
EXPORT_SYMBOL_GPL(ulp_sock_owner);
