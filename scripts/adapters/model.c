// SPDX-License-Identifier: GPL-2.0
/* The device: its DMA, its id, its limits and its MRs. */

#include <linux/dma-mapping.h>
#include <linux/module.h>
#include <linux/platform_device.h>

#include "adapter.h"

static char *adapter_name = "generic";
module_param_named(adapter, adapter_name, charp, 0444);

/* Unless 0, each replaces that limit in the devices that are added from then on. */
static unsigned int max_send_sge, max_recv_sge;
static unsigned long long page_size_cap;
module_param(max_send_sge, uint, 0644);
module_param(max_recv_sge, uint, 0644);
module_param(page_size_cap, ullong, 0644);

const struct adapter *adapter;
struct ib_device_ops base;
static struct platform_device *bus_device;

int model_init(void)
{
	const struct platform_device_info info = {
		.name = KBUILD_MODNAME "_model",
		.id = PLATFORM_DEVID_NONE,
		.dma_mask = DMA_BIT_MASK(64),
	};

	adapter = adapter_named(adapter_name);
	if (!adapter && strcmp(adapter_name, "generic"))
		return -EINVAL;
	bus_device = platform_device_register_full(&info);
	if (IS_ERR(bus_device))
		return PTR_ERR(bus_device);
	/* As each real driver does. Only this call lets the DMA API skip syncs that would do nothing. */
	dma_set_mask_and_coherent(&bus_device->dev, DMA_BIT_MASK(64));
	dma_set_max_seg_size(&bus_device->dev, SZ_2G);
	return 0;
}

void model_exit(void)
{
	wait_for_connects();
	platform_device_unregister(bus_device);
}

enum rdma_driver_id model_driver_id(enum rdma_driver_id own)
{
	return adapter ? adapter->driver_id : own;
}

bool model_is_vendor(void)
{
	return adapter;
}

bool model_takes_lowest_mr_index(void)
{
	return adapter && adapter->lowest_mr_index;
}

u8 model_first_key_byte(u8 own)
{
	return adapter && adapter->zero_key_byte ? 0 : own;
}

struct ib_device *model_user_device(void)
{
	static struct ib_device without_dma;

	return &without_dma;
}

static int query_device(struct ib_device *device, struct ib_device_attr *attr,
			struct ib_udata *udata)
{
	int error = base.query_device(device, attr, udata);

	/* The drivers' on-demand paging works only without DMA. */
	attr->kernel_cap_flags &= ~IBK_ON_DEMAND_PAGING;
	memset(&attr->odp_caps, 0, sizeof(attr->odp_caps));
	if (adapter) {
		attr->max_send_sge = adapter->max_send_sge;
		attr->max_recv_sge = adapter->max_recv_sge;
		attr->max_sge_rd = adapter->max_sge_rd;
		attr->max_qp_wr = adapter->max_qp_wr;
		attr->max_fast_reg_page_list_len =
			adapter->max_fast_reg_page_list_len;
		attr->max_qp_rd_atom = adapter->max_rd_atomic;
		attr->max_qp_init_rd_atom = adapter->max_rd_atomic;
		attr->page_size_cap = adapter->page_size_cap;
		attr->atomic_cap = adapter->atomic_cap;
		attr->masked_atomic_cap = adapter->masked_atomic_cap;
	}
	attr->max_send_sge = max_send_sge ?: attr->max_send_sge;
	attr->max_recv_sge = max_recv_sge ?: attr->max_recv_sge;
	attr->page_size_cap = page_size_cap ?: attr->page_size_cap;
	return error;
}

static struct ib_mr *alloc_mr(struct ib_pd *pd, enum ib_mr_type type, u32 pages)
{
	/* rxe itself takes any number, and SMC-R counts on that for its large buffers. */
	if (adapter && pages > pd->device->attrs.max_fast_reg_page_list_len)
		return ERR_PTR(breach(pd->device, -EINVAL,
				      "an MR has %u pages\n", pages));
	return base.alloc_mr(pd, type, pages);
}

static int map_mr_sg(struct ib_mr *mr, struct scatterlist *list, int count,
		     unsigned int *offset)
{
	might_sleep_if(adapter && adapter->map_sleeps);
	/* irdma_sc_mr_fast_register() would take it for another size. */
	if (!(mr->page_size & mr->device->attrs.page_size_cap))
		return breach(mr->device, -EINVAL,
			      "an MR has pages of %u bytes\n", mr->page_size);
	/* The protocols here leave this field alone. cxgb4_check_send() marks an MR with it. */
	mr->need_inval = false;
	return base.map_mr_sg(mr, list, count, offset);
}

int model_register_device(struct ib_device *device, const char *name)
{
	struct ib_device_ops *ops = &device->ops;

	/* All devices of one driver have the same verbs. */
	if (!base.query_device)
		base = *ops;
	ops->driver_id = model_driver_id(ops->driver_id);
	ops->query_device = query_device;
	ops->alloc_mr = alloc_mr;
	ops->map_mr_sg = map_mr_sg;
	wrap_cq_verbs(ops);
	wrap_qp_verbs(ops);
	if (device->node_type == RDMA_NODE_RNIC)
		wrap_cm_verbs(ops);
	return ib_register_device(device, name, &bus_device->dev);
}
