#!/bin/bash
# SPDX-License-Identifier: GPL-2.0
# Usage, in the toolchain root: build.sh OUTPUT [MAKE VARIABLE...]
# Builds the kernel's own rxe with pause.h and teardown.h.
set -euo pipefail
rxe=/lab/source/drivers/infiniband/sw/rxe
pause="-I$rxe -include $PWD/scripts/slow-rxe/pause.h"
exec make -s -C /lab/kernel -j"$(nproc)" M=$rxe MO="$1" "${@:2}" CONFIG_DEBUG_INFO= \
	CFLAGS_rxe_comp.o="$pause -DDEFINE_PARAMETERS" CFLAGS_rxe_resp.o="$pause" \
	CFLAGS_rxe_qp.o="-I$rxe -include $PWD/scripts/slow-rxe/teardown.h" modules
