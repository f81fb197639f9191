# SPDX-License-Identifier: GPL-2.0

ifdef KBUILD_EXTMOD
CONFIG_RDMA_ULP := m
CONFIG_RDS_RDMA_RUST := $(if $(CONFIG_RDS),m)
CONFIG_RDMA_SDP := m
CONFIG_RDMA_ULP_SAMPLES := m
rustflags-$(CONFIG_RDMA_ULP_TEST) += --cfg CONFIG_RDMA_ULP_TEST
rustflags-$(CONFIG_RDMA_ULP_KUNIT_TEST) += --cfg CONFIG_RDMA_ULP_KUNIT_TEST
endif

# #[kunit_tests] expands to nothing unless KUnit is built in, which only tests in vmlinux need.
rustflags-$(CONFIG_RDMA_ULP_KUNIT_TEST) += --cfg 'CONFIG_KUNIT="y"'

# Rust's symbols do not change with a type's layout, and much is inlined across modules. So a hash of the
# source goes into every symbol, and modules of two builds cannot be linked.
release-version := 0.2.0
source-hash := $(shell cd $(src) && find Kbuild rust -name tests -prune -o \( -name '*.rs' -o -name '*.[ch]' -o -name 'Kbuild*' \) \
	! -name '*generated*' -print | LC_ALL=C sort | xargs sha256sum | sha256sum | cut -c -12)
build-id := $(release-version)+$(source-hash)$(if $(CONFIG_RDMA_ULP_TEST),.test)$(if $(CONFIG_RDMA_ULP_KUNIT_TEST),.kunit)
rustflags-y += -Cmetadata=$(build-id)

# What more than one protocol can use is a module of its own, which exports its Rust symbols.
shared-crates := $(addprefix rust/,sys/lib.o portable/lib.o kernel_ext/lib.o rdma/lib.o)

# Built in, modules start in the order of these lines, and this one must be first.
obj-$(CONFIG_RDMA_ULP) += rdma_ulp.o
rdma_ulp-y := $(shared-crates) $(addprefix rust/sys/,shims.o verbs_shims.o cm_shims.o debugfs_shims.o port_shims.o \
	probe_shims.o siw_shims.o memlock_shims.o netlink_shims.o netns_shims.o source_shims.o exports.o version_rdma_ulp.o)

obj-$(CONFIG_RDS_RDMA_RUST) += rds_rdma.o
rds_rdma-y := $(addprefix rust/,rds/sys/lib.o rds/lib.o rds_proto/lib.o rds_rdma/lib.o rds/sys/rds_shims.o \
	sys/version_rds_rdma.o)

obj-$(CONFIG_RDMA_SDP) += sdp.o
sdp-y := $(addprefix rust/,socket/sys/lib.o socket/lib.o sdp_proto/lib.o sdp/lib.o socket/sys/account_shims.o \
	socket/sys/socket_shims.o socket/sys/tcp_policy_shims.o socket/sys/tcp_stream_shims.o socket/sys/tcp_ulp_shims.o \
	sys/version_sdp.o)

obj-$(CONFIG_RDMA_ULP_SAMPLES) += rdma_pingpong.o rdma_readwrite.o rdma_floor.o
rdma_pingpong-y := samples/kernel/pingpong.o
rdma_readwrite-y := samples/kernel/readwrite.o
rdma_floor-y := samples/kernel/floor.o

ccflags-y += -I$(src)/rust/sys -I$(obj)/rust/sys
rustflags-$(CLIPPY:1=y) += -Dwarnings

# $(call crate,NAME,OBJECT,CRATES THAT IT USES)
define crate
crate-object-$(1) := $(2)
RUSTFLAGS_$(2) += --crate-name $(1) --emit=metadata=$(obj)/lib$(1).rmeta -L $(obj) $(addprefix --extern ,$(3))
$(obj)/$(2): $(foreach used,$(3),$(obj)/$(crate-object-$(used)))
endef

$(eval $(call crate,sys,rust/sys/lib.o))
$(eval $(call crate,portable,rust/portable/lib.o))
$(eval $(call crate,kernel_ext,rust/kernel_ext/lib.o,sys portable))
$(eval $(call crate,rdma_ulp,rust/rdma/lib.o,sys portable kernel_ext))
$(eval $(call crate,rds_sys,rust/rds/sys/lib.o,sys))
$(eval $(call crate,rds,rust/rds/lib.o,rds_sys kernel_ext))
$(eval $(call crate,rds_proto,rust/rds_proto/lib.o,portable))
$(eval $(call crate,rds_rdma,rust/rds_rdma/lib.o,portable rds_proto kernel_ext rdma_ulp rds))
$(eval $(call crate,socket_sys,rust/socket/sys/lib.o,sys))
$(eval $(call crate,socket,rust/socket/lib.o,socket_sys kernel_ext))
$(eval $(call crate,sdp_proto,rust/sdp_proto/lib.o,portable))
$(eval $(call crate,sdp,rust/sdp/lib.o,portable sdp_proto kernel_ext rdma_ulp socket))
$(eval $(call crate,rdma_pingpong,samples/kernel/pingpong.o,kernel_ext rdma_ulp))
$(eval $(call crate,rdma_readwrite,samples/kernel/readwrite.o,kernel_ext rdma_ulp))
$(eval $(call crate,rdma_floor,samples/kernel/floor.o,kernel_ext rdma_ulp))

include $(src)/rust/sys/Kbuild.include
include $(src)/rust/rds/sys/Kbuild.include
include $(src)/rust/socket/sys/Kbuild.include
