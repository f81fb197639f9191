/* SPDX-License-Identifier: GPL-2.0 */
/* What the files of the model share. It wraps the driver's verbs, and judges only the kernel's RC QPs. */
#ifndef ADAPTER_H
#define ADAPTER_H

#include <linux/hrtimer.h>
#include <linux/smp.h>

#include "model.h"

/* One adapter, as its driver shows it. adapters.c has the source of each value. */
struct adapter {
	const char *name;
	enum rdma_driver_id driver_id;
	u32 max_send_sge, max_recv_sge, max_sge_rd, max_qp_wr;
	u32 max_fast_reg_page_list_len, max_rd_atomic;
	u64 page_size_cap;
	enum ib_atomic_cap atomic_cap, masked_atomic_cap;
	/* A bit for each opcode that a post takes. */
	u64 opcodes;
	/* Each returns 0, or the driver's error. */
	int (*check_qp)(struct ib_device *device, struct ib_qp_cap *cap);
	int (*check_send)(struct ib_qp *qp, const struct ib_send_wr *wr);
	u8 max_service_level;
	bool zero_key_byte, lowest_mr_index, map_sleeps;
	/* Arming never reports a missed event. The event comes instead. */
	bool arming_raises_missed;
	/* From the move to ERR on, a WC that has not been polled is a flush. */
	bool error_discards_wcs;
	/* How long after the move to ERR the last WCs reach the CQ. */
	unsigned int flush_ms;
};

/* NULL for `generic`, which keeps the driver's own id and limits. */
extern const struct adapter *adapter;
const struct adapter *adapter_named(const char *name);

/* The driver's own verbs. */
extern struct ib_device_ops base;

/* Logs what the adapter would refuse, or would get wrong in silence. The selftests fail on any such line. */
#define breach(device, error, ...)                                    \
	({                                                            \
		ibdev_err_ratelimited(device, "model: " __VA_ARGS__); \
		error;                                                \
	})

/* The WRs of one queue whose WC has not been polled. An adapter frees their entries no earlier. */
struct work_queue {
	u64 *wr_ids;
	u32 depth, oldest, used;
};

/* Follows the driver's CQ in memory. */
struct model_cq {
	struct ib_cq *cq;
	/* Guards `qp` and `queue`. */
	spinlock_t lock;
	/* Only a CQ that serves one queue of one QP keeps count. */
	struct ib_qp *qp;
	struct work_queue queue;
	bool discards_wcs;
	ktime_t hidden_until;

	ib_comp_handler handler;
	struct hrtimer timer;
	call_single_data_t remote_call;
	atomic_t is_remote_call_pending;
};

static inline struct model_cq *model_cq(struct ib_cq *cq)
{
	return (void *)cq +
	       ALIGN(base.size_ib_cq, __alignof__(struct model_cq));
}

static inline bool is_modelled(const struct ib_qp *qp)
{
	return qp->qp_type == IB_QPT_RC && rdma_is_kernel_res(&qp->res);
}

void wrap_cq_verbs(struct ib_device_ops *ops);
void wrap_qp_verbs(struct ib_device_ops *ops);
void wrap_cm_verbs(struct ib_device_ops *ops);
void retire_through(struct work_queue *queue, u64 wr_id);
void note_error(struct ib_qp *qp);
void wait_for_connects(void);

#endif
