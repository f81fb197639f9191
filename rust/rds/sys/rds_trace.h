/* SPDX-License-Identifier: GPL-2.0 */
#undef TRACE_SYSTEM
#define TRACE_SYSTEM rds_rdma

#if !defined(RDMA_ULP_RDS_TRACE_H) || defined(TRACE_HEADER_MULTI_READ)
#define RDMA_ULP_RDS_TRACE_H

#include <linux/tracepoint.h>

/* clang-format off */
#define RDS_RDMA_LANE_FIELDS		\
	__array(u8, local, 16)		\
	__array(u8, remote, 16)		\
	__field(u8, tos)

#define RDS_RDMA_ASSIGN_LANE do {				\
	memcpy(__entry->local, &conn->c_laddr, 16);		\
	memcpy(__entry->remote, &conn->c_faddr, 16);		\
	__entry->tos = conn->c_tos;				\
} while (0)

DECLARE_EVENT_CLASS(rds_rdma_named,
	TP_PROTO(const struct rds_connection *conn, const char *name, size_t len, int status),
	TP_ARGS(conn, name, len, status),
	TP_STRUCT__entry(
		RDS_RDMA_LANE_FIELDS
		__string_len(name, name, len)
		__field(int, status)
	),
	TP_fast_assign(
		RDS_RDMA_ASSIGN_LANE;
		__assign_str(name);
		__entry->status = status;
	),
	TP_printk("local=%pI6c remote=%pI6c tos=%u %s status=%d",
		  __entry->local, __entry->remote, __entry->tos, __get_str(name), __entry->status)
);

DECLARE_EVENT_CLASS(rds_rdma_batch,
	TP_PROTO(const struct rds_connection *conn, bool send, u32 requests),
	TP_ARGS(conn, send, requests),
	TP_STRUCT__entry(
		RDS_RDMA_LANE_FIELDS
		__field(bool, send)
		__field(u32, requests)
	),
	TP_fast_assign(
		RDS_RDMA_ASSIGN_LANE;
		__entry->send = send;
		__entry->requests = requests;
	),
	TP_printk("local=%pI6c remote=%pI6c tos=%u queue=%s requests=%u",
		  __entry->local, __entry->remote, __entry->tos, __entry->send ? "send" : "recv",
		  __entry->requests)
);

#define RDS_RDMA_NAMED_EVENT(event)								\
	DEFINE_EVENT(rds_rdma_named, event,							\
		TP_PROTO(const struct rds_connection *conn, const char *name, size_t len, int status),	\
		TP_ARGS(conn, name, len, status))

#define RDS_RDMA_BATCH_EVENT(event)								\
	DEFINE_EVENT(rds_rdma_batch, event,							\
		TP_PROTO(const struct rds_connection *conn, bool send, u32 requests),		\
		TP_ARGS(conn, send, requests))

RDS_RDMA_NAMED_EVENT(rds_rdma_cm);
RDS_RDMA_NAMED_EVENT(rds_rdma_state);
RDS_RDMA_NAMED_EVENT(rds_rdma_drop);
RDS_RDMA_BATCH_EVENT(rds_rdma_post);
RDS_RDMA_BATCH_EVENT(rds_rdma_completion);
/* clang-format on */

#endif

#undef TRACE_INCLUDE_PATH
#define TRACE_INCLUDE_PATH .
#define TRACE_INCLUDE_FILE rds_trace
#include <trace/define_trace.h>
