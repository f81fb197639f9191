# SPDX-License-Identifier: GPL-2.0
# Works here, and as tools/testing/selftests/net/rds_rdma/ of a kernel tree.

TEST_PROGS := run.py
TEST_GEN_FILES := verbs_peer.so
TEST_FILES := cases harness excused.yaml soak.py

CFLAGS += -O2 -Wall -Wextra -Werror

ifneq ($(wildcard ../../lib.mk),)
include ../../lib.mk
else
OUTPUT ?= $(CURDIR)/../build/bin

# Compiling Python in an emulated guest takes seconds.
all: $(OUTPUT)/verbs_peer.so
	python3 -m compileall -q cases harness

run_tests: $(OUTPUT)/verbs_peer.so
	@PATH="$(OUTPUT):$$PATH" ./run.py $(TESTS)

clean:
	$(RM) -r $(OUTPUT)/verbs_peer.so cases/__pycache__ harness/__pycache__

.PHONY: all run_tests clean
endif

$(OUTPUT)/verbs_peer.so: verbs_peer.c
	@mkdir -p $(@D)
	$(CC) $(CFLAGS) -shared -fPIC -o $@ $< -lrdmacm -libverbs
