/* SPDX-License-Identifier: GPL-2.0 */
/* What the patched rxe and siw call. docs/adapters.md says what a model is. */
#ifndef MODEL_H
#define MODEL_H

#include <linux/io.h>
#include <rdma/ib_verbs.h>

int model_init(void);
void model_exit(void);

/* Takes the place of ib_register_device(). */
int model_register_device(struct ib_device *device, const char *name);

/* The id that the driver's devices have, where its own is `own`. */
enum rdma_driver_id model_driver_id(enum rdma_driver_id own);

/* Whether it poses as another driver. */
bool model_is_vendor(void);
bool model_takes_lowest_mr_index(void);
u8 model_first_key_byte(u8 own);

/*
 * A device with no DMA, on which to pin a program's memory. The drivers reach that by its pages, and the core would
 * refuse to map it through bounce buffers.
 */
struct ib_device *model_user_device(void);

/* The model's bus has no IOMMU and no offset. */
static inline void *model_dma_to_ptr(u64 address)
{
	return phys_to_virt(address);
}

static inline struct page *model_dma_to_page(u64 address)
{
	return pfn_to_page(PHYS_PFN(address));
}

#endif
