// SPDX-License-Identifier: GPL-2.0

/*
 * A socket with the protocol holds the module twice: by icsk_ulp_ops, and by its proto_ops. It has icsk_ulp_data from
 * setsockopt() or accept() until its release, so a connection in a listener's queue has only icsk_ulp_ops.
 */

#include <linux/module.h>
#include <net/inet6_hashtables.h>
#include <net/ipv6.h>
#include <net/rps.h>
#include <net/transp_v6.h>

#include "shims.h"
#include "socket_shims.h"
#include "tcp_ulp_shims.h"

#define REAP_PERIOD (2 * HZ)
/* In a socket's flags, far above the kernel's own. */
#define SOCK_RETIRED 31

static struct ulp_tcp_hooks hooks;
/* For IPv4 and for IPv6. */
static struct proto_ops our_ops[2];
static struct proto our_protos[2];

static LIST_HEAD(retired);
static DEFINE_MUTEX(retired_lock);
static void reap(struct work_struct *work);
static DECLARE_DELAYED_WORK(reaper, reap);

static bool is_ipv6(const struct sock *sk)
{
	return IS_ENABLED(CONFIG_IPV6) && sk->sk_family == AF_INET6;
}

static const struct proto_ops *native_ops(bool ipv6)
{
	return IS_ENABLED(CONFIG_IPV6) && ipv6 ? &inet6_stream_ops :
						 &inet_stream_ops;
}

static struct proto *native_proto(bool ipv6)
{
	return IS_ENABLED(CONFIG_IPV6) && ipv6 ? &tcpv6_prot : &tcp_prot;
}

static bool is_ours(const struct sock *sk)
{
	return READ_ONCE(inet_csk(sk)->icsk_ulp_ops) == &ulp_tcp_ops;
}

static bool has_our_ops(const struct socket *socket)
{
	return READ_ONCE(socket->ops) == &our_ops[is_ipv6(socket->sk)];
}

/* The caller holds sk_callback_lock, or the socket's lock. */
static struct ulp_tcp *ulp_of(const struct sock *sk)
{
	return is_ours(sk) ? (__force void *)inet_csk(sk)->icsk_ulp_data : NULL;
}

static void set_ulp(struct sock *sk, struct ulp_tcp *ulp)
{
	rcu_assign_pointer(inet_csk(sk)->icsk_ulp_data, ulp);
}

/* Returns a reference, or NULL. */
struct ulp_tcp *ulp_tcp_get(struct sock *sk)
{
	struct ulp_tcp *ulp;

	read_lock_bh(&sk->sk_callback_lock);
	ulp = ulp_of(sk);
	if (ulp)
		hooks.get(ulp);
	read_unlock_bh(&sk->sk_callback_lock);
	return ulp;
}

void ulp_tcp_put(struct ulp_tcp *ulp)
{
	hooks.put(ulp);
}

/* These two are what inet_sendmsg() and inet_recvmsg() come to for TCP, and cost less. */
int ulp_tcp_native_sendmsg(struct socket *socket, struct msghdr *message,
			   size_t len)
{
	struct sock *sk = socket->sk;
	const struct proto *proto = READ_ONCE(sk->sk_prot);

	sock_rps_record_flow(sk);
	return INDIRECT_CALL_1(proto->sendmsg, tcp_sendmsg, sk, message, len);
}

int ulp_tcp_native_recvmsg(struct socket *socket, struct msghdr *message,
			   size_t len, int flags)
{
	struct sock *sk = socket->sk;

	sock_rps_record_flow(sk);
	return READ_ONCE(sk->sk_prot)->recvmsg(sk, message, len, flags);
}

int ulp_tcp_native_ioctl(struct sock *sk, int command, int *answer)
{
	return tcp_prot.ioctl(sk, command, answer);
}

int ulp_tcp_native_setsockopt(struct socket *socket, int level, int name,
			      sockptr_t value, unsigned int len)
{
	if (level == SOL_SOCKET)
		return sock_setsockopt(socket, level, name, value, len);
	/* Kernel TLS would copy our operations into a table for all its sockets. */
	if (level == SOL_TCP && name == TCP_ULP && has_our_ops(socket))
		return -EEXIST;
	return sock_common_setsockopt(socket, level, name, value, len);
}

ssize_t ulp_tcp_native_splice_read(struct socket *socket, loff_t *position,
				   struct pipe_inode_info *pipe, size_t len,
				   unsigned int flags)
{
	return inet_stream_ops.splice_read(socket, position, pipe, len, flags);
}

int ulp_tcp_native_listen(struct socket *socket, int backlog)
{
	struct sock *sk = socket->sk;

	/* Its children would point into the module for longer than they hold it, as in TIME-WAIT. */
	write_lock_bh(&sk->sk_callback_lock);
	if (is_ours(sk) && READ_ONCE(sk->sk_state) == TCP_CLOSE)
		WRITE_ONCE(sk->sk_prot, native_proto(is_ipv6(sk)));
	write_unlock_bh(&sk->sk_callback_lock);
	return inet_listen(socket, backlog);
}

void ulp_tcp_native_splice_eof(struct socket *socket)
{
	inet_stream_ops.splice_eof(socket);
}

static void attach(struct socket *socket, struct ulp_tcp *ulp)
{
	struct sock *sk = socket->sk;

	write_lock_bh(&sk->sk_callback_lock);
	set_ulp(sk, ulp);
	write_unlock_bh(&sk->sk_callback_lock);
	set_bit(SOCK_CUSTOM_SOCKOPT, &socket->flags);
	/* tcp_set_ulp() clears it, which would make io_uring refuse zero-copy sends. */
	set_bit(SOCK_SUPPORT_ZC, &socket->flags);
}

static void unwatch(struct sock *sk, struct ulp_tcp *ulp)
{
	if (ulp && ulp->watch.func)
		remove_wait_queue(sk_sleep(sk), &ulp->watch);
}

/* Gives the sock back to TCP. Returns its reference to its data, if it had any. */
static struct ulp_tcp *detach(struct sock *sk)
{
	struct ulp_tcp *ulp;

	write_lock_bh(&sk->sk_callback_lock);
	ulp = ulp_of(sk);
	unwatch(sk, ulp);
	if (is_ours(sk)) {
		WRITE_ONCE(inet_csk(sk)->icsk_ulp_ops, NULL);
		set_ulp(sk, NULL);
		WRITE_ONCE(sk->sk_prot, native_proto(is_ipv6(sk)));
		module_put(THIS_MODULE);
	}
	write_unlock_bh(&sk->sk_callback_lock);
	return ulp;
}

static int init(struct sock *sk)
{
	struct socket *socket = sk->sk_socket;
	struct ulp_tcp *ulp;

	if (!socket || sk->sk_kern_sock ||
	    socket->ops != native_ops(is_ipv6(sk)) ||
	    sk->sk_prot != native_proto(is_ipv6(sk)))
		return -EOPNOTSUPP;
	/* Each round would leave more for the reaper. */
	if (test_bit(SOCK_RETIRED, &socket->flags))
		return -EEXIST;
	/* A call could already be asleep inside TCP, where nothing would count it. */
	if (sk->sk_state != TCP_CLOSE && sk->sk_state != TCP_LISTEN)
		return -EISCONN;
	/* If the module's init function fails, it is freed whatever holds it. */
	if (!ulp_module_await_live(THIS_MODULE))
		return -ENOENT;
	ulp = hooks.create(sk);
	if (IS_ERR(ulp))
		return PTR_ERR(ulp);
	attach(socket, ulp);
	/* TCP's own operations are built in, so they held no module. */
	__module_get(THIS_MODULE);
	WRITE_ONCE(socket->ops, &our_ops[is_ipv6(sk)]);
	return 0;
}

static void clone(const struct request_sock *request, struct sock *child,
		  const gfp_t priority)
{
	__module_get(THIS_MODULE);
	set_ulp(child, NULL);
	child->sk_prot = native_proto(is_ipv6(child));
	child->sk_prot_creator = child->sk_prot;
}

struct tcp_ulp_ops ulp_tcp_ops = {
	.owner = THIS_MODULE,
	.init = init,
	.clone = clone,
};

/* Gives an accepted socket, which nobody else has yet, its data. With NULL it is left to TCP. */
void ulp_tcp_adopt(struct socket *socket, struct ulp_tcp *ulp)
{
	struct sock *sk = socket->sk;

	lock_sock(sk);
	if (!ulp) {
		detach(sk);
	} else if (is_ours(sk)) {
		attach(socket, ulp);
	} else if (!inet_csk_has_ulp(sk) &&
		   sk->sk_prot == native_proto(is_ipv6(sk))) {
		/* It was queued before its listener had the protocol. */
		attach(socket, ulp);
		__module_get(THIS_MODULE);
		smp_store_release(&inet_csk(sk)->icsk_ulp_ops, &ulp_tcp_ops);
	} else {
		hooks.put(ulp);
	}
	/* The listener holds the module meanwhile. */
	if (!is_ours(sk) && has_our_ops(socket)) {
		WRITE_ONCE(socket->ops, native_ops(is_ipv6(sk)));
		module_put(THIS_MODULE);
	}
	release_sock(sk);
}

static int watch(struct wait_queue_entry *entry, unsigned int mode, int sync,
		 void *key)
{
	__poll_t events = key_to_poll(key);

	/* Only TCP's own sk_data_ready() says EPOLLRDBAND. A change of state has no events. */
	if (!events || events & (EPOLLERR | EPOLLRDBAND))
		hooks.wake(container_of(entry, struct ulp_tcp, watch),
			   events & EPOLLRDBAND);
	return 0;
}

/* io_uring calls this without going through proto_ops. */
static int ioctl(struct sock *sk, int command, int *answer)
{
	struct ulp_tcp *ulp = ulp_tcp_get(sk);
	int error;

	if (!ulp)
		return tcp_prot.ioctl(sk, command, answer);
	error = hooks.ioctl(ulp, sk, command, answer);
	hooks.put(ulp);
	return error;
}

/* io_uring's zero-copy receive reads TCP's queue directly, unless it finds that this is not TCP's own function. */
static int recvmsg(struct sock *sk, struct msghdr *message, size_t len,
		   int flags)
{
	return tcp_prot.recvmsg(sk, message, len, flags);
}

/* Starts to call the hooks `wake` and `ioctl`, and notes which connection the socket has. It does not take the socket's lock. */
void ulp_tcp_engage(struct sock *sk)
{
	struct ulp_tcp *ulp;

	write_lock_bh(&sk->sk_callback_lock);
	ulp = ulp_of(sk);
	if (ulp && !ulp->watch.func) {
		init_waitqueue_func_entry(&ulp->watch, watch);
		add_wait_queue(sk_sleep(sk), &ulp->watch);
	}
	if (ulp) {
		WRITE_ONCE(ulp->disconnects, READ_ONCE(sk->sk_disconnects));
		WRITE_ONCE(sk->sk_prot, &our_protos[is_ipv6(sk)]);
	}
	write_unlock_bh(&sk->sk_callback_lock);
}

/* Fails as setting TCP_ULP to `name` would, if that can be told without giving up the socket's one place for it. */
int ulp_tcp_try_other(struct socket *socket, sockptr_t name, unsigned int len)
{
	struct sock *sk = socket->sk;
	char copy[TCP_ULP_NAME_MAX] = {};
	struct socket *scratch;
	int error;

	if (!len)
		return -EINVAL;
	if (strncpy_from_sockptr(copy, name, umin(len, sizeof(copy) - 1)) < 0)
		return -EFAULT;
	if (!strcmp(copy, ulp_tcp_ops.name))
		return -EEXIST;
	/* MPTCP refuses a program's socket, but would take a kernel one for a subflow of its own. */
	if (IS_ENABLED(CONFIG_MPTCP) && !strcmp(copy, "mptcp"))
		return -EOPNOTSUPP;
	if (sock_create_kern(sock_net(sk), sk->sk_family, SOCK_STREAM,
			     IPPROTO_TCP, &scratch))
		return -ENOMEM;
	error = sock_common_setsockopt(scratch, SOL_TCP, TCP_ULP,
				       KERNEL_SOCKPTR(copy), sizeof(copy));
	sock_release(scratch);
	if (READ_ONCE(sk->sk_state) == TCP_LISTEN)
		return error ?: -ENOTCONN;
	if (READ_ONCE(sk->sk_state) == TCP_ESTABLISHED && error == -ENOTCONN)
		return 0;
	return error;
}

/*
 * Gives an open socket back to TCP. Other calls may still be using its data and the module, and its release no longer
 * comes here. So both are kept until the reaper finds that it has been closed.
 */
void ulp_tcp_retire(struct socket *socket)
{
	struct sock *sk = socket->sk;
	struct ulp_tcp *ulp = NULL;

	lock_sock(sk);
	if (ulp_of(sk)) {
		ulp = detach(sk);
		set_bit(SOCK_RETIRED, &socket->flags);
		clear_bit(SOCK_CUSTOM_SOCKOPT, &socket->flags);
		WRITE_ONCE(socket->ops, native_ops(is_ipv6(sk)));
	}
	release_sock(sk);
	if (!ulp)
		return;
	sock_hold(sk);
	ulp->sk = sk;
	guard(mutex)(&retired_lock);
	list_add(&ulp->retired, &retired);
	schedule_delayed_work(&reaper, REAP_PERIOD);
}

static void reap(struct work_struct *work)
{
	struct ulp_tcp *ulp, *next;
	LIST_HEAD(closed);

	scoped_guard(mutex, &retired_lock) {
		list_for_each_entry_safe(ulp, next, &retired, retired) {
			if (sock_flag(ulp->sk, SOCK_DEAD))
				list_move(&ulp->retired, &closed);
			cond_resched();
		}
		if (!list_empty(&retired))
			schedule_delayed_work(&reaper, REAP_PERIOD);
	}
	list_for_each_entry_safe(ulp, next, &closed, retired) {
		sock_put(ulp->sk);
		hooks.put(ulp);
		module_put(THIS_MODULE);
	}
}

/* The protocol is taken off first, so that an orphan does not hold the module. */
int ulp_tcp_release(struct socket *socket)
{
	struct sock *sk = socket->sk;
	struct ulp_tcp *ulp;
	int error;

	if (!sk)
		return 0;
	lock_sock(sk);
	ulp = detach(sk);
	release_sock(sk);
	error = native_ops(is_ipv6(sk))->release(socket);
	if (ulp)
		hooks.put(ulp);
	return error;
}

struct socket *ulp_tcp_alloc_keeper(void)
{
	struct socket *keeper;

	return sock_create_lite(AF_INET, SOCK_STREAM, IPPROTO_TCP, &keeper) ?
		       NULL :
		       keeper;
}

/* Moves the sock of a socket that is being released to `keeper`. TCP's sending code needs it to have some socket. */
void ulp_tcp_keep(struct socket *socket, struct socket *keeper)
{
	struct sock *sk = socket->sk;
	struct ulp_tcp *ulp;

	lock_sock(sk);
	write_lock_bh(&sk->sk_callback_lock);
	ulp = ulp_of(sk);
	unwatch(sk, ulp);
	keeper->state = socket->state;
	keeper->sk = sk;
	socket->sk = NULL;
	/* Not sock_graft(), which would give the sock the keeper's user. */
	rcu_assign_pointer(sk->sk_wq, &keeper->wq);
	WRITE_ONCE(sk->sk_socket, keeper);
	WRITE_ONCE(sk->sk_ino, 0);
	if (ulp && ulp->watch.func)
		add_wait_queue(sk_sleep(sk), &ulp->watch);
	write_unlock_bh(&sk->sk_callback_lock);
	/* Nobody is left to wait. */
	sock_reset_flag(sk, SOCK_LINGER);
	release_sock(sk);
}

void ulp_tcp_release_keeper(struct socket *keeper)
{
	ulp_tcp_release(keeper);
	sock_release(keeper);
}

int ulp_tcp_register(const char *name, const struct ulp_tcp_hooks *given)
{
	hooks = *given;
	for (int ipv6 = 0; ipv6 < 2; ipv6++) {
		struct proto_ops *ops = &our_ops[ipv6];

		*ops = *native_ops(ipv6);
		ops->owner = THIS_MODULE;
		ops->release = hooks.ops.release;
		ops->connect = hooks.ops.connect;
		ops->accept = hooks.ops.accept;
		ops->poll = hooks.ops.poll;
		ops->listen = hooks.ops.listen;
		ops->shutdown = hooks.ops.shutdown;
		ops->setsockopt = hooks.ops.setsockopt;
		ops->getsockopt = hooks.ops.getsockopt;
		ops->sendmsg = hooks.ops.sendmsg;
		ops->recvmsg = hooks.ops.recvmsg;
		ops->splice_read = hooks.ops.splice_read;
		ops->splice_eof = hooks.ops.splice_eof;

		our_protos[ipv6] = *native_proto(ipv6);
		our_protos[ipv6].ioctl = ioctl;
		our_protos[ipv6].recvmsg = recvmsg;
	}
	strscpy(ulp_tcp_ops.name, name);
	return tcp_register_ulp(&ulp_tcp_ops);
}

/* Returns whether nothing holds the module. */
bool ulp_tcp_unregister(void)
{
	tcp_unregister_ulp(&ulp_tcp_ops);
	if (!ulp_module_await_unheld(THIS_MODULE))
		return false;
	cancel_delayed_work_sync(&reaper);
	return true;
}

/* Returns the connection with a reference, NULL if it has not got the protocol, or -EAGAIN if it may yet get it. */
struct sock *ulp_tcp_lookup(struct net *net, const struct sockaddr *local,
			    const struct sockaddr *remote, int interface)
{
	const struct sockaddr_in *to = (void *)local, *from = (void *)remote;
	struct sock *sk = NULL;
	bool is_early;

	rcu_read_lock();
	if (local->sa_family == AF_INET)
		sk = __inet_lookup_established(
			net, from->sin_addr.s_addr, from->sin_port,
			to->sin_addr.s_addr, ntohs(to->sin_port), interface, 0);
#if IS_ENABLED(CONFIG_IPV6)
	if (local->sa_family == AF_INET6) {
		const struct sockaddr_in6 *to6 = (void *)local;
		const struct sockaddr_in6 *from6 = (void *)remote;

		sk = __inet6_lookup_established(
			net, &from6->sin6_addr, from6->sin6_port,
			&to6->sin6_addr, ntohs(to6->sin6_port), interface, 0);
	}
#endif
	rcu_read_unlock();
	if (!sk || (sk_fullsock(sk) && is_ours(sk)))
		return sk;
	is_early = sk->sk_state == TCP_NEW_SYN_RECV;
	sock_gen_put(sk);
	return is_early ? ERR_PTR(-EAGAIN) : NULL;
}

/* The next connection that has the protocol, with a reference, or NULL. Both positions start at 0. */
struct sock *ulp_tcp_next(struct net *net, unsigned int *bucket,
			  unsigned int *index)
{
	struct inet_hashinfo *table = net->ipv4.tcp_death_row.hashinfo;

	for (; *bucket <= table->ehash_mask; ++*bucket, *index = 0) {
		struct hlist_nulls_head *chain = &table->ehash[*bucket].chain;
		struct hlist_nulls_node *node;
		unsigned int seen = 0;
		struct sock *sk;

		if (hlist_nulls_empty(chain))
			continue;
		cond_resched();
		guard(spinlock_bh)(inet_ehash_lockp(table, *bucket));
		sk_nulls_for_each(sk, node, chain) {
			if (!net_eq(sock_net(sk), net) || !sk_fullsock(sk) ||
			    !is_ours(sk) || seen++ < *index ||
			    !refcount_inc_not_zero(&sk->sk_refcnt))
				continue;
			*index = seen;
			return sk;
		}
	}
	return NULL;
}
