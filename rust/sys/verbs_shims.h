/* SPDX-License-Identifier: GPL-2.0 */
/* The inline verbs that Rust cannot call. */
#ifndef RDMA_ULP_VERBS_SHIMS_H
#define RDMA_ULP_VERBS_SHIMS_H

#include <rdma/ib_verbs.h>

size_t ulp_dma_map_list(struct ib_device *device, struct scatterlist *list,
			size_t count, enum dma_data_direction direction);
void ulp_dma_unmap_list(struct ib_device *device, struct scatterlist *list,
			size_t count, enum dma_data_direction direction,
			bool syncs);
bool ulp_dma_map(struct ib_device *device, void *memory, size_t len,
		 enum dma_data_direction direction, u64 *address);
void ulp_dma_unmap(struct ib_device *device, u64 address, size_t len,
		   enum dma_data_direction direction);
void ulp_dma_sync_for_cpu(struct ib_device *device, u64 address, size_t len,
			  enum dma_data_direction direction);
void ulp_dma_sync_for_device(struct ib_device *device, u64 address, size_t len,
			     enum dma_data_direction direction);
void ulp_dma_unmap_unsynced(struct ib_device *device, u64 address, size_t len);
bool ulp_dma_need_sync(struct ib_device *device, u64 address);
bool ulp_dma_dev_need_sync(struct ib_device *device);
int ulp_device_node(struct ib_device *device);
unsigned int ulp_near_comp_vectors(struct ib_device *device);
bool ulp_uses_virt_dma(struct ib_device *device);
bool ulp_dma_bounces(struct ib_device *device);
bool ulp_dma_is_coherent(struct ib_device *device);
int ulp_req_notify_cq(struct ib_cq *cq, enum ib_cq_notify_flags flags);
u32 ulp_inc_rkey(u32 rkey);
void ulp_update_fast_reg_key(struct ib_mr *mr, u8 key);
bool ulp_protocol_iwarp(const struct ib_device *device);
bool ulp_cap_read_inv(struct ib_device *device);

/* What the workaround for rxe in rust/rdma/workarounds/rxe_teardown.rs needs. */
void ulp_reset_rxe_qp(struct ib_qp *qp);
bool ulp_path_is_to_own_mac(const struct ib_qp *qp,
			    const struct rdma_ah_attr *path);
void ulp_synchronize_rcu_tasks(void);

#endif
