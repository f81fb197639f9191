// SPDX-License-Identifier: GPL-2.0

#include <linux/dma-map-ops.h>
#include <linux/module.h>
#include <linux/swiotlb.h>
#include <rdma/ib_cache.h>

#include "verbs_shims.h"

/* Regions that share a page each map all of it, and sync only their own bytes. */
#define LIST_ATTRS DMA_ATTR_DEBUGGING_IGNORE_CACHELINES

/* Each entry comes with a kernel address in page_link. Returns the number of segments, or 0. */
size_t ulp_dma_map_list(struct ib_device *device, struct scatterlist *list,
			size_t count, enum dma_data_direction direction)
{
	for (size_t i = 0; i < count; i++) {
		void *memory = (void *)list[i].page_link;

		list[i].page_link = 0;
		sg_set_buf(&list[i], memory, list[i].length);
	}
	sg_mark_end(&list[count - 1]);
	return ib_dma_map_sg_attrs(device, list, count, direction, LIST_ATTRS);
}
EXPORT_SYMBOL_GPL(ulp_dma_map_list);

void ulp_dma_unmap_list(struct ib_device *device, struct scatterlist *list,
			size_t count, enum dma_data_direction direction,
			bool syncs)
{
	ib_dma_unmap_sg_attrs(device, list, count, direction,
			      LIST_ATTRS |
				      (syncs ? 0 : DMA_ATTR_SKIP_CPU_SYNC));
}
EXPORT_SYMBOL_GPL(ulp_dma_unmap_list);

bool ulp_dma_map(struct ib_device *device, void *memory, size_t len,
		 enum dma_data_direction direction, u64 *address)
{
	*address = ib_dma_map_single(device, memory, len, direction);
	return !ib_dma_mapping_error(device, *address);
}
EXPORT_SYMBOL_GPL(ulp_dma_map);

void ulp_dma_unmap(struct ib_device *device, u64 address, size_t len,
		   enum dma_data_direction direction)
{
	ib_dma_unmap_single(device, address, len, direction);
}
EXPORT_SYMBOL_GPL(ulp_dma_unmap);

void ulp_dma_sync_for_cpu(struct ib_device *device, u64 address, size_t len,
			  enum dma_data_direction direction)
{
	ib_dma_sync_single_for_cpu(device, address, len, direction);
}
EXPORT_SYMBOL_GPL(ulp_dma_sync_for_cpu);

void ulp_dma_sync_for_device(struct ib_device *device, u64 address, size_t len,
			     enum dma_data_direction direction)
{
	ib_dma_sync_single_for_device(device, address, len, direction);
}
EXPORT_SYMBOL_GPL(ulp_dma_sync_for_device);

/* For a mapping from the device that needs no sync. The CPU may be reading the memory. */
void ulp_dma_unmap_unsynced(struct ib_device *device, u64 address, size_t len)
{
	if (!ib_uses_virt_dma(device))
		dma_unmap_single_attrs(device->dma_device, address, len,
				       DMA_FROM_DEVICE, DMA_ATTR_SKIP_CPU_SYNC);
}
EXPORT_SYMBOL_GPL(ulp_dma_unmap_unsynced);

bool ulp_dma_need_sync(struct ib_device *device, u64 address)
{
	return !ib_uses_virt_dma(device) &&
	       dma_need_sync(device->dma_device, address);
}
EXPORT_SYMBOL_GPL(ulp_dma_need_sync);

bool ulp_dma_dev_need_sync(struct ib_device *device)
{
	return !ib_uses_virt_dma(device) &&
	       dma_dev_need_sync(device->dma_device);
}
EXPORT_SYMBOL_GPL(ulp_dma_dev_need_sync);

int ulp_device_node(struct ib_device *device)
{
	return ibdev_to_node(device);
}
EXPORT_SYMBOL_GPL(ulp_device_node);

/* Drivers place their vectors by cpumask_local_spread(), which begins with the CPUs of the device's node. */
unsigned int ulp_near_comp_vectors(struct ib_device *device)
{
	unsigned int all = max(device->num_comp_vectors, 1);
	int node = ibdev_to_node(device);

	if (node == NUMA_NO_NODE)
		return all;
	return min_not_zero(all, cpumask_weight_and(cpumask_of_node(node),
						    cpu_online_mask));
}
EXPORT_SYMBOL_GPL(ulp_near_comp_vectors);

bool ulp_uses_virt_dma(struct ib_device *device)
{
	return ib_uses_virt_dma(device);
}
EXPORT_SYMBOL_GPL(ulp_uses_virt_dma);

/* For a device with DMA. It can turn true with any mapping, if that is the first to be out of the device's reach. */
bool ulp_dma_bounces(struct ib_device *device)
{
	return is_swiotlb_force_bounce(device->dma_device) ||
	       (ulp_dma_is_coherent(device) &&
		dma_dev_need_sync(device->dma_device));
}
EXPORT_SYMBOL_GPL(ulp_dma_bounces);

bool ulp_dma_is_coherent(struct ib_device *device)
{
	return dev_is_dma_coherent(device->dma_device);
}
EXPORT_SYMBOL_GPL(ulp_dma_is_coherent);

/* kCFI hashes the name of the enum, which Rust sees as an integer, so the indirect call is made in C. */
int ulp_req_notify_cq(struct ib_cq *cq, enum ib_cq_notify_flags flags)
{
	return ib_req_notify_cq(cq, flags);
}
EXPORT_SYMBOL_GPL(ulp_req_notify_cq);

u32 ulp_inc_rkey(u32 rkey)
{
	return ib_inc_rkey(rkey);
}
EXPORT_SYMBOL_GPL(ulp_inc_rkey);

void ulp_update_fast_reg_key(struct ib_mr *mr, u8 key)
{
	ib_update_fast_reg_key(mr, key);
}
EXPORT_SYMBOL_GPL(ulp_update_fast_reg_key);

bool ulp_protocol_iwarp(const struct ib_device *device)
{
	return rdma_protocol_iwarp(device, rdma_start_port(device));
}
EXPORT_SYMBOL_GPL(ulp_protocol_iwarp);

bool ulp_cap_read_inv(struct ib_device *device)
{
	return rdma_cap_read_inv(device, rdma_start_port(device));
}
EXPORT_SYMBOL_GPL(ulp_cap_read_inv);

/* Whether the path leads back to the QP's own interface. If that has gone, it may. */
bool ulp_path_is_to_own_mac(const struct ib_qp *qp,
			    const struct rdma_ah_attr *path)
{
	u8 own[ETH_ALEN];

	return rdma_read_gid_l2_fields(qp->av_sgid_attr, NULL, own) ||
	       !memcmp(own, path->roce.dmac, ETH_ALEN);
}
EXPORT_SYMBOL_GPL(ulp_path_is_to_own_mac);

/*
 * In Linux 7.3.8 rxe_disable_task() spins until a worker has run the QP's task. Hundreds of such spinners keep the kernel
 * from starting that worker for minutes, so all but one sleep here instead.
 */
void ulp_reset_rxe_qp(struct ib_qp *qp)
{
	static DEFINE_MUTEX(one_at_a_time);
	struct ib_qp_attr attributes = { .qp_state = IB_QPS_RESET };

	guard(mutex)(&one_at_a_time);
	ib_modify_qp(qp, &attributes, IB_QP_STATE);
}
EXPORT_SYMBOL_GPL(ulp_reset_rxe_qp);

void ulp_synchronize_rcu_tasks(void)
{
	synchronize_rcu_tasks();
}
EXPORT_SYMBOL_GPL(ulp_synchronize_rcu_tasks);
