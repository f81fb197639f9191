// SPDX-License-Identifier: GPL-2.0
/*
 * The adapters, by their drivers in Linux 7.3.8. Where firmware decides, the model takes the choice that asks the most
 * of a protocol, and says so. Each model is stricter in one way: a queue has exactly the depth that was asked for.
 */

#include <linux/log2.h>
#include <linux/sizes.h>

#include "adapter.h"

#define OP(name) BIT_ULL(IB_WR_##name)
#define COMMON_OPS                                                       \
	(OP(SEND) | OP(SEND_WITH_INV) | OP(RDMA_WRITE) | OP(RDMA_READ) | \
	 OP(REG_MR))
#define IMMEDIATE_OPS (OP(SEND_WITH_IMM) | OP(RDMA_WRITE_WITH_IMM))
#define ATOMIC_OPS (OP(ATOMIC_CMP_AND_SWP) | OP(ATOMIC_FETCH_AND_ADD))

static u32 inline_len(const struct ib_send_wr *wr)
{
	u32 len = 0;

	for (int i = 0; (wr->send_flags & IB_SEND_INLINE) && i < wr->num_sge;
	     i++)
		len += wr->sg_list[i].length;
	return len;
}

static bool is_read(const struct ib_send_wr *wr)
{
	return wr->opcode == IB_WR_RDMA_READ ||
	       wr->opcode == IB_WR_RDMA_READ_WITH_INV;
}

/* calc_send_wqe() and calc_sq_size(), for firmware with WQEs of up to 512 bytes and 2^15 blocks of 64. */
static int mlx5_check_qp(struct ib_device *device, struct ib_qp_cap *cap)
{
	u32 inline_size = cap->max_inline_data ? 136 + cap->max_inline_data : 0;
	u32 wqe = ALIGN(max(132 + 16 * cap->max_send_sge, inline_size), 64);

	if (wqe > 512)
		return -EINVAL;
	if (roundup_pow_of_two(cap->max_send_wr * wqe) / 64 > 1 << 15)
		return -ENOMEM;
	cap->max_inline_data = wqe - 136;
	return 0;
}

/* set_reg_wr(), for firmware with umr_modify_atomic_disabled. */
static int mlx5_check_send(struct ib_qp *qp, const struct ib_send_wr *wr)
{
	if (wr->opcode == IB_WR_REG_MR &&
	    (reg_wr(wr)->access & IB_ACCESS_REMOTE_ATOMIC))
		return breach(qp->device, -EINVAL, "a REG_MR allows atomics\n");
	return 0;
}

/* bnxt_re_test_qp_limits(), which logs, and bnxt_re_setup_swqe_size(). */
static int bnxt_re_check_qp(struct ib_device *device, struct ib_qp_cap *cap)
{
	if (cap->max_inline_data > 16 * device->attrs.max_send_sge)
		return breach(device, -EINVAL,
			      "a QP exceeds the inline limit\n");
	if (cap->max_inline_data)
		cap->max_inline_data = ALIGN(
			max(16 * cap->max_send_sge, cap->max_inline_data), 32);
	return 0;
}

/* bnxt_re_copy_inline_data() refuses over 96 bytes, and puts the rest where bnxt_qplib_put_inline() does not look. */
static int bnxt_re_check_send(struct ib_qp *qp, const struct ib_send_wr *wr)
{
	if (inline_len(wr) > 96)
		return breach(qp->device, -EINVAL,
			      "over 96 bytes are inline\n");
	if (inline_len(wr))
		return breach(qp->device, -EINVAL,
			      "inline data would be sent as no bytes\n");
	return 0;
}

/* irdma_validate_qp_attrs(). */
static int irdma_check_qp(struct ib_device *device, struct ib_qp_cap *cap)
{
	return cap->max_inline_data > 101 ? -EINVAL : 0;
}

static int irdma_check_send(struct ib_qp *qp, const struct ib_send_wr *wr)
{
	bool is_rdma = is_read(wr) || wr->opcode == IB_WR_RDMA_WRITE;

	/* irdma_uk_rdma_read() and irdma_uk_rdma_write() copy the first SGE whatever their number. */
	if (is_rdma && !wr->num_sge && wr->sg_list && wr->sg_list->length)
		return breach(qp->device, -EINVAL,
			      "a WR with no SGE would use a stale one\n");
	/* irdma_get_mr_access() has no such right. */
	if (wr->opcode == IB_WR_REG_MR)
		((struct ib_reg_wr *)reg_wr(wr))->access &=
			~IB_ACCESS_REMOTE_ATOMIC;
	return 0;
}

/* get_max_inline_data() and update_inline_data() refuse no size, and round it up. */
static int hns_check_qp(struct ib_device *device, struct ib_qp_cap *cap)
{
	if (cap->max_inline_data)
		cap->max_inline_data =
			min(roundup_pow_of_two(max(cap->max_inline_data,
						   16 * cap->max_send_sge)),
			    256UL);
	return 0;
}

static int hns_check_send(struct ib_qp *qp, const struct ib_send_wr *wr)
{
	/* fill_ext_sge_inl_data() rounds the room that it has used down. */
	if (inline_len(wr) > 32 && inline_len(wr) % 16)
		return breach(qp->device, -EINVAL,
			      "the end of inline data would be overwritten\n");
	return 0;
}

/* erdma_qp_validate_cap(). */
static int erdma_check_qp(struct ib_device *device, struct ib_qp_cap *cap)
{
	return cap->max_inline_data > 96 ? -EINVAL : 0;
}

/* erdma_push_one_sqe(). */
static int erdma_check_send(struct ib_qp *qp, const struct ib_send_wr *wr)
{
	if (is_read(wr) && wr->num_sge != 1)
		return breach(qp->device, -EINVAL, "a READ has no SGE\n");
	return 0;
}

/* c4iw_create_qp(). siw takes less than that, and refuses the rest. */
static int cxgb4_check_qp(struct ib_device *device, struct ib_qp_cap *cap)
{
	return cap->max_inline_data > 280 ? -EINVAL : 0;
}

static int cxgb4_check_send(struct ib_qp *qp, const struct ib_send_wr *wr)
{
	/* c4iw_post_send() reads the first SGE of any READ. */
	if (is_read(wr) && !wr->sg_list)
		return breach(qp->device, -EINVAL,
			      "a READ has a null sg_list\n");
	/* __c4iw_poll_cq_one() has no case for the receive of one. */
	if (wr->opcode == IB_WR_SEND && (wr->send_flags & IB_SEND_SOLICITED))
		return breach(qp->device, -EINVAL,
			      "a solicited SEND would fail the peer's poll\n");
	/* build_memreg() swaps the bytes of a list of over 32 pages in place. map_mr_sg() in model.c clears the mark. */
	if (wr->opcode == IB_WR_REG_MR) {
		struct ib_mr *mr = reg_wr(wr)->mr;
		u64 pages = DIV_ROUND_UP(mr->iova % mr->page_size + mr->length,
					 mr->page_size);

		if (mr->need_inval)
			return breach(
				qp->device, -EINVAL,
				"a REG_MR would use a swapped page list\n");
		mr->need_inval = pages > 32;
	}
	return 0;
}

static const struct adapter adapters[] = {
	{
		/* mlx5_ib_query_device(), with values that ConnectX firmware is known for. */
		.name = "mlx5",
		.driver_id = RDMA_DRIVER_MLX5,
		.max_send_sge = 30,
		.max_recv_sge = 32,
		.max_sge_rd = 30,
		.max_qp_wr = 8192,
		.max_fast_reg_page_list_len = 65536,
		.max_rd_atomic = 16,
		.page_size_cap = ~(u64)(SZ_4K - 1),
		.atomic_cap = IB_ATOMIC_HCA,
		/* handle_qpt_rc() refuses atomics all the same. */
		.opcodes = COMMON_OPS | IMMEDIATE_OPS | OP(LOCAL_INV),
		.check_qp = mlx5_check_qp,
		.check_send = mlx5_check_send,
		.max_service_level = 15,
		/* mlx5_ib_arm_cq(). */
		.arming_raises_missed = true,
		/* __mlx5_ib_modify_qp() leaves the flush to the hardware. */
		.flush_ms = 2,
	},
	{
		/* bnxt_re_query_device() and bnxt_qplib_get_dev_attr(), for a P7 whose firmware allows 12 SGEs. */
		.name = "bnxt_re",
		.driver_id = RDMA_DRIVER_BNXT_RE,
		.max_send_sge = 12,
		.max_recv_sge = 12,
		.max_sge_rd = 12,
		.max_qp_wr = 4351,
		.max_fast_reg_page_list_len = 512,
		.max_rd_atomic = 126,
		.page_size_cap = 0x7ffff000,
		.atomic_cap = IB_ATOMIC_GLOB,
		.masked_atomic_cap = IB_ATOMIC_GLOB,
		/* bnxt_re_post_send() has no masked atomics. */
		.opcodes = COMMON_OPS | IMMEDIATE_OPS | ATOMIC_OPS |
			   OP(LOCAL_INV),
		.check_qp = bnxt_re_check_qp,
		.check_send = bnxt_re_check_send,
		.max_service_level = 15,
		/* bnxt_re_modify_qp() and bnxt_qplib_cq_process_res_rc(). */
		.error_discards_wcs = true,
	},
	{
		/* irdma_query_device() and icrdma_init_hw(): an E810 on RoCE, with the atomics of later firmware. */
		.name = "irdma",
		.driver_id = RDMA_DRIVER_IRDMA,
		.max_send_sge = 13,
		.max_recv_sge = 13,
		.max_sge_rd = 13,
		.max_qp_wr = 4063,
		.max_fast_reg_page_list_len = 262144,
		.max_rd_atomic = 127,
		.page_size_cap = SZ_4K | SZ_2M | SZ_1G,
		.atomic_cap = IB_ATOMIC_HCA,
		.masked_atomic_cap = IB_ATOMIC_HCA,
		/* irdma_post_send() has no masked atomics. */
		.opcodes = COMMON_OPS | IMMEDIATE_OPS | ATOMIC_OPS |
			   OP(LOCAL_INV) | OP(RDMA_READ_WITH_INV),
		.check_qp = irdma_check_qp,
		.check_send = irdma_check_send,
		.max_service_level = 15,
		/* irdma_flush_wqes(). */
		.flush_ms = 20,
	},
	{
		/* hns_roce_query_device(): a HIP09. Its firmware may allow more SGEs than rxe has. */
		.name = "hns",
		.driver_id = RDMA_DRIVER_HNS,
		.max_send_sge = 32,
		.max_recv_sge = 32,
		.max_sge_rd = 32,
		.max_qp_wr = 32768,
		.max_fast_reg_page_list_len = 512,
		.max_rd_atomic = 128,
		.page_size_cap = 0xffff000,
		.atomic_cap = IB_ATOMIC_HCA,
		/* set_rc_opcode() has no LOCAL_INV. */
		.opcodes = COMMON_OPS | IMMEDIATE_OPS | ATOMIC_OPS,
		.check_qp = hns_check_qp,
		.check_send = hns_check_send,
		/* check_sl_valid(). */
		.max_service_level = 7,
		/* alloc_mr_key(). */
		.zero_key_byte = true,
		.lowest_mr_index = true,
		/* hns_roce_map_mr_sg(). */
		.map_sleeps = true,
		/* hns_roce_v2_req_notify_cq(). */
		.arming_raises_missed = true,
		/* v2_set_flushed_fields() leaves the flush to the hardware. */
		.flush_ms = 2,
	},
	{
		/* erdma_query_device(), on RoCE. */
		.name = "erdma",
		.driver_id = RDMA_DRIVER_ERDMA,
		.max_send_sge = 6,
		.max_recv_sge = 1,
		.max_sge_rd = 1,
		.max_qp_wr = 8192,
		.max_fast_reg_page_list_len = 512,
		.max_rd_atomic = 128,
		.page_size_cap = 0x7ffff000,
		.atomic_cap = IB_ATOMIC_GLOB,
		/* erdma_push_one_sqe(). */
		.opcodes = COMMON_OPS | IMMEDIATE_OPS | ATOMIC_OPS |
			   OP(LOCAL_INV) | OP(RDMA_READ_WITH_INV),
		.check_qp = erdma_check_qp,
		.check_send = erdma_check_send,
		.max_service_level = 15,
		/* erdma_create_stag(). */
		.zero_key_byte = true,
		/* erdma_flush_worker(). */
		.flush_ms = 4,
	},
	{
		/* c4iw_query_device(), with DSGL. It has 17 send SGEs, and siw only 6. */
		.name = "cxgb4",
		.driver_id = RDMA_DRIVER_CXGB4,
		.max_send_sge = 6,
		.max_recv_sge = 4,
		.max_sge_rd = 1,
		.max_qp_wr = 8189,
		.max_fast_reg_page_list_len = 128,
		/* adap_init0() of the network driver, for firmware that does not say. */
		.max_rd_atomic = 8,
		.page_size_cap = 0xffff000,
		/* c4iw_post_send(). */
		.opcodes = COMMON_OPS | OP(LOCAL_INV) | OP(RDMA_READ_WITH_INV),
		.check_qp = cxgb4_check_qp,
		.check_send = cxgb4_check_send,
	},
};

const struct adapter *adapter_named(const char *name)
{
	for (size_t i = 0; i < ARRAY_SIZE(adapters); i++) {
		if (!strcmp(adapters[i].name, name))
			return &adapters[i];
	}
	return NULL;
}
