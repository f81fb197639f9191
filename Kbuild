# SPDX-License-Identifier: GPL-2.0

ifdef KBUILD_EXTMOD
CONFIG_RDMA_ULP := m
CONFIG_RDS_RDMA_RUST := m
CONFIG_RDMA_SDP := m
CONFIG_RDMA_ULP_SAMPLES := m
rustflags-$(CONFIG_RDMA_ULP_TEST) += --cfg CONFIG_RDMA_ULP_TEST
endif

# What more than one protocol can use is a module of its own, which exports its Rust symbols.
shared-crates := $(addprefix rust/,sys/lib.o wire/lib.o kernel_ext/lib.o rdma/lib.o)

# Built in, modules start in the order of these lines, and this one must be first.
obj-$(CONFIG_RDMA_ULP) += rdma_ulp.o
rdma_ulp-y := $(shared-crates) rust/sys/shims.o rust/sys/exports.o

obj-$(CONFIG_RDS_RDMA_RUST) += rds_rdma.o
rds_rdma-y := rust/rds/lib.o rust/rds_rdma/lib.o rust/sys/rds_shims.o

obj-$(CONFIG_RDMA_SDP) += sdp.o
sdp-y := rust/socket/lib.o rust/sdp/lib.o rust/sys/socket_shims.o

obj-$(CONFIG_RDMA_ULP_SAMPLES) += rdma_pingpong.o rdma_readwrite.o rdma_floor.o
rdma_pingpong-y := samples/kernel/pingpong.o
rdma_readwrite-y := samples/kernel/readwrite.o
rdma_floor-y := samples/kernel/floor.o

ccflags-y += -I$(srctree)/net/rds -I$(src)/rust/sys -I$(obj)/rust/sys
rustflags-$(CLIPPY:1=y) += -Dwarnings

# $(call crate,NAME,OBJECT,CRATES THAT IT USES)
define crate
crate-object-$(1) := $(2)
RUSTFLAGS_$(2) += --crate-name $(1) --emit=metadata=$(obj)/lib$(1).rmeta -L $(obj) $(addprefix --extern ,$(3))
$(obj)/$(2): $(foreach used,$(3),$(obj)/$(crate-object-$(used)))
endef

$(eval $(call crate,sys,rust/sys/lib.o))
$(eval $(call crate,wire,rust/wire/lib.o))
$(eval $(call crate,kernel_ext,rust/kernel_ext/lib.o,sys))
$(eval $(call crate,rdma_ulp,rust/rdma/lib.o,sys wire kernel_ext))
$(eval $(call crate,rds,rust/rds/lib.o,sys kernel_ext))
$(eval $(call crate,rds_rdma,rust/rds_rdma/lib.o,wire kernel_ext rdma_ulp rds))
$(eval $(call crate,socket,rust/socket/lib.o,sys kernel_ext))
$(eval $(call crate,sdp,rust/sdp/lib.o,wire kernel_ext rdma_ulp socket))
$(eval $(call crate,rdma_pingpong,samples/kernel/pingpong.o,kernel_ext rdma_ulp))
$(eval $(call crate,rdma_readwrite,samples/kernel/readwrite.o,kernel_ext rdma_ulp))
$(eval $(call crate,rdma_floor,samples/kernel/floor.o,kernel_ext rdma_ulp))

include $(src)/rust/sys/Kbuild.include
