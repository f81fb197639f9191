/* SPDX-License-Identifier: GPL-2.0 */
/* The two queues of a TCP socket that has our upper-layer protocol. */
#ifndef RDMA_ULP_TCP_STREAM_SHIMS_H
#define RDMA_ULP_TCP_STREAM_SHIMS_H

#include <linux/net.h>

struct ulp_tcp_state {
	/* After the last byte that has arrived, and after the last that has been written. */
	u32 rcv_end;
	u32 write_seq;
	u32 unread;
	/* How many of those a read with MSG_PEEK would pass over. */
	u32 hidden;
	u8 state;
	bool has_urgent;
	bool is_at_mark;
	bool has_fin;
	bool has_error;
	bool is_read_shut;
	bool is_write_shut;
	bool has_room;
};

void ulp_tcp_state(struct sock *sk, bool lock, struct ulp_tcp_state *state);
u64 ulp_tcp_first_sequences(struct sock *sk, bool is_active);
void ulp_tcp_add_bytes(struct sock *sk, s64 sent, s64 received);

bool ulp_tcp_take(struct sock *sk, u8 *to, size_t len);
bool ulp_tcp_put_back(struct sock *sk, size_t len,
		      void (*fill)(void *, u8 *, size_t), void *context);
void ulp_tcp_report_unread(struct msghdr *message, int unread, bool as_cmsg);

int ulp_tcp_force_send(struct sock *sk, const u8 *bytes, size_t len);
void ulp_tcp_push(struct sock *sk);
void ulp_tcp_send_ack(struct sock *sk);
int ulp_tcp_send_part(struct socket *socket, struct msghdr *message,
		      size_t max_len, bool is_first);
bool ulp_tcp_wants_notice(struct socket *socket, struct msghdr *message);

void ulp_tcp_shutdown(struct sock *sk, bool read, bool write);
void ulp_tcp_abort(struct sock *sk, int error);
void ulp_tcp_abort_damaged(struct sock *sk);

#endif
