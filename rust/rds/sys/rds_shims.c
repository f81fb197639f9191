// SPDX-License-Identifier: GPL-2.0

#include <linux/delay.h>
#include <linux/module.h>
#include <linux/sched/clock.h>
#include <linux/task_work.h>

#include "rds_shims.h"

#define CREATE_TRACE_POINTS
#include "rds_trace.h"

unsigned int ulp_rds_flags(const struct rds_message *message)
{
	const struct rm_rdma_op *rdma = &message->rdma;
	const struct rm_atomic_op *atomic = &message->atomic;
	unsigned long bits = READ_ONCE(message->m_flags);
	unsigned int flags = 0;

	flags |= bits & BIT(RDS_MSG_ACK_REQUIRED) ? ULP_RDS_ACK_REQUIRED : 0;
	flags |= bits & BIT(RDS_MSG_RETRANSMITTED) ? ULP_RDS_RETRANSMITTED : 0;
	if (rdma->op_rdma_mr && !rdma->op_rdma_mr->r_use_once)
		flags |= ULP_RDS_LASTING_MR;
	if (!rdma->op_active && !atomic->op_active)
		return flags;

	flags |= rdma->op_active ? ULP_RDS_RDMA : 0;
	flags |= atomic->op_active ? ULP_RDS_ATOMIC : 0;
	/* The core leaves this bit to the transport. */
	flags |= bits & BIT(RDS_MSG_HAS_ACK_SEQ) ? ULP_RDS_REPORTED : 0;
	flags |= bits & BIT(ULP_RDS_MSG_AWAITS_ACK) ? ULP_RDS_AWAITS_ACK : 0;
	if (!message->data.op_nents && !message->m_rdma_cookie &&
	    rdma->op_active == rdma->op_silent &&
	    atomic->op_active == atomic->op_silent)
		flags |= ULP_RDS_HEADERLESS;
	return flags;
}

struct ulp_rds_op ulp_rds_operation(const struct rds_message *message,
				    bool atomic)
{
	const struct rm_rdma_op *rdma = &message->rdma;
	const struct rm_atomic_op *word = &message->atomic;

	if (atomic)
		return (struct ulp_rds_op){
			.pages = word->op_sg,
			.count = 1,
			.len = sizeof(u64),
			.rkey = word->op_rkey,
			.remote_addr = word->op_remote_addr,
			.is_swap = word->op_type == RDS_ATOMIC_TYPE_CSWP,
			.operands = { word->op_m_cswp.compare,
				      word->op_m_cswp.swap,
				      word->op_m_cswp.compare_mask,
				      word->op_m_cswp.swap_mask },
		};
	return (struct ulp_rds_op){
		.pages = rdma->op_sg,
		.count = rdma->op_odp_mr ? 0 : rdma->op_nents,
		.len = rdma->op_bytes,
		.rkey = rdma->op_rkey,
		.remote_addr = rdma->op_remote_addr,
		.is_write = rdma->op_write,
		.is_fenced = rdma->op_fence,
		.odp_mr = rdma->op_odp_mr ? rdma->op_odp_mr->r_trans_private :
					    NULL,
		.odp_addr = rdma->op_odp_addr,
	};
}

struct rds_message *ulp_rds_message_of(void *operation, bool atomic)
{
	return atomic ? container_of(operation, struct rds_message, atomic) :
			container_of(operation, struct rds_message, rdma);
}

static void put_in_worker(struct work_struct *work)
{
	rds_message_put(container_of(work, struct rds_message, m_unpin_work));
}

static bool puts_are_awaited;

void ulp_rds_begin_deferred_puts(void)
{
	WRITE_ONCE(puts_are_awaited, true);
}

void ulp_rds_end_deferred_puts(void)
{
	WRITE_ONCE(puts_are_awaited, false);
	synchronize_rcu();
	flush_workqueue(rds_wq);
}

/* A work item that nobody waits for could outlive this code, so then the message leaks. */
static void defer_last_put(struct rds_message *message)
{
	guard(rcu)();
	if (READ_ONCE(puts_are_awaited)) {
		INIT_WORK(&message->m_unpin_work, put_in_worker);
		queue_work(rds_wq, &message->m_unpin_work);
	}
}

/*
 * The last put of a message with operations dirties their pages, which sleeps. The core leaves that to a worker only
 * if !in_task(), but our caller may be a task under a spinlock. So a task never makes that put itself.
 */
void ulp_rds_put_message(struct rds_message *message)
{
	if ((!message->rdma.op_active && !message->atomic.op_active) ||
	    !in_task())
		rds_message_put(message);
	else if (!refcount_dec_not_one(&message->m_refcount))
		defer_last_put(message);
}

bool ulp_rds_in_task(void)
{
	return in_task();
}

/*
 * Has the calling task run func before it next returns to user space. Returns false if there is no such task: in an
 * interrupt, in a kernel thread, or late in exit. Earlier work of the task can take as long as its user likes, so on
 * success this module is held until ulp_rds_end_task_work(), and rmmod fails rather than waits. Once rmmod has begun,
 * this refuses.
 */
bool ulp_rds_add_task_work(struct callback_head *work,
			   void (*func)(struct callback_head *))
{
	if (!in_task() || current->flags & PF_KTHREAD ||
	    !try_module_get(THIS_MODULE))
		return false;
	init_task_work(work, func);
	if (!task_work_add(current, work, TWA_RESUME))
		return true;
	module_put(THIS_MODULE);
	return false;
}

void ulp_rds_end_task_work(void)
{
	module_put(THIS_MODULE);
}

bool ulp_rds_is_io_uring_task(void)
{
#ifdef CONFIG_IO_URING
	return (current->io_uring || current->flags & PF_IO_WORKER) &&
	       in_task();
#else
	return false;
#endif
}

/*
 * Whether the caller is a task that may be running a request of io_uring, and that is certain to be allowed to sleep.
 * A kernel that does not count its spinlocks and RCU sections cannot be certain, so there the answer is no.
 */
bool ulp_rds_is_sleepable_io_uring(void)
{
	if (!IS_ENABLED(CONFIG_PREEMPT_RCU) || IS_ENABLED(CONFIG_PREEMPT_RT))
		return false;
	if (!preemptible() || rcu_preempt_depth() || !task_is_running(current))
		return false;
	return ulp_rds_is_io_uring_task();
}

void *ulp_rds_sg_virt(struct scatterlist *sg)
{
	return sg_virt(sg);
}

void ulp_rds_list_pages(struct scatterlist *sg, size_t count,
			struct page **pages, unsigned long *addresses)
{
	for (size_t i = 0; i < count; i++) {
		pages[i] = sg_page(&sg[i]);
		addresses[i] = (unsigned long)page_address(pages[i]);
	}
}

void ulp_rds_get_page(struct page *page)
{
	get_page(page);
}

void ulp_rds_put_page(struct page *page)
{
	put_page(page);
}

void ulp_rds_count(enum ulp_rds_counter counter, u64 amount)
{
	switch (counter) {
	case ULP_RDS_COPIED_TO_USER:
		this_cpu_add(rds_stats.s_copy_to_user, amount);
		break;
	case ULP_RDS_BAD_CHECKSUM:
		this_cpu_add(rds_stats.s_recv_drop_bad_checksum, amount);
		break;
	case ULP_RDS_ACKS_REQUIRED:
		this_cpu_add(rds_stats.s_recv_ack_required, amount);
		break;
	case ULP_RDS_BYTES_WRITTEN:
		this_cpu_add(rds_stats.s_send_rdma_bytes, amount);
		break;
	case ULP_RDS_BYTES_READ:
		this_cpu_add(rds_stats.s_recv_rdma_bytes, amount);
		break;
	}
}

bool ulp_rds_transition(struct rds_connection *conn, int from, int to)
{
	return rds_conn_path_transition(conn->c_path, from, to);
}

int ulp_rds_state(struct rds_connection *conn)
{
	return rds_conn_path_state(conn->c_path);
}

bool ulp_rds_is_loopback(const struct rds_connection *conn)
{
	return conn->c_loopback;
}

void ulp_rds_set_bit(unsigned int bit, unsigned long *word)
{
	set_bit(bit, word);
}

/* The core queues nothing on a connection that it is about to destroy, and neither may we. */
void ulp_rds_queue_work(struct rds_connection *conn, struct delayed_work *work,
			unsigned long delay)
{
	guard(rcu)();
	if (!rds_destroy_pending(conn))
		queue_delayed_work(conn->c_path->cp_wq, work, delay);
}

/*
 * Waits for the rds_send_xmit() that holds RDS_IN_XMIT now, but not for a later one. The limit is for a holder that
 * sleeps on its last put of a message, until the caller's workqueue has dropped the link.
 */
void ulp_rds_wait_for_xmit(struct rds_connection *conn)
{
	struct rds_conn_path *path = conn->c_path;
	unsigned long generation = READ_ONCE(path->cp_send_gen);

	wait_event_timeout(path->cp_waitq,
			   !test_bit(RDS_IN_XMIT, &path->cp_flags) ||
				   READ_ONCE(path->cp_send_gen) != generation,
			   HZ / 10);
}

/*
 * The core reports an operation at once only if it asked for notice. One that asked only for errors must have its
 * failure reported now, and must not be reported as dropped after it has succeeded.
 */
void ulp_rds_prepare_report(struct rds_message *message, bool atomic,
			    bool failed)
{
	guard(spinlock_irqsave)(&message->m_rs_lock);
	if (atomic) {
		message->atomic.op_notify |= failed &&
					     message->atomic.op_recverr;
		message->atomic.op_recverr = 0;
	} else {
		message->rdma.op_notify |= failed && message->rdma.op_recverr;
		message->rdma.op_recverr = 0;
	}
}

bool ulp_rds_socket_is_filling(struct rds_message *message)
{
	guard(spinlock_irqsave)(&message->m_rs_lock);
	return message->m_rs && READ_ONCE(message->m_rs->rs_snd_bytes) >=
					rds_sk_sndbuf(message->m_rs) / 2;
}

void *ulp_rds_alloc_incoming(size_t size)
{
	return kmalloc(size, GFP_ATOMIC | __GFP_NOWARN);
}

u64 ulp_rds_clock(void)
{
	return local_clock();
}

/* Returns whether a socket has the message. The caller then still has a reference, and otherwise the only one. */
bool ulp_rds_deliver(struct rds_connection *conn, struct rds_incoming *incoming,
		     u64 now)
{
	rds_inc_init(incoming, conn, &conn->c_faddr);
	incoming->i_rx_lat_trace[RDS_MSG_RX_HDR] = now;
	incoming->i_rx_lat_trace[RDS_MSG_RX_START] = now;
	rds_recv_incoming(conn, &conn->c_faddr, &conn->c_laddr, incoming,
			  GFP_ATOMIC);
	/* Acquire: a reader that has come and gone is then done with it. */
	return atomic_read_acquire(&incoming->i_refcount.refs) > 1;
}

bool ulp_rds_begin_delivery(struct module *owner, bool hold)
{
	if (hold)
		return try_module_get(owner);
	return !owner || module_is_live(owner);
}

/* Returns whether something held it already, as each socket of the transport does. */
bool ulp_rds_hold_module(struct module *owner)
{
	__module_get(owner);
	return !owner || module_refcount(owner) > 1;
}

u64 ulp_rds_last_queued(struct rds_connection *conn)
{
	return READ_ONCE(conn->c_path->cp_next_tx_seq) - 1;
}

/* Any user can ask for a count, and interrupts are off meanwhile. */
#define MAX_WALKED 256

static u64 count_messages(struct list_head *list, bool *has_user_message)
{
	struct rds_message *message, *last;
	u64 count = 0;

	list_for_each_entry(message, list, m_conn_item) {
		if (count == MAX_WALKED) {
			last = list_last_entry(list, struct rds_message,
					       m_conn_item);
			*has_user_message = true;
			return count + 1 +
			       be64_to_cpu(last->m_inc.i_hdr.h_sequence) -
			       be64_to_cpu(message->m_inc.i_hdr.h_sequence);
		}
		if (message->m_inc.i_hdr.h_sport)
			*has_user_message = true;
		count++;
	}
	return count;
}

struct ulp_rds_backlog ulp_rds_backlog(struct rds_connection *conn)
{
	struct rds_conn_path *path = conn->c_path;
	struct ulp_rds_backlog backlog = {};

	guard(spinlock_irqsave)(&path->cp_lock);
	backlog.queued =
		count_messages(&path->cp_send_queue, &backlog.has_user_message);
	backlog.unacked =
		count_messages(&path->cp_retrans, &backlog.has_user_message);
	return backlog;
}

/* Returns whether that has changed the map. */
bool ulp_rds_set_congested(struct rds_connection *conn, u16 port,
			   bool congested)
{
	void *page = (void *)conn->c_lcong
			     ->m_page_addrs[port / RDS_CONG_MAP_PAGE_BITS];
	unsigned int bit = port % RDS_CONG_MAP_PAGE_BITS;

	return congested ? !test_and_set_bit_le(bit, page) :
			   test_and_clear_bit_le(bit, page);
}

/* Has conn send its own map, if that is also the one of changed. */
void ulp_rds_send_map_of(struct rds_connection *conn,
			 const struct rds_connection *changed)
{
	if (conn->c_lcong == changed->c_lcong &&
	    !test_and_set_bit(0, &conn->c_map_queued))
		ulp_rds_queue_work(conn, &conn->c_path->cp_send_w, 0);
}

static bool has_congested_port(const struct rds_cong_map *map)
{
	for (int page = 0; page < RDS_CONG_MAP_PAGES; page++)
		if (memchr_inv((void *)map->m_page_addrs[page], 0, PAGE_SIZE))
			return true;
	return false;
}

/* A sender queues under cp_lock, so either its message is seen here or ulp_rds_check_unloading() sees the state. */
static bool stop_and_take_pongs(struct rds_conn_path *path,
				struct list_head *pongs)
{
	struct rds_message *message;

	guard(spinlock_irqsave)(&path->cp_lock);
	list_for_each_entry(message, &path->cp_send_queue, m_conn_item) {
		/* No socket has port 0. */
		if (message->m_inc.i_hdr.h_sport)
			return false;
	}
	if (!rds_conn_path_transition(path, RDS_CONN_CONNECTING, RDS_CONN_DOWN))
		return false;
	list_splice_init(&path->cp_send_queue, pongs);
	return true;
}

bool ulp_rds_stop_if_unused(struct rds_connection *conn)
{
	struct rds_message *pong, *next;
	LIST_HEAD(pongs);

	if (has_congested_port(conn->c_fcong) ||
	    !stop_and_take_pongs(conn->c_path, &pongs))
		return false;
	list_for_each_entry_safe(pong, next, &pongs, m_conn_item) {
		list_del_init(&pong->m_conn_item);
		clear_bit(RDS_MSG_ON_CONN, &pong->m_flags);
		rds_message_put(pong);
	}
	return true;
}

void ulp_rds_retry_now(struct rds_connection *conn)
{
	struct rds_conn_path *path = conn->c_path;

	/* Not 0: rds_queue_reconnect() reads it again to divide by it. */
	WRITE_ONCE(path->cp_reconnect_jiffies, 1);
	guard(rcu)();
	if (!rds_destroy_pending(conn) && cancel_delayed_work(&path->cp_conn_w))
		queue_delayed_work(path->cp_wq, &path->cp_conn_w, 0);
}

/* Returns the flag. While that is clear, it also connects again a connection that has stopped and has a message. */
bool ulp_rds_check_unloading(struct rds_connection *conn, const u32 *unloading)
{
	struct rds_conn_path *path = conn->c_path;

	if (unlikely(rds_conn_path_down(path)) &&
	    !list_empty(&path->cp_send_queue) &&
	    !hlist_unhashed_lockless(&conn->c_hash_node)) {
		/* Unloading waits for a grace period after it has set the flag. */
		guard(rcu)();
		if (!READ_ONCE(*unloading) &&
		    !test_and_set_bit(RDS_RECONNECT_PENDING, &path->cp_flags))
			queue_delayed_work(path->cp_wq, &path->cp_conn_w, 0);
	}
	return READ_ONCE(*unloading);
}

bool ulp_rds_is_in_first_namespace(struct rds_connection *conn)
{
	return net_eq(rds_conn_net(conn), &init_net);
}

#ifndef CONFIG_MODULE_UNLOAD
#error "CONFIG_MODULE_UNLOAD is needed: without it nothing counts the sockets that use the transport"
#endif

/*
 * Each socket holds the transport's module, as does the loader until the module is live. rmmod finds none, but one can
 * bind while a load is failing. Returns false for built-in code, which has no count.
 */
bool ulp_rds_wait_for_sockets(struct module *owner)
{
	while (owner) {
		int holders = module_refcount(owner);

		/* The loader changes the state before it lets go. */
		smp_rmb();
		if (holders <= (READ_ONCE(owner->state) == MODULE_STATE_COMING))
			return true;
		msleep(100);
	}
	return false;
}

void ulp_rds_trace_cm(const struct rds_connection *conn, const char *event,
		      size_t len, int status)
{
	trace_rds_rdma_cm(conn, event, len, status);
}

void ulp_rds_trace_state(const struct rds_connection *conn, const char *state,
			 size_t len, int status)
{
	trace_rds_rdma_state(conn, state, len, status);
}

void ulp_rds_trace_drop(const struct rds_connection *conn, const char *reason,
			size_t len, int status)
{
	trace_rds_rdma_drop(conn, reason, len, status);
}

void ulp_rds_trace_post(const struct rds_connection *conn, bool send,
			u32 requests)
{
	trace_rds_rdma_post(conn, send, requests);
}

void ulp_rds_trace_completion(const struct rds_connection *conn, bool send,
			      u32 requests)
{
	trace_rds_rdma_completion(conn, send, requests);
}
