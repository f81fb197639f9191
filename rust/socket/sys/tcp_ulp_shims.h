/* SPDX-License-Identifier: GPL-2.0 */
/* Puts one upper-layer protocol on TCP sockets, and takes it off. */
#ifndef RDMA_ULP_TCP_ULP_SHIMS_H
#define RDMA_ULP_TCP_ULP_SHIMS_H

#include <linux/net.h>
#include <net/inet_common.h>
#include <net/tcp.h>

/* The head of what icsk_ulp_data points to. It is zeroed, and only the shims use it. */
struct ulp_tcp {
	/* On the socket's wait queue if `func` is set. sk_callback_lock covers it. */
	struct wait_queue_entry watch;
	/* sk_disconnects at the last ulp_tcp_engage(). */
	int disconnects;
	/* Once the socket has gone to another protocol. */
	struct list_head retired;
	struct sock *sk;
};

struct ulp_tcp_hooks {
	/* Only the calls that are set here are taken from TCP. */
	struct proto_ops ops;
	/* The socket is locked. Returns an ERR_PTR, or a reference for the socket to keep. */
	struct ulp_tcp *(*create)(struct sock *sk);
	void (*get)(struct ulp_tcp *ulp);
	void (*put)(struct ulp_tcp *ulp);
	/* It may not sleep. */
	void (*wake)(struct ulp_tcp *ulp, bool is_data);
	int (*ioctl)(struct ulp_tcp *ulp, struct sock *sk, int command,
		     int *answer);
};

enum ulp_tcp_constant {
	ULP_TCP_OPS_OFFSET =
		offsetof(struct inet_connection_sock, icsk_ulp_ops),
	ULP_TCP_DATA_OFFSET =
		offsetof(struct inet_connection_sock, icsk_ulp_data),
	ULP_SIOCOUTQNSD = SIOCOUTQNSD,
};

extern struct tcp_ulp_ops ulp_tcp_ops;

int ulp_tcp_register(const char *name, const struct ulp_tcp_hooks *hooks);
bool ulp_tcp_unregister(void);

int ulp_tcp_native_sendmsg(struct socket *socket, struct msghdr *message,
			   size_t len);
int ulp_tcp_native_recvmsg(struct socket *socket, struct msghdr *message,
			   size_t len, int flags);
int ulp_tcp_native_ioctl(struct sock *sk, int command, int *answer);
int ulp_tcp_native_setsockopt(struct socket *socket, int level, int name,
			      sockptr_t value, unsigned int len);
ssize_t ulp_tcp_native_splice_read(struct socket *socket, loff_t *position,
				   struct pipe_inode_info *pipe, size_t len,
				   unsigned int flags);
int ulp_tcp_native_listen(struct socket *socket, int backlog);
void ulp_tcp_native_splice_eof(struct socket *socket);

void ulp_tcp_adopt(struct socket *socket, struct ulp_tcp *ulp);
void ulp_tcp_engage(struct sock *sk);
int ulp_tcp_try_other(struct socket *socket, sockptr_t name, unsigned int len);
void ulp_tcp_retire(struct socket *socket);
int ulp_tcp_release(struct socket *socket);
struct socket *ulp_tcp_alloc_keeper(void);
void ulp_tcp_keep(struct socket *socket, struct socket *keeper);
void ulp_tcp_release_keeper(struct socket *keeper);

struct ulp_tcp *ulp_tcp_get(struct sock *sk);
void ulp_tcp_put(struct ulp_tcp *ulp);
struct sock *ulp_tcp_lookup(struct net *net, const struct sockaddr *local,
			    const struct sockaddr *remote, int interface);
struct sock *ulp_tcp_next(struct net *net, unsigned int *bucket,
			  unsigned int *index);

#endif
