// SPDX-License-Identifier: GPL-2.0

#include <linux/delay.h>
#include <linux/module.h>
#include <linux/pipe_fs_i.h>
#include <linux/security.h>
#include <linux/splice.h>
#include <net/ip.h>
#include <net/ipv6.h>
#include <net/sock.h>
#include <net/tcp_states.h>

#include "socket_shims.h"

#define CREATE_TRACE_POINTS
#include "sdp_trace.h"

struct ulp_sock {
	struct sock sk;
	void *data;
};

static struct ulp_sock *ulp_sock(struct sock *sk)
{
	return container_of(sk, struct ulp_sock, sk);
}

struct proto *ulp_proto_register(const char *name, struct module *owner)
{
	struct proto *proto = kzalloc(sizeof(*proto), GFP_KERNEL);
	int error;

	if (!proto)
		return ERR_PTR(-ENOMEM);
	strscpy(proto->name, name);
	proto->owner = owner;
	proto->obj_size = sizeof(struct ulp_sock);
	error = proto_register(proto, 0);
	if (!error)
		return proto;
	kfree(proto);
	return ERR_PTR(error);
}

void ulp_proto_unregister(struct proto *proto)
{
	proto_unregister(proto);
	kfree(proto);
}

/* Waits up to 10 s for the init function to return. It polls because the loader exports no wait queue. */
bool ulp_module_await_live(struct module *module)
{
#ifdef MODULE
	for (int tries = 0; READ_ONCE(module->state) != MODULE_STATE_LIVE;
	     tries++) {
		if (tries == 1000 || msleep_interruptible(10))
			return false;
	}
#endif
	return true;
}

int ulp_sock_create(struct net *net, struct socket *socket, int family,
		    struct proto *proto, int kern)
{
	struct sock *sk;

	/* The kernel's own callers rely on sk_data_ready and its like, which are never called. */
	if (kern)
		return -EAFNOSUPPORT;
	sk = sk_alloc(net, family, GFP_KERNEL_ACCOUNT, proto, 0);
	if (!sk)
		return -ENOBUFS;
	sock_init_data(socket, sk);
	/* sk_protocol stays 0: some code takes IPPROTO_TCP there as proof of a tcp_sock. */
	set_bit(SOCK_CUSTOM_SOCKOPT, &socket->flags);
	return 0;
}

int ulp_sock_inherit(struct socket *socket, struct sock *listener)
{
	static const enum sock_flags flags[] = { SOCK_KEEPOPEN, SOCK_LINGER,
						 SOCK_URGINLINE };
	int error = ulp_sock_create(sock_net(listener), socket,
				    listener->sk_family,
				    listener->sk_prot_creator, 0);
	struct sock *sk = socket->sk;

	if (error)
		return error;
	security_sk_clone(listener, sk);
	lock_sock(listener);
	sk->sk_sndbuf = listener->sk_sndbuf;
	sk->sk_rcvbuf = listener->sk_rcvbuf;
	sk->sk_rcvlowat = listener->sk_rcvlowat;
	sk->sk_sndtimeo = listener->sk_sndtimeo;
	sk->sk_rcvtimeo = listener->sk_rcvtimeo;
	sk->sk_lingertime = listener->sk_lingertime;
	sk->sk_reuse = listener->sk_reuse;
	for (int i = 0; i < ARRAY_SIZE(flags); i++)
		sock_valbool_flag(sk, flags[i], sock_flag(listener, flags[i]));
	release_sock(listener);
	return 0;
}

void ulp_sock_release(struct socket *socket)
{
	struct sock *sk = socket->sk;

	sock_orphan(sk);
	socket->sk = NULL;
	sock_put(sk);
}

void **ulp_sock_data(struct sock *sk)
{
	return &ulp_sock(sk)->data;
}

void ulp_sock_hold(struct sock *sk)
{
	sock_hold(sk);
}

void ulp_sock_put(struct sock *sk)
{
	sock_put(sk);
}

struct net *ulp_sock_get_net(struct sock *sk)
{
	return get_net(sock_net(sk));
}

u64 ulp_sock_inode(struct sock *sk)
{
	return sock_i_ino(sk);
}

void ulp_sock_options(struct sock *sk, struct ulp_sock_options *options)
{
	*options = (struct ulp_sock_options){
		.send_buffer = READ_ONCE(sk->sk_sndbuf),
		.receive_buffer = READ_ONCE(sk->sk_rcvbuf),
		.low_water = READ_ONCE(sk->sk_rcvlowat),
		.linger = sock_flag(sk, SOCK_LINGER) ?
				  READ_ONCE(sk->sk_lingertime) :
				  -1,
		.reuse_address = sk->sk_reuse != SK_NO_REUSE,
		.keepalive = sock_flag(sk, SOCK_KEEPOPEN),
		.urgent_inline = sock_flag(sk, SOCK_URGINLINE),
	};
	/* No signal could end the wait of a task that is exiting. */
	if (options->linger > 0 && current->flags & PF_EXITING)
		options->linger = -1;
}

void ulp_sock_set_buffers(struct sock *sk, int send, int receive)
{
	WRITE_ONCE(sk->sk_sndbuf, send);
	WRITE_ONCE(sk->sk_rcvbuf, receive);
}

void ulp_sock_set_listening(struct sock *sk, bool listening)
{
	/* A TCP sock's state is TCP's alone. */
	if (!sk_is_tcp(sk))
		WRITE_ONCE(sk->sk_state, listening ? TCP_LISTEN : TCP_CLOSE);
}

long ulp_sock_timeout(struct sock *sk, bool send)
{
	return send ? sock_sndtimeo(sk, false) : sock_rcvtimeo(sk, false);
}

int ulp_sock_error(struct sock *sk, bool take)
{
	return take ? sock_error(sk) : -READ_ONCE(sk->sk_err);
}

void ulp_sock_set_error(struct sock *sk, int error)
{
	WRITE_ONCE(sk->sk_err, -error);
}

/* No events stand for a change of state, which concerns every waiter. */
void ulp_sock_wake(struct sock *sk, unsigned int events)
{
	struct socket_wq *wq;

	guard(rcu)();
	wq = rcu_dereference(sk->sk_wq);
	if (skwq_has_sleeper(wq)) {
		if (events)
			__wake_up_sync_key(
				&wq->wait, TASK_NORMAL,
				poll_to_key((__force __poll_t)events));
		else
			wake_up_all(&wq->wait);
	}
	if (events & (__force unsigned int)EPOLLOUT)
		sk_wake_async_rcu(sk, SOCK_WAKE_IO, POLL_OUT);
	else if (!events || events & (__force unsigned int)EPOLLIN)
		sk_wake_async_rcu(sk, SOCK_WAKE_IO, POLL_IN);
}

void ulp_sock_signal_urgent(struct sock *sk)
{
	/* That keeps the socket from being orphaned, and so its file from going. */
	read_lock_bh(&sk->sk_callback_lock);
	sk_send_sigurg(sk);
	read_unlock_bh(&sk->sk_callback_lock);
}

int ulp_sock_wait(struct sock *sk, unsigned int state, long *timeout,
		  bool (*ready)(void *), void *context)
{
	DEFINE_WAIT_FUNC(own, woken_wake_function);
	int error = 0;

	add_wait_queue(sk_sleep(sk), &own);
	/* Pairs with the barrier by which a waker looks for sleepers. */
	smp_mb();
	while (!error && !ready(context)) {
		if (!*timeout)
			error = -EAGAIN;
		else if (signal_pending_state(state, current))
			error = sock_intr_errno(*timeout);
		else
			*timeout = wait_woken(&own, state, *timeout);
	}
	remove_wait_queue(sk_sleep(sk), &own);
	return error;
}

void ulp_sock_poll_wait(struct file *file, struct socket *socket,
			struct poll_table_struct *table)
{
	sock_poll_wait(file, socket, table);
}

/* Sets an option at SOL_SOCKET, unless it would be stored and then ignored. */
int ulp_sock_set_option(struct socket *socket, int name, sockptr_t value,
			unsigned int len)
{
	int word = 0;

	switch (name) {
	/* These are obeyed. */
	case SO_SNDBUF:
	case SO_RCVBUF:
	case SO_SNDBUFFORCE:
	case SO_RCVBUFFORCE:
	case SO_BUF_LOCK:
	case SO_SNDTIMEO_OLD:
	case SO_SNDTIMEO_NEW:
	case SO_RCVTIMEO_OLD:
	case SO_RCVTIMEO_NEW:
	case SO_RCVLOWAT:
	case SO_REUSEADDR:
	case SO_LINGER:
	case SO_KEEPALIVE:
	case SO_OOBINLINE:
	/* These are hints, or mean nothing to TCP either. */
	case SO_PRIORITY:
	case SO_BUSY_POLL:
	case SO_PREFER_BUSY_POLL:
	case SO_BUSY_POLL_BUDGET:
	case SO_INCOMING_CPU:
	case SO_DEBUG:
	case SO_BROADCAST:
	case SO_NO_CHECK:
	case SO_BSDCOMPAT:
	/* The core refuses these with an error of its own. */
	case SO_TYPE:
	case SO_PROTOCOL:
	case SO_DOMAIN:
	case SO_ERROR:
	case SO_ACCEPTCONN:
	case SO_SNDLOWAT:
		return sock_setsockopt(socket, SOL_SOCKET, name, value, len);
	/* These are only ever off, so they can be turned off. */
	case SO_BINDTODEVICE:
	case SO_BINDTOIFINDEX:
	case SO_MARK:
	case SO_DONTROUTE:
	case SO_REUSEPORT:
		len = min_t(unsigned int, len, sizeof(word));
		if (copy_from_sockptr(&word, value, len))
			return -EFAULT;
		return word ? -EOPNOTSUPP : 0;
	default:
		return -EOPNOTSUPP;
	}
}

static void put_spliced_page(struct splice_pipe_desc *pages, unsigned int i)
{
	put_page(pages->pages[i]);
}

/* The kernel's own fallback reads into unzeroed pages, and trusts the count that it is given. */
ssize_t ulp_sock_splice_read(struct socket *socket, loff_t *position,
			     struct pipe_inode_info *pipe, size_t len,
			     unsigned int flags)
{
	struct partial_page parts[PIPE_DEF_BUFFERS];
	struct bio_vec vectors[PIPE_DEF_BUFFERS];
	struct page *pages[PIPE_DEF_BUFFERS];
	struct splice_pipe_desc filled = {
		.pages = pages,
		.partial = parts,
		.nr_pages_max = PIPE_DEF_BUFFERS,
		.ops = &nosteal_pipe_buf_ops,
		.spd_release = put_spliced_page,
	};
	int slots = (int)pipe->max_usage - (int)pipe_buf_usage(pipe);
	struct msghdr message = {};
	size_t room = 0;
	int count, got;

	if (slots <= 0)
		return -EAGAIN;
	for (count = 0; count < min(slots, PIPE_DEF_BUFFERS) && room < len;
	     count++) {
		pages[count] = alloc_page(GFP_KERNEL_ACCOUNT | __GFP_ZERO);
		if (!pages[count])
			break;
		bvec_set_page(&vectors[count], pages[count],
			      min(PAGE_SIZE, len - room), 0);
		room += vectors[count].bv_len;
	}
	if (!count)
		return len ? -ENOMEM : 0;
	iov_iter_bvec(&message.msg_iter, ITER_DEST, vectors, count, room);
	got = sock_recvmsg(socket, &message,
			   socket->file->f_flags & O_NONBLOCK ? MSG_DONTWAIT :
								0);
	for (int i = 0, left = got; i < count; i++, left -= PAGE_SIZE) {
		if (left > 0)
			parts[filled.nr_pages++] = (struct partial_page){
				.len = min_t(int, left, PAGE_SIZE)
			};
		else
			put_page(pages[i]);
	}
	return got > 0 ? splice_to_pipe(pipe, &filled) : got;
}

int ulp_copy_from_sockptr(void *to, sockptr_t from, size_t len)
{
	return copy_from_sockptr(to, from, len) ? -EFAULT : 0;
}

bool ulp_accept_is_nonblocking(struct proto_accept_arg *arg)
{
	return arg->flags & O_NONBLOCK;
}

/* Binds or connects a UDP socket, which sends nothing, and replaces `address` with that socket's local one. */
int ulp_probe_address(struct net *net, struct sockaddr *address, bool is_remote)
{
	struct sockaddr_unsized *any = (struct sockaddr_unsized *)address;
	int len = sizeof(struct sockaddr_in6);
	struct socket *socket;
	int error;

	error = sock_create_kern(net, address->sa_family, SOCK_DGRAM,
				 IPPROTO_UDP, &socket);
	if (error)
		return error;
	inet_set_bit(BIND_ADDRESS_NO_PORT, socket->sk);
	error = is_remote ? kernel_connect(socket, any, len, 0) :
			    kernel_bind(socket, any, len);
	if (!error)
		error = min(kernel_getsockname(socket, address), 0);
	sock_release(socket);
	return error;
}

bool ulp_may_bind_port(struct net *net, u16 port)
{
	return !inet_port_requires_bind_service(net, port) ||
	       ns_capable(net->user_ns, CAP_NET_BIND_SERVICE);
}

void ulp_ephemeral_ports(struct net *net, int *low, int *high)
{
	inet_get_local_port_range(net, low, high);
}

bool ulp_binds_ipv6_only(struct net *net)
{
#if IS_ENABLED(CONFIG_IPV6)
	return READ_ONCE(net->ipv6.sysctl.bindv6only);
#else
	return false;
#endif
}

void ulp_sdp_trace_cm(u64 id, const struct sockaddr *local,
		      const struct sockaddr *remote, const char *name,
		      size_t len)
{
	trace_sdp_cm(id, local, remote, name, len);
}

void ulp_sdp_trace_state(u64 id, const struct sockaddr *local,
			 const struct sockaddr *remote, const char *name,
			 size_t len)
{
	trace_sdp_state(id, local, remote, name, len);
}

void ulp_sdp_trace_drop(u64 id, const struct sockaddr *local,
			const struct sockaddr *remote, const char *name,
			size_t len)
{
	trace_sdp_drop(id, local, remote, name, len);
}

void ulp_sdp_trace_post(u64 id, bool send, u32 requests)
{
	trace_sdp_post(id, send, requests);
}

void ulp_sdp_trace_completion(u64 id, bool send, u32 requests)
{
	trace_sdp_completion(id, send, requests);
}
