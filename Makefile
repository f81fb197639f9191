# SPDX-License-Identifier: GPL-2.0
# The entry to everything. Kbuild describes the modules; docs/develop.md describes these targets.

define HELP
make demo                two guests exchange checked RDS and SDP traffic
make test [TEST=name]    run the tests, or one; BOOT= and WITHOUT= choose suites
make run CMD='...'       run a command in a guest that is ready for RDS
make shell               the same, interactive
make bench [ROWS=...]    measure RDS beside the C module, and SDP beside its rivals
make profile ROW=name    profile one row of the benchmark
make matrix [CHECKS=..]  the graft, other kernels, the packages and the models (about four hours)
make soak [DURATION=s]   random faults under traffic; TRAFFIC=rds|streams
make fuzz [DURATION=s]   fuzz the parsers of the wire formats
make lint                run every linter
make modules             build the modules for the lab's kernel
make doc                 build the reference of the RDMA layer
make rust-analyzer       write rust-project.json for the kernel crates
make toolchain CMD='...' run a command in the toolchain root
make KDIR=<kernel tree>  build the modules for your own kernel, with no lab
make install | uninstall the modules, rdsctl and sdp-run (KDIR= DESTDIR= PREFIX=)
make deb                 build a DKMS package and a tools package
make graft TREE=<source> copy the project into a kernel source tree
make clean               remove what was built in this checkout

Guests: GUESTS=1|2 MODULE=rust|c|mixed LINK=rxe|siw KERNEL=stock|fast|debug BUILD=production|test
        MTU= CPUS= MEMORY= TIMEOUT= ICOUNT=1 SHARE=dir APPEND= RELAY=1 SEED= SLOW_RXE=1 KERNEL_SRC=dir
        ADAPTER=none|generic|mlx5|bnxt_re|irdma|hns|erdma|cxgb4 DMA=direct|bounce INTERRUPTS=direct|hard|late|remote
        PORTS=1|2
endef
export HELP

# Left alone, make would expand each $ in CMD.
override CMD := $(value CMD)
export CMD
MAKEOVERRIDES :=
unexport MAKEFLAGS MFLAGS MAKELEVEL

LAB_TARGETS := demo test matrix soak run shell bench profile fuzz lint modules doc rust-analyzer toolchain
.PHONY: all help clean host-modules tools install install-modules install-tools uninstall deb graft $(LAB_TARGETS)

ifdef KDIR
all modules: host-modules
LAB_TARGETS := $(filter-out modules,$(LAB_TARGETS))
else
all: help
endif

KDIR ?= /lib/modules/$(shell uname -r)/build
O ?= build/kdir
PREFIX ?= /usr/local
# Not to the lab, where a nested make would take the default KDIR for a user's.
HOST_TARGETS := host-modules install install-modules install-tools uninstall deb
$(foreach name,KDIR O PREFIX DESTDIR,$(eval $(HOST_TARGETS): export $(name) := $$($(name))))

help:
	@echo "$$HELP"

$(LAB_TARGETS):
	@python3 -c "import sys; sys.exit(sys.version_info < (3, 11))" 2>/dev/null || \
		{ echo "lab: Python 3.11 or later is missing: install the package python3" >&2; exit 1; }
	@PYTHONPATH=scripts exec python3 -B -m lab $@

host-modules:
	@scripts/build-modules.sh "$$KDIR" "$$O"

tools:
	@command -v cargo >/dev/null || { echo "cargo is missing: install Rust 1.85 or later" >&2; exit 1; }
	cargo build --locked --release --package rdsctl --package sdp-run --package sdp-preload

# Nothing is installed until everything has been built.
install: host-modules tools
	scripts/packaging/install.sh modules
	scripts/packaging/install.sh tools

install-modules: host-modules
	scripts/packaging/install.sh modules

install-tools: tools
	scripts/packaging/install.sh tools

uninstall:
	scripts/packaging/install.sh uninstall

deb: tools
	scripts/packaging/build-debs.sh build/deb

graft:
	@scripts/graft.sh "$$TREE"

clean:
	rm -rf build target
