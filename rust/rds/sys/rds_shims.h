/* SPDX-License-Identifier: GPL-2.0 */
/* The parts of the RDS core's interface that Rust cannot use directly, and our tracepoints. */
#ifndef RDMA_ULP_RDS_SHIMS_H
#define RDMA_ULP_RDS_SHIMS_H

#include "rds.h"

#include "rds_trace.h"

enum { ULP_RDS_MAX_MSG_SIZE = RDS_MAX_MSG_SIZE };

enum ulp_rds_flag {
	ULP_RDS_RDMA = 1 << 0,
	ULP_RDS_ATOMIC = 1 << 1,
	ULP_RDS_HEADERLESS = 1 << 2,
	ULP_RDS_LASTING_MR = 1 << 3,
	ULP_RDS_ACK_REQUIRED = 1 << 4,
	ULP_RDS_RETRANSMITTED = 1 << 5,
	ULP_RDS_REPORTED = 1 << 6,
	ULP_RDS_AWAITS_ACK = 1 << 7,
};

/* A bit of m_flags that lies far above the core's. */
enum { ULP_RDS_MSG_AWAITS_ACK = 31 };

enum ulp_rds_counter {
	ULP_RDS_COPIED_TO_USER,
	ULP_RDS_BAD_CHECKSUM,
	ULP_RDS_ACKS_REQUIRED,
	ULP_RDS_BYTES_WRITTEN,
	ULP_RDS_BYTES_READ,
};

/* A message's rm_rdma_op or rm_atomic_op, without bit fields or unions. */
struct ulp_rds_op {
	struct scatterlist *pages;
	unsigned int count;
	unsigned int len;
	u32 rkey;
	u64 remote_addr;
	bool is_write;
	bool is_fenced;
	bool is_swap;
	u64 operands[4];
	void *odp_mr;
	u64 odp_addr;
};

struct ulp_rds_backlog {
	u64 queued;
	u64 unacked;
	bool has_user_message;
};

unsigned int ulp_rds_flags(const struct rds_message *message);
struct ulp_rds_op ulp_rds_operation(const struct rds_message *message,
				    bool atomic);
struct rds_message *ulp_rds_message_of(void *operation, bool atomic);
void ulp_rds_begin_deferred_puts(void);
void ulp_rds_end_deferred_puts(void);
void ulp_rds_put_message(struct rds_message *message);
bool ulp_rds_in_task(void);
bool ulp_rds_add_task_work(struct callback_head *work,
			   void (*func)(struct callback_head *));
void ulp_rds_end_task_work(void);
bool ulp_rds_is_io_uring_task(void);
bool ulp_rds_is_sleepable_io_uring(void);
void *ulp_rds_sg_virt(struct scatterlist *sg);
void ulp_rds_list_pages(struct scatterlist *sg, size_t count,
			struct page **pages, unsigned long *addresses);
void ulp_rds_get_page(struct page *page);
void ulp_rds_put_page(struct page *page);
void ulp_rds_count(enum ulp_rds_counter counter, u64 amount);
bool ulp_rds_transition(struct rds_connection *conn, int from, int to);
int ulp_rds_state(struct rds_connection *conn);
bool ulp_rds_is_loopback(const struct rds_connection *conn);
void ulp_rds_set_bit(unsigned int bit, unsigned long *word);
void ulp_rds_queue_work(struct rds_connection *conn, struct delayed_work *work,
			unsigned long delay);
void ulp_rds_wait_for_xmit(struct rds_connection *conn);
void ulp_rds_prepare_report(struct rds_message *message, bool atomic,
			    bool failed);
bool ulp_rds_socket_is_filling(struct rds_message *message);
void *ulp_rds_alloc_incoming(size_t size);
u64 ulp_rds_clock(void);
bool ulp_rds_deliver(struct rds_connection *conn, struct rds_incoming *incoming,
		     u64 now);
bool ulp_rds_begin_delivery(struct module *owner, bool hold);
bool ulp_rds_hold_module(struct module *owner);
u64 ulp_rds_last_queued(struct rds_connection *conn);
struct ulp_rds_backlog ulp_rds_backlog(struct rds_connection *conn);
bool ulp_rds_set_congested(struct rds_connection *conn, u16 port,
			   bool congested);
void ulp_rds_send_map_of(struct rds_connection *conn,
			 const struct rds_connection *changed);
bool ulp_rds_stop_if_unused(struct rds_connection *conn);
void ulp_rds_retry_now(struct rds_connection *conn);
bool ulp_rds_check_unloading(struct rds_connection *conn, const u32 *unloading);
bool ulp_rds_is_in_first_namespace(struct rds_connection *conn);
bool ulp_rds_wait_for_sockets(struct module *owner);

void ulp_rds_trace_cm(const struct rds_connection *conn, const char *event,
		      size_t len, int status);
void ulp_rds_trace_state(const struct rds_connection *conn, const char *state,
			 size_t len, int status);
void ulp_rds_trace_drop(const struct rds_connection *conn, const char *reason,
			size_t len, int status);
void ulp_rds_trace_post(const struct rds_connection *conn, bool send,
			u32 requests);
void ulp_rds_trace_completion(const struct rds_connection *conn, bool send,
			      u32 requests);

#endif
