/* SPDX-License-Identifier: GPL-2.0 */
/*
 * Forced into rxe_comp.c and rxe_resp.c for SLOW_RXE=1. Each queues a packet, which gives away its
 * reference to the QP, and then schedules the QP's task. This pauses between the two.
 */
#include <linux/delay.h>
#include <linux/module.h>
#include <linux/random.h>

#include "rxe.h"

extern unsigned int rxe_pause_ms, rxe_pause_one_in;
extern unsigned int rxe_pauses_in_softirq, rxe_pauses_in_task, rxe_qps_gone;

#ifdef DEFINE_PARAMETERS
unsigned int rxe_pause_ms, rxe_pause_one_in = 16;
unsigned int rxe_pauses_in_softirq, rxe_pauses_in_task, rxe_qps_gone;
module_param_named(pause_ms, rxe_pause_ms, uint, 0644);
module_param_named(pause_one_in, rxe_pause_one_in, uint, 0644);
module_param_named(pauses_in_softirq, rxe_pauses_in_softirq, uint, 0644);
module_param_named(pauses_in_task, rxe_pauses_in_task, uint, 0644);
module_param_named(qps_gone, rxe_qps_gone, uint, 0644);
#endif

/* Returns false, and counts, where the plain driver would go on to use a QP that is being destroyed. */
static bool queue_and_pause(struct rxe_qp *qp, struct sk_buff_head *queue,
			    struct sk_buff *skb)
{
	struct rxe_pool *pool = qp->elem.pool;
	unsigned int pause_ms = READ_ONCE(rxe_pause_ms);
	bool is_connected = qp_type(qp) == IB_QPT_RC;
	u32 index = qp->elem.index;

	skb_queue_tail(queue, skb);
	if (!pause_ms || !is_connected ||
	    get_random_u32_below(rxe_pause_one_in))
		return true;
	if (in_task())
		rxe_pauses_in_task++;
	else
		rxe_pauses_in_softirq++;
	mdelay(pause_ms);
	if (xa_load(&pool->xa, index))
		return true;
	rxe_qps_gone++;
	return false;
}

#define skb_queue_tail(queue, skb)                    \
	do {                                          \
		if (!queue_and_pause(qp, queue, skb)) \
			return;                       \
	} while (0)
