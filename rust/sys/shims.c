// SPDX-License-Identifier: GPL-2.0

#include <linux/delay.h>
#include <linux/mm.h>
#include <linux/module.h>
#include <linux/net.h>
#include <linux/siphash.h>
#include <linux/uio.h>
#include <linux/wait_bit.h>
#include <net/addrconf.h>

#include "shims.h"

void ulp_spin_lock_bh(spinlock_t *lock)
{
	spin_lock_bh(lock);
}
EXPORT_SYMBOL_GPL(ulp_spin_lock_bh);

void ulp_spin_unlock_bh(spinlock_t *lock)
{
	spin_unlock_bh(lock);
}
EXPORT_SYMBOL_GPL(ulp_spin_unlock_bh);

bool ulp_spin_trylock_bh(spinlock_t *lock)
{
	return spin_trylock_bh(lock);
}
EXPORT_SYMBOL_GPL(ulp_spin_trylock_bh);

void ulp_init_work(struct work_struct *work, work_func_t func)
{
	INIT_WORK(work, func);
}
EXPORT_SYMBOL_GPL(ulp_init_work);

void ulp_init_delayed_work(struct delayed_work *work, work_func_t func,
			   const char *name, struct lock_class_key *key)
{
	INIT_DELAYED_WORK(work, func);
	lockdep_init_map(&work->work.lockdep_map, name, key, 0);
}
EXPORT_SYMBOL_GPL(ulp_init_delayed_work);

struct workqueue_struct *ulp_alloc_workqueue(const char *name)
{
	return alloc_workqueue("%s", WQ_UNBOUND, 0, name);
}
EXPORT_SYMBOL_GPL(ulp_alloc_workqueue);

static void raise_from_interrupt(struct irq_work *work)
{
	irq_poll_sched(
		&container_of(work, struct ulp_softirq, interrupt)->poll);
}

void ulp_softirq_init(struct ulp_softirq *softirq, int weight, irq_poll_fn *run)
{
	irq_poll_init(&softirq->poll, weight, run);
	init_irq_work(&softirq->interrupt, raise_from_interrupt);
}
EXPORT_SYMBOL_GPL(ulp_softirq_init);

/*
 * Software devices complete from a task, where raising a softirq wakes ksoftirqd. An interrupt to this CPU costs less
 * than that task switch.
 */
void ulp_softirq_raise(struct ulp_softirq *softirq)
{
	if (IS_ENABLED(CONFIG_IRQ_WORK) && !in_interrupt() &&
	    arch_irq_work_has_interrupt())
		irq_work_queue(&softirq->interrupt);
	else
		irq_poll_sched(&softirq->poll);
}
EXPORT_SYMBOL_GPL(ulp_softirq_raise);

void ulp_softirq_sync(struct ulp_softirq *softirq)
{
	if (IS_ENABLED(CONFIG_IRQ_WORK))
		irq_work_sync(&softirq->interrupt);
}
EXPORT_SYMBOL_GPL(ulp_softirq_sync);

/* Whoever clears the bits calls wake_up_var(word), after a full barrier. */
void ulp_wait_until_clear(u32 *word, u32 mask)
{
	/* Pairs with the exchange that clears them. */
	wait_var_event(word, !(smp_load_acquire(word) & mask));
}
EXPORT_SYMBOL_GPL(ulp_wait_until_clear);

static gfp_t chunk_flags(size_t size, bool may_sleep)
{
	/*
	 * More contiguous pages only save work, which is not worth reclaim, the reserves or the OOM killer.
	 * A device with one receive SGE cannot do without two.
	 */
	if (size > 2 * PAGE_SIZE)
		return GFP_NOWAIT | __GFP_NOMEMALLOC;
	return (may_sleep ? GFP_KERNEL : GFP_ATOMIC) | __GFP_NOWARN;
}

void *ulp_alloc_chunk(size_t size, bool may_sleep, bool zeroed)
{
	return kmalloc(size, chunk_flags(size, may_sleep) |
				     (zeroed ? __GFP_ZERO : 0));
}
EXPORT_SYMBOL_GPL(ulp_alloc_chunk);

/* Not from a slab of eight pages, which one chunk that outlives a burst would keep allocated. */
void *ulp_alloc_pool_chunk(size_t size, bool may_sleep, int node)
{
	gfp_t flags = chunk_flags(size, may_sleep);
	struct page *page;

	if (size < PAGE_SIZE)
		return kmalloc_node(size, flags, node);
	page = alloc_pages_node(node, flags | __GFP_COMP, get_order(size));
	return page ? page_address(page) : NULL;
}
EXPORT_SYMBOL_GPL(ulp_alloc_pool_chunk);

void ulp_free_pool_chunk(void *chunk, size_t size)
{
	if (size < PAGE_SIZE)
		kfree(chunk);
	else
		free_pages((unsigned long)chunk, get_order(size));
}
EXPORT_SYMBOL_GPL(ulp_free_pool_chunk);

u64 ulp_hash(const void *bytes, size_t len, u64 seed)
{
	const siphash_key_t key = { { seed } };

	return siphash(bytes, len, &key);
}
EXPORT_SYMBOL_GPL(ulp_hash);

u64 __percpu *ulp_alloc_counters(size_t count)
{
	return __alloc_percpu(size_mul(count, sizeof(u64)), sizeof(u64));
}
EXPORT_SYMBOL_GPL(ulp_alloc_counters);

void ulp_counter_add(u64 __percpu *counter, u64 amount)
{
	this_cpu_add(*counter, amount);
}
EXPORT_SYMBOL_GPL(ulp_counter_add);

u64 ulp_counter_sum(u64 __percpu *counter)
{
	u64 sum = 0;
	int cpu;

	for_each_possible_cpu(cpu)
		sum += READ_ONCE(*per_cpu_ptr(counter, cpu));
	return sum;
}
EXPORT_SYMBOL_GPL(ulp_counter_sum);

/* Without CONFIG_SMP, all of percpu_counter is inline. */
int ulp_percpu_counter_init(struct percpu_counter *counter)
{
	return percpu_counter_init(counter, 0, GFP_KERNEL);
}
EXPORT_SYMBOL_GPL(ulp_percpu_counter_init);

void ulp_percpu_counter_destroy(struct percpu_counter *counter)
{
	percpu_counter_destroy(counter);
}
EXPORT_SYMBOL_GPL(ulp_percpu_counter_destroy);

void ulp_percpu_counter_add(struct percpu_counter *counter, s64 amount,
			    s32 batch)
{
	percpu_counter_add_batch(counter, amount, batch);
}
EXPORT_SYMBOL_GPL(ulp_percpu_counter_add);

s64 ulp_percpu_counter_read(struct percpu_counter *counter)
{
	return percpu_counter_read(counter);
}
EXPORT_SYMBOL_GPL(ulp_percpu_counter_read);

s64 ulp_percpu_counter_sum(struct percpu_counter *counter)
{
	return percpu_counter_sum(counter);
}
EXPORT_SYMBOL_GPL(ulp_percpu_counter_sum);

int ulp_percpu_counter_compare(struct percpu_counter *counter, s64 other,
			       s32 batch)
{
	return __percpu_counter_compare(counter, other, batch);
}
EXPORT_SYMBOL_GPL(ulp_percpu_counter_compare);

void ulp_ratelimit_init(struct ratelimit_state *state)
{
	ratelimit_default_init(state);
	/* Keeps ___ratelimit() from printing and clearing the count of suppressed lines. */
	ratelimit_set_flags(state, RATELIMIT_MSG_ON_RELEASE);
}
EXPORT_SYMBOL_GPL(ulp_ratelimit_init);

/* Returns -1 to suppress a line, or else how many were suppressed since the last one. */
int ulp_ratelimit(struct ratelimit_state *state)
{
	if (!__ratelimit(state))
		return -1;
	return ratelimit_state_reset_miss(state) & INT_MAX;
}
EXPORT_SYMBOL_GPL(ulp_ratelimit);

struct ctl_table_header *ulp_register_net_sysctl(struct net *net,
						 const char *path,
						 const struct ctl_table *table,
						 size_t len)
{
	return register_net_sysctl_sz(net, path, table, len);
}
EXPORT_SYMBOL_GPL(ulp_register_net_sysctl);

void ulp_unregister_net_sysctl(struct ctl_table_header *header)
{
	unregister_net_sysctl_table(header);
}
EXPORT_SYMBOL_GPL(ulp_unregister_net_sysctl);

unsigned long ulp_total_ram_pages(void)
{
	return totalram_pages();
}
EXPORT_SYMBOL_GPL(ulp_total_ram_pages);

bool ulp_has_ipv6(void)
{
	return ipv6_mod_enabled();
}
EXPORT_SYMBOL_GPL(ulp_has_ipv6);

bool ulp_interface_has_address(int ifindex, const struct in6_addr *address)
{
#if IS_ENABLED(CONFIG_IPV6)
	struct net_device *device;

	guard(rcu)();
	device = dev_get_by_index_rcu(&init_net, ifindex);
	return device && ipv6_mod_enabled() &&
	       ipv6_chk_addr(&init_net, address, device, 1);
#else
	return false;
#endif
}
EXPORT_SYMBOL_GPL(ulp_interface_has_address);

static_assert(!IS_ENABLED(CONFIG_HIGHMEM),
	      "every page must be in the linear map");

/* Writes each page, of at most `room`, and then each one's address. Returns the bytes, never 0, or an error. */
ssize_t ulp_pin_iterator(struct iov_iter *iterator, size_t most,
			 unsigned long *words, size_t room, size_t *offset)
{
	struct page **pages = (struct page **)words;
	struct iov_iter copy = *iterator;
	size_t count;
	ssize_t len;

	if (!user_backed_iter(iterator))
		return -EINVAL;
	len = iov_iter_extract_pages(&copy, &pages, most, room, 0, offset);
	if (len <= 0)
		return len ?: -EINVAL;
	count = DIV_ROUND_UP(*offset + len, PAGE_SIZE);
	for (size_t i = 0; i < count; i++)
		words[count + i] = (unsigned long)page_address(pages[i]);
	return len;
}
EXPORT_SYMBOL_GPL(ulp_pin_iterator);

/* Copies all or nothing. Other kinds of iterator may sleep for reasons of their own. */
bool ulp_copy_from_iter_atomic(void *to, size_t len, struct iov_iter *from)
{
	bool is_whole;

	if (!user_backed_iter(from))
		return false;
	pagefault_disable();
	is_whole = copy_from_iter_full(to, len, from);
	pagefault_enable();
	return is_whole;
}
EXPORT_SYMBOL_GPL(ulp_copy_from_iter_atomic);

/*
 * Returns whether nothing holds the module, which is NULL if it is built in. While it is loading, only a call that is
 * about to fail or a netlink dump can, so wait for that. It polls because module_put() wakes nobody.
 */
bool ulp_module_await_unheld(struct module *module)
{
#ifdef CONFIG_MODULE_UNLOAD
	for (; module; msleep(10)) {
		/* The loader has one reference, which it puts after changing the state. */
		bool is_unheld = module_refcount(module) <= 1;

		smp_rmb();
		if (READ_ONCE(module->state) != MODULE_STATE_COMING)
			return READ_ONCE(module->state) == MODULE_STATE_GOING;
		if (is_unheld)
			return true;
	}
#endif
	return false;
}
EXPORT_SYMBOL_GPL(ulp_module_await_unheld);
