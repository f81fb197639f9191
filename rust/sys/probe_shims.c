// SPDX-License-Identifier: GPL-2.0

#include <linux/export.h>
#include <linux/slab.h>
#include <net/inet_sock.h>

#include "probe_shims.h"

struct ulp_tcp_probe {
	struct socket *socket;
	void (*usual_report)(struct sock *sk);
	void (*refused)(void *context);
	void *context;
};

/* TCP calls it with the socket locked. */
static void report(struct sock *sk)
{
	struct ulp_tcp_probe *probe = sk->sk_user_data;

	if (READ_ONCE(sk->sk_err) == ECONNREFUSED)
		probe->refused(probe->context);
}

static struct sockaddr_storage at_port_0(struct sockaddr_storage address)
{
	/* Both families have the port in the same place. */
	((struct sockaddr_in *)&address)->sin_port = 0;
	return address;
}

struct ulp_tcp_probe *ulp_tcp_probe_start(const struct rdma_addr *ends,
					  void (*refused)(void *context),
					  void *context)
{
	struct sockaddr_storage local = at_port_0(ends->src_addr);
	struct sockaddr_storage remote = at_port_0(ends->dst_addr);
	struct ulp_tcp_probe *probe = kzalloc_obj(*probe);
	struct sock *sk;
	int error;

	if (!probe)
		return ERR_PTR(-ENOMEM);
	error = sock_create_kern(&init_net, local.ss_family, SOCK_STREAM,
				 IPPROTO_TCP, &probe->socket);
	if (error) {
		kfree(probe);
		return ERR_PTR(error);
	}
	sk = probe->socket->sk;
	probe->usual_report = sk->sk_error_report;
	probe->refused = refused;
	probe->context = context;
	sk->sk_user_data = probe;
	sk->sk_error_report = report;
	/* Probes of different hosts can then share a local port. */
	inet_set_bit(BIND_ADDRESS_NO_PORT, sk);
	/* If either fails there is no answer, as when the host is absent. */
	if (!kernel_bind(probe->socket, (struct sockaddr_unsized *)&local,
			 sizeof(local)))
		kernel_connect(probe->socket,
			       (struct sockaddr_unsized *)&remote,
			       sizeof(remote), O_NONBLOCK);
	return probe;
}
EXPORT_SYMBOL_GPL(ulp_tcp_probe_start);

void ulp_tcp_probe_end(struct ulp_tcp_probe *probe)
{
	struct sock *sk = probe->socket->sk;

	lock_sock(sk);
	sk->sk_error_report = probe->usual_report;
	sk->sk_user_data = NULL;
	release_sock(sk);
	sock_release(probe->socket);
	kfree(probe);
}
EXPORT_SYMBOL_GPL(ulp_tcp_probe_end);
