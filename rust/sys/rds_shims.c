// SPDX-License-Identifier: GPL-2.0

#include <linux/sched/clock.h>

#include "rds_shims.h"

#define CREATE_TRACE_POINTS
#include "rds_trace.h"

void ulp_rds_set_bit(unsigned int bit, unsigned long *word)
{
	set_bit(bit, word);
}

/* The core queues nothing on a connection that it is about to destroy, and neither may we. */
void ulp_rds_queue_work(struct rds_connection *conn, struct delayed_work *work, unsigned long delay)
{
	guard(rcu)();
	if (!rds_destroy_pending(conn))
		queue_delayed_work(conn->c_path->cp_wq, work, delay);
}

/*
 * The core reports an operation at once only if it asked for notice. One that asked only for errors must have its
 * failure reported now, and must not be reported as dropped after it has succeeded.
 */
void ulp_rds_prepare_report(struct rds_message *message, bool atomic, bool failed)
{
	guard(spinlock_irqsave)(&message->m_rs_lock);
	if (atomic) {
		message->atomic.op_notify |= failed && message->atomic.op_recverr;
		message->atomic.op_recverr = 0;
	} else {
		message->rdma.op_notify |= failed && message->rdma.op_recverr;
		message->rdma.op_recverr = 0;
	}
}

bool ulp_rds_socket_is_filling(struct rds_message *message)
{
	guard(spinlock_irqsave)(&message->m_rs_lock);
	return message->m_rs && READ_ONCE(message->m_rs->rs_snd_bytes) >= rds_sk_sndbuf(message->m_rs) / 2;
}

void ulp_rds_stamp_arrival(struct rds_incoming *incoming)
{
	u64 now = local_clock();

	incoming->i_rx_lat_trace[RDS_MSG_RX_HDR] = now;
	incoming->i_rx_lat_trace[RDS_MSG_RX_START] = now;
}

struct net *ulp_rds_net(struct rds_connection *conn)
{
	return rds_conn_net(conn);
}

void ulp_rds_trace_cm(const struct rds_connection *conn, const char *event, size_t len, int status)
{
	trace_rds_rdma_cm(conn, event, len, status);
}

void ulp_rds_trace_state(const struct rds_connection *conn, const char *state, size_t len, int status)
{
	trace_rds_rdma_state(conn, state, len, status);
}

void ulp_rds_trace_drop(const struct rds_connection *conn, const char *reason, size_t len, int status)
{
	trace_rds_rdma_drop(conn, reason, len, status);
}

void ulp_rds_trace_post(const struct rds_connection *conn, bool send, u32 requests)
{
	trace_rds_rdma_post(conn, send, requests);
}

void ulp_rds_trace_completion(const struct rds_connection *conn, bool send, u32 requests)
{
	trace_rds_rdma_completion(conn, send, requests);
}
