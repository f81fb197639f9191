// SPDX-License-Identifier: GPL-2.0
/* CQs: where and when their handlers run, and what a WC holds. */

#include <linux/module.h>
#include <linux/random.h>

#include "adapter.h"

#define POISON 0xa5
#define MOST_DELAY_US 2000

enum interrupts { DIRECT, HARD, LATE, REMOTE };
static const char *const interrupts_names[] = { "direct", "hard", "late",
						"remote" };
static enum interrupts interrupts;

static int set_interrupts(const char *text, const struct kernel_param *unused)
{
	int index = sysfs_match_string(interrupts_names, text);

	if (index < 0)
		return index;
	WRITE_ONCE(interrupts, index);
	return 0;
}

static int get_interrupts(char *text, const struct kernel_param *unused)
{
	return sysfs_emit(text, "%s\n", interrupts_names[interrupts]);
}

module_param_call(interrupts, set_interrupts, get_interrupts, NULL, 0644);

/* Holds back late interrupts by so much more. */
static unsigned int extra_delay_us;
module_param(extra_delay_us, uint, 0644);

/* Let a test see that the handlers ran where it asked. */
static unsigned int interrupts_raised, hard_calls, remote_calls;
module_param(interrupts_raised, uint, 0444);
module_param(hard_calls, uint, 0444);
module_param(remote_calls, uint, 0444);

static void call_handler(struct model_cq *model)
{
	hard_calls += !!in_hardirq();
	model->handler(model->cq, model->cq->cq_context);
}

static void on_other_cpu(void *context)
{
	struct model_cq *model = context;

	remote_calls++;
	atomic_xchg(&model->is_remote_call_pending, 0);
	call_handler(model);
}

static enum hrtimer_restart on_timer(struct hrtimer *timer)
{
	struct model_cq *model = container_of(timer, struct model_cq, timer);
	unsigned int other =
		cpumask_any_but(cpu_online_mask, smp_processor_id());

	if (READ_ONCE(interrupts) != REMOTE || other >= nr_cpu_ids)
		call_handler(model);
	else if (!atomic_xchg(&model->is_remote_call_pending, 1))
		smp_call_function_single_async(other, &model->remote_call);
	return HRTIMER_NORESTART;
}

static void raise_interrupt(struct model_cq *model)
{
	u32 delay_us = 0;

	if (READ_ONCE(interrupts) == LATE)
		delay_us = get_random_u32_below(MOST_DELAY_US) +
			   READ_ONCE(extra_delay_us);
	interrupts_raised++;
	hrtimer_start(&model->timer, us_to_ktime(delay_us),
		      HRTIMER_MODE_REL_HARD);
}

static void on_completion(struct ib_cq *cq, void *context)
{
	if (READ_ONCE(interrupts) == DIRECT)
		call_handler(model_cq(cq));
	else
		raise_interrupt(model_cq(cq));
}

/* ib_alloc_cq() sets its handler afterwards, so its CQs keep the driver's interrupts. */
static int create_cq(struct ib_cq *cq, const struct ib_cq_init_attr *attr,
		     struct uverbs_attr_bundle *attrs)
{
	struct model_cq *model = model_cq(cq);

	model->cq = cq;
	spin_lock_init(&model->lock);
	hrtimer_setup(&model->timer, on_timer, CLOCK_MONOTONIC,
		      HRTIMER_MODE_REL_HARD);
	INIT_CSD(&model->remote_call, on_other_cpu, model);
	if (!attrs && cq->comp_handler) {
		model->handler = cq->comp_handler;
		cq->comp_handler = on_completion;
	}
	return base.create_cq(cq, attr, attrs);
}

static int destroy_cq(struct ib_cq *cq, struct ib_udata *udata)
{
	struct model_cq *model = model_cq(cq);
	int error = base.destroy_cq(cq, udata);

	hrtimer_cancel(&model->timer);
	/* A CPU takes its calls in order, so any of ours has then returned. */
	if (READ_ONCE(remote_calls) ||
	    atomic_read(&model->is_remote_call_pending))
		kick_all_cpus_sync();
	return error;
}

void note_error(struct ib_qp *qp)
{
	struct model_cq *cqs[] = { model_cq(qp->send_cq),
				   model_cq(qp->recv_cq) };

	for (int i = 0; i < ARRAY_SIZE(cqs); i++) {
		if (READ_ONCE(cqs[i]->qp) != qp)
			continue;
		WRITE_ONCE(cqs[i]->discards_wcs, adapter->error_discards_wcs);
		WRITE_ONCE(cqs[i]->hidden_until,
			   ktime_add_ms(ktime_get(), adapter->flush_ms));
	}
}

/* The verbs define only these fields for an error. */
static void poison(struct ib_wc *wc)
{
	struct ib_wc real = *wc;

	memset(wc, POISON, sizeof(*wc));
	wc->wr_id = real.wr_id;
	wc->status = real.status;
	wc->vendor_err = real.vendor_err;
	wc->qp = real.qp;
}

static int poll_cq(struct ib_cq *cq, int most, struct ib_wc *wcs)
{
	struct model_cq *model = model_cq(cq);
	ktime_t hidden_until = READ_ONCE(model->hidden_until);
	int count;

	if (!model->handler)
		return base.poll_cq(cq, most, wcs);
	if (hidden_until && ktime_before(ktime_get(), hidden_until))
		return 0;
	count = base.poll_cq(cq, most, wcs);
	guard(spinlock_irqsave)(&model->lock);
	for (struct ib_wc *wc = wcs; wc < wcs + count; wc++) {
		if (model->qp)
			retire_through(&model->queue, wc->wr_id);
		if (wc->status == IB_WC_SUCCESS &&
		    READ_ONCE(model->discards_wcs))
			wc->status = IB_WC_WR_FLUSH_ERR;
		if (wc->status != IB_WC_SUCCESS)
			poison(wc);
	}
	return count;
}

static int req_notify_cq(struct ib_cq *cq, enum ib_cq_notify_flags flags)
{
	struct model_cq *model = model_cq(cq);

	if (!adapter || !adapter->arming_raises_missed || !model->handler)
		return base.req_notify_cq(cq, flags);
	if (base.req_notify_cq(cq, flags | IB_CQ_REPORT_MISSED_EVENTS) > 0)
		raise_interrupt(model);
	return 0;
}

void wrap_cq_verbs(struct ib_device_ops *ops)
{
	ops->size_ib_cq = ALIGN(base.size_ib_cq, __alignof__(struct model_cq)) +
			  sizeof(struct model_cq);
	ops->create_cq = create_cq;
	ops->destroy_cq = destroy_cq;
	ops->poll_cq = poll_cq;
	ops->req_notify_cq = req_notify_cq;
}
