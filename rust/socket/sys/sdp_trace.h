/* SPDX-License-Identifier: GPL-2.0 */
#undef TRACE_SYSTEM
#define TRACE_SYSTEM sdp

#if !defined(RDMA_ULP_SDP_TRACE_H) || defined(TRACE_HEADER_MULTI_READ)
#define RDMA_ULP_SDP_TRACE_H

#include <linux/tracepoint.h>

/* clang-format off */
DECLARE_EVENT_CLASS(sdp_named,
	TP_PROTO(u64 id, const struct sockaddr *local, const struct sockaddr *remote, const char *name, size_t len),
	TP_ARGS(id, local, remote, name, len),
	TP_STRUCT__entry(
		__field(u64, id)
		__array(u8, local, sizeof(struct sockaddr_in6))
		__array(u8, remote, sizeof(struct sockaddr_in6))
		__string_len(name, name, len)
	),
	TP_fast_assign(
		__entry->id = id;
		memcpy(__entry->local, local, sizeof(__entry->local));
		memcpy(__entry->remote, remote, sizeof(__entry->remote));
		__assign_str(name);
	),
	TP_printk("id=%llu local=%pISpc remote=%pISpc %s",
		  __entry->id, __entry->local, __entry->remote, __get_str(name))
);

DECLARE_EVENT_CLASS(sdp_batch,
	TP_PROTO(u64 id, bool send, u32 requests),
	TP_ARGS(id, send, requests),
	TP_STRUCT__entry(
		__field(u64, id)
		__field(bool, send)
		__field(u32, requests)
	),
	TP_fast_assign(
		__entry->id = id;
		__entry->send = send;
		__entry->requests = requests;
	),
	TP_printk("id=%llu queue=%s requests=%u",
		  __entry->id, __entry->send ? "send" : "recv", __entry->requests)
);

#define SDP_NAMED_EVENT(event)									\
	DEFINE_EVENT(sdp_named, event,								\
		TP_PROTO(u64 id, const struct sockaddr *local, const struct sockaddr *remote,	\
			 const char *name, size_t len),						\
		TP_ARGS(id, local, remote, name, len))

#define SDP_BATCH_EVENT(event)									\
	DEFINE_EVENT(sdp_batch, event, TP_PROTO(u64 id, bool send, u32 requests), TP_ARGS(id, send, requests))

SDP_NAMED_EVENT(sdp_cm);
SDP_NAMED_EVENT(sdp_state);
SDP_NAMED_EVENT(sdp_drop);
SDP_BATCH_EVENT(sdp_post);
SDP_BATCH_EVENT(sdp_completion);
/* clang-format on */

#endif

#undef TRACE_INCLUDE_PATH
#define TRACE_INCLUDE_PATH .
#define TRACE_INCLUDE_FILE sdp_trace
#include <trace/define_trace.h>
