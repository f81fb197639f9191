/* SPDX-License-Identifier: GPL-2.0 */
/* Functions for the macros and inline functions that Rust cannot call. */
#ifndef RDMA_ULP_SHIMS_H
#define RDMA_ULP_SHIMS_H

#include <linux/irq_work.h>
#include <linux/percpu_counter.h>
#include <linux/ratelimit.h>
#include <linux/workqueue.h>
#include <rdma/ib_cm.h>
#include <rdma/ib_verbs.h>
#include <rdma/rdma_cm.h>

void ulp_spin_lock_bh(spinlock_t *lock);
void ulp_spin_unlock_bh(spinlock_t *lock);
bool ulp_spin_trylock_bh(spinlock_t *lock);

void ulp_init_work(struct work_struct *work, work_func_t func);
void ulp_init_delayed_work(struct delayed_work *work, work_func_t func,
			   const char *name, struct lock_class_key *key);
struct workqueue_struct *ulp_alloc_workqueue(const char *name);

/* ib_verbs.h has brought in irq_poll.h, which cannot come first. */
struct ulp_softirq {
	struct irq_poll poll;
	struct irq_work interrupt;
};

void ulp_softirq_init(struct ulp_softirq *softirq, int weight,
		      irq_poll_fn *run);
void ulp_softirq_raise(struct ulp_softirq *softirq);
void ulp_softirq_sync(struct ulp_softirq *softirq);
void ulp_wait_until_clear(u32 *word, u32 mask);

u64 ulp_hash(const void *bytes, size_t len, u64 seed);
void *ulp_alloc_chunk(size_t size, bool may_sleep, bool zeroed);
void *ulp_alloc_pool_chunk(size_t size, bool may_sleep, int node);
void ulp_free_pool_chunk(void *chunk, size_t size);

u64 __percpu *ulp_alloc_counters(size_t count);
void ulp_counter_add(u64 __percpu *counter, u64 amount);
u64 ulp_counter_sum(u64 __percpu *counter);

int ulp_percpu_counter_init(struct percpu_counter *counter);
void ulp_percpu_counter_destroy(struct percpu_counter *counter);
void ulp_percpu_counter_add(struct percpu_counter *counter, s64 amount,
			    s32 batch);
s64 ulp_percpu_counter_read(struct percpu_counter *counter);
s64 ulp_percpu_counter_sum(struct percpu_counter *counter);
int ulp_percpu_counter_compare(struct percpu_counter *counter, s64 other,
			       s32 batch);

void ulp_ratelimit_init(struct ratelimit_state *state);
int ulp_ratelimit(struct ratelimit_state *state);

struct ctl_table_header *ulp_register_net_sysctl(struct net *net,
						 const char *path,
						 const struct ctl_table *table,
						 size_t len);
void ulp_unregister_net_sysctl(struct ctl_table_header *header);
unsigned long ulp_total_ram_pages(void);
bool ulp_has_ipv6(void);
bool ulp_interface_has_address(int ifindex, const struct in6_addr *address);

ssize_t ulp_pin_iterator(struct iov_iter *iterator, size_t most,
			 unsigned long *words, size_t room, size_t *offset);
bool ulp_copy_from_iter_atomic(void *to, size_t len, struct iov_iter *from);

struct ulp_debugfs_callbacks {
	int (*show)(const void *entry, struct seq_file *out);
	int (*store)(const void *entry, const char *text, size_t len);
};

struct dentry *ulp_debugfs_create_dir(const char *name);
void ulp_debugfs_create_file(const char *name, umode_t mode,
			     struct dentry *directory,
			     const struct ulp_debugfs_callbacks *entry);
void ulp_debugfs_remove(struct dentry *directory);

bool ulp_module_await_unheld(struct module *module);

#endif
