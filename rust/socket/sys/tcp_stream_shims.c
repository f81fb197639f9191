// SPDX-License-Identifier: GPL-2.0

#include "tcp_stream_shims.h"
#include "tcp_ulp_shims.h"

#define SENDING_STATES (TCPF_ESTABLISHED | TCPF_CLOSE_WAIT)

DEFINE_GUARD(ulp_sock, struct sock *, lock_sock(_T), release_sock(_T))

/*
 * Whether a locked sock still has the protocol's data, and the connection for which that was engaged. Such a sock has a
 * socket, which is not being freed. A connect() that reports an error dissolves a connection too.
 */
static bool is_attached(struct sock *sk)
{
	const struct ulp_tcp *ulp = (__force void *)inet_csk(sk)->icsk_ulp_data;

	return inet_csk(sk)->icsk_ulp_ops == &ulp_tcp_ops && ulp &&
	       READ_ONCE(ulp->disconnects) == sk->sk_disconnects &&
	       sk->sk_socket->state != SS_UNCONNECTED &&
	       !((1 << sk->sk_state) & (TCPF_LISTEN | TCPF_SYN_SENT));
}

/* Without `lock` the fields may not agree, and a wake-up follows each change. With it, see is_attached(). */
void ulp_tcp_state(struct sock *sk, bool lock, struct ulp_tcp_state *state)
{
	struct tcp_sock *tp = tcp_sk(sk);
	u32 copied;

	if (lock)
		lock_sock(sk);
	copied = READ_ONCE(tp->copied_seq);
	*state = (struct ulp_tcp_state){
		.write_seq = READ_ONCE(tp->write_seq),
		.hidden = max(READ_ONCE(sk->sk_peek_off), 0),
		.state = inet_sk_state_load(sk),
		.has_urgent = READ_ONCE(tp->urg_data),
		.has_fin = sock_flag(sk, SOCK_DONE),
		.has_error = READ_ONCE(sk->sk_err),
		.is_read_shut = READ_ONCE(sk->sk_shutdown) & RCV_SHUTDOWN,
		.is_write_shut = READ_ONCE(sk->sk_shutdown) & SEND_SHUTDOWN,
		.has_room = READ_ONCE(sk->sk_wmem_queued) <
			    READ_ONCE(sk->sk_sndbuf),
	};
	/* FIN takes a sequence number. */
	state->rcv_end = READ_ONCE(tp->rcv_nxt) - state->has_fin;
	state->unread = max_t(s32, state->rcv_end - copied, 0);
	state->is_at_mark = state->has_urgent &&
			    READ_ONCE(tp->urg_seq) == copied;
	state->hidden += state->is_at_mark && !sock_flag(sk, SOCK_URGINLINE);
	if (!lock)
		return;
	if (!is_attached(sk))
		*state = (struct ulp_tcp_state){ .state = TCP_CLOSE };
	release_sock(sk);
}

/* The sequence numbers of the first byte sent, in the high half, and of the first received. TCP keeps neither. */
u64 ulp_tcp_first_sequences(struct sock *sk, bool is_active)
{
	struct tcp_sock *tp = tcp_sk(sk);
	u32 sent, received;

	guard(ulp_sock)(sk);
	/* Only the active side counts its SYN as an acknowledged byte. */
	sent = tp->snd_una - tp->bytes_acked + is_active;
	received = tp->rcv_nxt - tp->bytes_received;
	return (u64)sent << 32 | received;
}

void ulp_tcp_add_bytes(struct sock *sk, s64 sent, s64 received)
{
	struct tcp_sock *tp = tcp_sk(sk);

	guard(ulp_sock)(sk);
	if (!is_attached(sk))
		return;
	WRITE_ONCE(tp->bytes_sent, tp->bytes_sent + sent);
	WRITE_ONCE(tp->bytes_acked, tp->bytes_acked + sent);
	WRITE_ONCE(tp->bytes_received, tp->bytes_received + received);
}

static int take_from_skb(read_descriptor_t *left, struct sk_buff *skb,
			 unsigned int offset, size_t len)
{
	len = min(len, left->count);
	if (left->arg.data) {
		if (skb_copy_bits(skb, offset, left->arg.data, len))
			return -EFAULT;
		left->arg.data += len;
	}
	left->count -= len;
	return len;
}

/* Reads `len` bytes, or drops them if `to` is NULL. Unlike recvmsg() it leaves the socket's error alone. */
bool ulp_tcp_take(struct sock *sk, u8 *to, size_t len)
{
	read_descriptor_t left = { .arg.data = to, .count = len };

	guard(ulp_sock)(sk);
	if (len && is_attached(sk))
		tcp_read_sock(sk, &left, take_from_skb);
	return !left.count;
}

/* Puts the skbs before the next unread byte, and moves the reader back to their start. */
static void prepend(struct sock *sk, struct sk_buff_head *skbs, size_t len)
{
	struct tcp_sock *tp = tcp_sk(sk);
	/* tcp_inq() takes the last unread number for FIN's, so a FIN that has been read comes back too. */
	bool has_read_fin = sock_flag(sk, SOCK_DONE) &&
			    tp->copied_seq == tp->rcv_nxt;
	u32 seq = tp->copied_seq - len - has_read_fin;
	struct sk_buff *skb;

	WRITE_ONCE(tp->copied_seq, seq);
	skb_queue_walk(skbs, skb)
	{
		TCP_SKB_CB(skb)->seq = seq;
		seq += skb->len;
		TCP_SKB_CB(skb)->end_seq = seq;
		skb_set_owner_r(skb, sk);
	}
	if (has_read_fin) {
		TCP_SKB_CB(skb_peek_tail(skbs))->tcp_flags = TCPHDR_FIN;
		TCP_SKB_CB(skb_peek_tail(skbs))->end_seq++;
	}
	skb_queue_splice_init(skbs, &sk->sk_receive_queue);
}

/* Makes `len` bytes the next to be read. `fill` is asked for them in order. Returns whether there was memory. */
bool ulp_tcp_put_back(struct sock *sk, size_t len,
		      void (*fill)(void *, u8 *, size_t), void *context)
{
	int most = READ_ONCE(sock_net(sk)->ipv4.sysctl_tcp_rmem[2]);
	struct sk_buff_head skbs;
	bool is_done = false;
	size_t memory = 0;

	if (!len || len > INT_MAX / 4)
		return !len;
	__skb_queue_head_init(&skbs);
	for (size_t done = 0, part; done < len; done += part) {
		struct sk_buff *skb;

		part = min_t(size_t, len - done, SKB_MAX_ORDER(0, 0));
		skb = alloc_skb(part, GFP_KERNEL | __GFP_NOWARN);
		if (!skb)
			goto out;
		fill(context, skb_put_zero(skb, part), part);
		memory += skb->truesize;
		__skb_queue_tail(&skbs, skb);
	}
	lock_sock(sk);
	/* Bytes of a dissolved connection are dropped, as TCP's own have been. */
	is_done = !is_attached(sk);
	if (!is_done && __sk_rmem_schedule(sk, memory, false)) {
		is_done = true;
		/* Otherwise TCP would drop segments for which it has offered a window. */
		if (!(sk->sk_userlocks & SOCK_RCVBUF_LOCK) &&
		    sk->sk_rcvbuf < most)
			WRITE_ONCE(sk->sk_rcvbuf,
				   min_t(size_t, sk->sk_rcvbuf + memory, most));
		prepend(sk, &skbs, len);
	}
	release_sock(sk);
out:
	__skb_queue_purge(&skbs);
	return is_done;
}

void ulp_tcp_report_unread(struct msghdr *message, int unread, bool as_cmsg)
{
	message->msg_inq = unread;
	if (as_cmsg)
		put_cmsg(message, SOL_TCP, TCP_CM_INQ, sizeof(unread), &unread);
}

/*
 * Queues bytes that the program has written already, so whatever the limits of the send buffer. They may be held back
 * until ulp_tcp_push(). It fails with -EPIPE if they can never be sent, and leaves the socket's error alone.
 */
int ulp_tcp_force_send(struct sock *sk, const u8 *bytes, size_t len)
{
	struct kvec vector = { .iov_base = (void *)bytes, .iov_len = len };
	struct msghdr message = {
		.msg_flags = MSG_DONTWAIT | MSG_NOSIGNAL | MSG_MORE,
	};
	struct tcp_sock *tp = tcp_sk(sk);
	int sndbuf, error, sent;
	u32 lowat;

	guard(ulp_sock)(sk);
	if (!is_attached(sk) || !((1 << sk->sk_state) & SENDING_STATES))
		return -EPIPE;
	/* With IP_RECVERR a connection that goes on can have one. */
	error = xchg(&sk->sk_err, 0);
	sndbuf = sk->sk_sndbuf;
	lowat = tp->notsent_lowat;
	WRITE_ONCE(sk->sk_sndbuf, INT_MAX);
	WRITE_ONCE(tp->notsent_lowat, UINT_MAX);
	iov_iter_kvec(&message.msg_iter, ITER_SOURCE, &vector, 1, len);
	sent = tcp_sendmsg_locked(sk, &message, len);
	WRITE_ONCE(sk->sk_sndbuf, sndbuf);
	WRITE_ONCE(tp->notsent_lowat, lowat);
	if (error)
		cmpxchg(&sk->sk_err, 0, error);
	return sent;
}

/* Ends the last segment, and sends what Nagle's algorithm, a cork or MSG_MORE holds back. */
void ulp_tcp_push(struct sock *sk)
{
	/* tcp_push() is not exported, and this reaches it. It uses nothing of a socket but its sock. */
	struct socket stand_in = { .sk = sk };

	scoped_guard(ulp_sock, sk) {
		struct sk_buff *last = tcp_write_queue_tail(sk);

		if (!is_attached(sk) || !last)
			return;
		/* The next segment that is queued clears it. */
		tcp_sk(sk)->nonagle |= TCP_NAGLE_PUSH;
		/* A write that joined the last segment would not be held to the send buffer's limits. */
		TCP_SKB_CB(last)->eor = 1;
	}
	tcp_prot.splice_eof(&stand_in);
}

void ulp_tcp_send_ack(struct sock *sk)
{
	guard(ulp_sock)(sk);
	if (is_attached(sk) &&
	    (1 << sk->sk_state) & (SENDING_STATES | TCPF_FIN_WAIT2))
		__tcp_send_ack(sk, tcp_sk(sk)->rcv_nxt, 0);
}

/* Has TCP send up to `max_len` bytes of a message. Only a call that has sent nothing yet may raise SIGPIPE. */
int ulp_tcp_send_part(struct socket *socket, struct msghdr *message,
		      size_t max_len, bool is_first)
{
	size_t len = msg_data_left(message), part = min(len, max_len);
	unsigned int flags = message->msg_flags;
	int sent;

	if (part < len)
		message->msg_flags = (flags | MSG_MORE) & ~MSG_EOR;
	if (!is_first)
		message->msg_flags |= MSG_NOSIGNAL;
	iov_iter_truncate(&message->msg_iter, part);
	sent = inet_sendmsg(socket, message, part);
	iov_iter_reexpand(&message->msg_iter,
			  msg_data_left(message) + len - part);
	message->msg_flags = flags;
	return sent;
}

/* Whether a send asks for a notice or a time stamp, or is a connect. */
bool ulp_tcp_wants_notice(struct socket *socket, struct msghdr *message)
{
	return message->msg_controllen || message->msg_flags & MSG_FASTOPEN ||
	       (message->msg_flags & MSG_ZEROCOPY &&
		(message->msg_ubuf || sock_flag(socket->sk, SOCK_ZEROCOPY)));
}

/* shutdown(), for a connection that has been made. */
void ulp_tcp_shutdown(struct sock *sk, bool read, bool write)
{
	int how = (read ? RCV_SHUTDOWN : 0) | (write ? SEND_SHUTDOWN : 0);

	guard(ulp_sock)(sk);
	if (!is_attached(sk))
		return;
	WRITE_ONCE(sk->sk_shutdown, sk->sk_shutdown | how);
	tcp_prot.shutdown(sk, how);
	sk->sk_state_change(sk);
}

void ulp_tcp_abort(struct sock *sk, int error)
{
	scoped_guard(ulp_sock, sk) {
		if (!is_attached(sk))
			return;
	}
	tcp_abort(sk, -error);
}

/* Resets a connection whose stream has lost bytes. A reader is not told of an error that follows FIN, so FIN goes too. */
void ulp_tcp_abort_damaged(struct sock *sk)
{
	struct tcp_sock *tp = tcp_sk(sk);

	ulp_tcp_abort(sk, -ECONNRESET);
	guard(ulp_sock)(sk);
	if (!is_attached(sk) || !sock_flag(sk, SOCK_DONE))
		return;
	__skb_queue_purge(&sk->sk_receive_queue);
	WRITE_ONCE(tp->copied_seq, tp->rcv_nxt);
	sock_reset_flag(sk, SOCK_DONE);
	WRITE_ONCE(sk->sk_err, ECONNRESET);
	sk_error_report(sk);
}
