// SPDX-License-Identifier: GPL-2.0
/* QPs: what may be created and posted, and how deep the queues are. */

#include <linux/module.h>

#include "adapter.h"

/*
 * So many REG_MRs are refused in silence, after the adapter's rules have seen them. Those of a page or less are not,
 * since an iWARP QP needs one of its own to connect.
 */
static unsigned int refuse_reg_mrs;
module_param(refuse_reg_mrs, uint, 0644);

/* Let a test see which workarounds a protocol uses. */
static unsigned int reads, empty_writes, fenced_sends;
module_param(reads, uint, 0444);
module_param(empty_writes, uint, 0444);
module_param(fenced_sends, uint, 0444);

/* `lock` is held, and the queue has room. */
static void occupy(struct work_queue *queue, u64 wr_id)
{
	queue->wr_ids[(queue->oldest + queue->used++) % queue->depth] = wr_id;
}

/* A WC frees the entry of its WR, and those before it. `lock` is held. */
void retire_through(struct work_queue *queue, u64 wr_id)
{
	for (u32 count = 1; count <= queue->used; count++) {
		if (queue->wr_ids[(queue->oldest + count - 1) % queue->depth] ==
		    wr_id) {
			queue->oldest = (queue->oldest + count) % queue->depth;
			queue->used -= count;
			return;
		}
	}
}

static void start_counting(struct ib_qp *qp, struct ib_cq *cq, u64 *wr_ids,
			   u32 depth)
{
	struct model_cq *model = model_cq(cq);

	guard(spinlock_irqsave)(&model->lock);
	model->qp = qp;
	model->queue = (struct work_queue){ .wr_ids = wr_ids, .depth = depth };
	model->discards_wcs = false;
}

static void stop_counting(struct ib_qp *qp, struct ib_cq *cq)
{
	struct model_cq *model = model_cq(cq);
	u64 *wr_ids = NULL;

	scoped_guard(spinlock_irqsave, &model->lock) {
		if (model->qp == qp) {
			model->qp = NULL;
			wr_ids = model->queue.wr_ids;
		}
	}
	kvfree(wr_ids);
}

static bool has_own_cqs(const struct ib_qp_init_attr *init)
{
	return init->send_cq != init->recv_cq && !init->srq &&
	       !model_cq(init->send_cq)->qp && !model_cq(init->recv_cq)->qp;
}

static int create_counted_qp(struct ib_qp *qp, struct ib_qp_init_attr *init,
			     const struct ib_qp_cap *cap)
{
	u64 *sends = kvcalloc(cap->max_send_wr, sizeof(u64), GFP_KERNEL);
	u64 *receives = kvcalloc(cap->max_recv_wr, sizeof(u64), GFP_KERNEL);
	int error = sends && receives ? base.create_qp(qp, init, NULL) :
					-ENOMEM;

	if (error) {
		kvfree(sends);
		kvfree(receives);
		return error;
	}
	start_counting(qp, init->send_cq, sends, cap->max_send_wr);
	start_counting(qp, init->recv_cq, receives, cap->max_recv_wr);
	return 0;
}

static int create_qp(struct ib_qp *qp, struct ib_qp_init_attr *init,
		     struct ib_udata *udata)
{
	const struct ib_device_attr *attr = &qp->device->attrs;
	struct ib_qp_cap cap = init->cap;
	int error;

	if (udata || init->qp_type != IB_QPT_RC)
		return base.create_qp(qp, init, udata);
	if (cap.max_send_sge > attr->max_send_sge ||
	    cap.max_recv_sge > attr->max_recv_sge ||
	    max(cap.max_send_wr, cap.max_recv_wr) > attr->max_qp_wr)
		return breach(qp->device, -EINVAL,
			      "a QP exceeds the device's limits\n");
	if (!adapter)
		return base.create_qp(qp, init, NULL);
	error = adapter->check_qp(qp->device, &cap);
	if (error)
		return error;
	init->cap = cap;
	error = has_own_cqs(init) ? create_counted_qp(qp, init, &cap) :
				    base.create_qp(qp, init, NULL);
	/* The driver has rounded the sizes up. */
	init->cap = cap;
	return error;
}

static int destroy_qp(struct ib_qp *qp, struct ib_udata *udata)
{
	if (is_modelled(qp)) {
		stop_counting(qp, qp->send_cq);
		stop_counting(qp, qp->recv_cq);
	}
	/* The MAD layer does not wait for a receive handler that will still post to this QP. See docs/driver-bugs.md. */
	if (qp->qp_type == IB_QPT_GSI)
		flush_work(&qp->recv_cq->work);
	return base.destroy_qp(qp, udata);
}

static int modify_qp(struct ib_qp *qp, struct ib_qp_attr *attr, int mask,
		     struct ib_udata *udata)
{
	if (adapter && is_modelled(qp)) {
		if ((mask & IB_QP_AV) &&
		    rdma_ah_get_sl(&attr->ah_attr) > adapter->max_service_level)
			return breach(qp->device, -EINVAL,
				      "a path has too high a service level\n");
		if ((mask & IB_QP_STATE) && attr->qp_state == IB_QPS_ERR)
			note_error(qp);
	}
	return base.modify_qp(qp, attr, mask, udata);
}

static int check_rules(struct ib_qp *qp, const struct ib_send_wr *wr)
{
	const struct ib_device_attr *attr = &qp->device->attrs;
	bool is_read = wr->opcode == IB_WR_RDMA_READ ||
		       wr->opcode == IB_WR_RDMA_READ_WITH_INV;

	if (wr->num_sge > (is_read ? attr->max_sge_rd : attr->max_send_sge))
		return breach(qp->device, -EINVAL, "a send WR has %d SGEs\n",
			      wr->num_sge);
	if (!adapter)
		return 0;
	if (wr->opcode >= 64 || !(adapter->opcodes & BIT_ULL(wr->opcode)))
		return breach(qp->device, -EINVAL, "a WR has the opcode %d\n",
			      wr->opcode);
	return adapter->check_send(qp, wr);
}

static int check_send(struct ib_qp *qp, const struct ib_send_wr *wr)
{
	int error = check_rules(qp, wr);

	if (wr->opcode == IB_WR_RDMA_READ)
		reads++;
	if (wr->opcode == IB_WR_RDMA_WRITE && wr->num_sge &&
	    !wr->sg_list->length)
		empty_writes++;
	if (wr->opcode == IB_WR_SEND && (wr->send_flags & IB_SEND_FENCE))
		fenced_sends++;
	if (!error && wr->opcode == IB_WR_REG_MR && refuse_reg_mrs &&
	    reg_wr(wr)->mr->length > PAGE_SIZE) {
		refuse_reg_mrs--;
		return -EINVAL;
	}
	return error;
}

static int check_recv(struct ib_qp *qp, const struct ib_recv_wr *wr)
{
	if (wr->num_sge > qp->device->attrs.max_recv_sge)
		return breach(qp->device, -EINVAL, "a receive WR has %d SGEs\n",
			      wr->num_sge);
	return 0;
}

/* Posts a chain up to the first WR that the adapter would refuse, as every modelled driver does. */
#define DEFINE_POST(verb, wr_type, cq_field, check)                           \
	static int verb(struct ib_qp *qp, const wr_type *first,               \
			const wr_type **bad_wr)                               \
	{                                                                     \
		struct model_cq *model = model_cq(qp->cq_field);              \
		wr_type *wr = (wr_type *)first, *last_good = NULL;            \
		struct work_queue *queue = &model->queue;                     \
		int refusal = 0, error = 0;                                   \
                                                                              \
		if (!is_modelled(qp))                                         \
			return base.verb(qp, first, bad_wr);                  \
		guard(spinlock_irqsave)(&model->lock);                        \
		for (; wr; last_good = wr, wr = wr->next) {                   \
			refusal = check(qp, wr);                              \
			if (!refusal && model->qp == qp &&                    \
			    queue->used == queue->depth)                      \
				refusal = breach(qp->device, -ENOMEM,         \
						 #verb " on a full queue\n"); \
			if (refusal)                                          \
				break;                                        \
			if (model->qp == qp)                                  \
				occupy(queue, wr->wr_id);                     \
		}                                                             \
		if (last_good) {                                              \
			last_good->next = NULL;                               \
			error = base.verb(qp, first, bad_wr);                 \
			last_good->next = wr;                                 \
		}                                                             \
		if (!error && refusal)                                        \
			*bad_wr = wr;                                         \
		return error ?: refusal;                                      \
	}

DEFINE_POST(post_send, struct ib_send_wr, send_cq, check_send)
DEFINE_POST(post_recv, struct ib_recv_wr, recv_cq, check_recv)

void wrap_qp_verbs(struct ib_device_ops *ops)
{
	ops->create_qp = create_qp;
	ops->destroy_qp = destroy_qp;
	ops->modify_qp = modify_qp;
	ops->post_send = post_send;
	ops->post_recv = post_recv;
}
