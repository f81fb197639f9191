/* SPDX-License-Identifier: GPL-2.0 */
/* The parts of a struct sock, which Rust sees as opaque, and SDP's tracepoints. */
#ifndef RDMA_ULP_SOCKET_SHIMS_H
#define RDMA_ULP_SOCKET_SHIMS_H

#include <asm/ioctls.h>
#include <linux/net.h>
#include <linux/sched.h>
#include <linux/sockios.h>
#include <linux/tracepoint-defs.h>

struct proto;
struct proto_accept_arg;

enum ulp_socket_constant {
	ULP_SOL_SOCKET = SOL_SOCKET,
	ULP_FIONREAD = FIONREAD,
	ULP_SIOCOUTQ = SIOCOUTQ,
	ULP_SIOCATMARK = SIOCATMARK,
	ULP_TASK_FREEZABLE = TASK_FREEZABLE_UNSAFE,
};

struct ulp_sock_options {
	int send_buffer;
	int receive_buffer;
	int low_water;
	/* In jiffies, or -1 for none. */
	long linger;
	bool reuse_address;
	bool keepalive;
	bool urgent_inline;
};

struct proto *ulp_proto_register(const char *name, struct module *owner);
void ulp_proto_unregister(struct proto *proto);
bool ulp_module_await_live(struct module *module);

int ulp_sock_create(struct net *net, struct socket *socket, int family,
		    struct proto *proto, int kern);
int ulp_sock_inherit(struct socket *socket, struct sock *listener);
void ulp_sock_release(struct socket *socket);
void **ulp_sock_data(struct sock *sk);
void ulp_sock_hold(struct sock *sk);
void ulp_sock_put(struct sock *sk);
struct net *ulp_sock_get_net(struct sock *sk);
u64 ulp_sock_inode(struct sock *sk);

void ulp_sock_options(struct sock *sk, struct ulp_sock_options *options);
void ulp_sock_set_buffers(struct sock *sk, int send, int receive);
void ulp_sock_set_listening(struct sock *sk, bool listening);
long ulp_sock_timeout(struct sock *sk, bool send);
int ulp_sock_error(struct sock *sk, bool take);
void ulp_sock_set_error(struct sock *sk, int error);
void ulp_sock_wake(struct sock *sk, unsigned int events);
void ulp_sock_signal_urgent(struct sock *sk);
int ulp_sock_wait(struct sock *sk, unsigned int state, long *timeout,
		  bool (*ready)(void *), void *context);
void ulp_sock_poll_wait(struct file *file, struct socket *socket,
			struct poll_table_struct *table);
int ulp_sock_set_option(struct socket *socket, int name, sockptr_t value,
			unsigned int len);
ssize_t ulp_sock_splice_read(struct socket *socket, loff_t *position,
			     struct pipe_inode_info *pipe, size_t len,
			     unsigned int flags);
int ulp_copy_from_sockptr(void *to, sockptr_t from, size_t len);

bool ulp_accept_is_nonblocking(struct proto_accept_arg *arg);

int ulp_probe_address(struct net *net, struct sockaddr *address,
		      bool is_remote);
bool ulp_may_bind_port(struct net *net, u16 port);
void ulp_ephemeral_ports(struct net *net, int *low, int *high);
bool ulp_binds_ipv6_only(struct net *net);

#ifdef CONFIG_TRACEPOINTS
extern struct tracepoint __tracepoint_sdp_cm, __tracepoint_sdp_state,
	__tracepoint_sdp_drop, __tracepoint_sdp_post,
	__tracepoint_sdp_completion;
#endif
void ulp_sdp_trace_cm(u64 id, const struct sockaddr *local,
		      const struct sockaddr *remote, const char *name,
		      size_t len);
void ulp_sdp_trace_state(u64 id, const struct sockaddr *local,
			 const struct sockaddr *remote, const char *name,
			 size_t len);
void ulp_sdp_trace_drop(u64 id, const struct sockaddr *local,
			const struct sockaddr *remote, const char *name,
			size_t len);
void ulp_sdp_trace_post(u64 id, bool send, u32 requests);
void ulp_sdp_trace_completion(u64 id, bool send, u32 requests);

#endif
