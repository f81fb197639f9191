/* SPDX-License-Identifier: GPL-2.0 */
/* Forced into rxe_qp.c for SLOW_RXE=1: two things that can happen to a QP between its reset and its destruction. */
#include <linux/delay.h>
#include <linux/module.h>

#include "rxe.h"

/* Each reset ends in ERR, as it does if the link goes down just then. */
static bool error_after_reset;
module_param(error_after_reset, bool, 0644);

#define rxe_enable_task(task)                                      \
	do {                                                       \
		rxe_enable_task(task);                             \
		if (error_after_reset && (task) == &qp->send_task) \
			rxe_qp_error(qp);                          \
	} while (0)

/* Stands for a long grace period, which begins when the layer gives a QP a multicast peer. */
static bool hold_closed_qps;
static unsigned int qps_held;
static DEFINE_SPINLOCK(held_lock);
module_param(hold_closed_qps, bool, 0644);
module_param(qps_held, uint, 0644);

static void hold_if_closed(const struct rdma_ah_attr *path)
{
	if (!READ_ONCE(hold_closed_qps) || path->grh.dgid.raw[0] != 0xff)
		return;
	spin_lock(&held_lock);
	qps_held++;
	spin_unlock(&held_lock);
	while (READ_ONCE(hold_closed_qps))
		msleep(500);
}

#define rxe_init_av(path, av) (hold_if_closed(path), rxe_init_av(path, av))
