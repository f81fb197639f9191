# SPDX-License-Identifier: GPL-2.0
# Works here, and as tools/testing/selftests/net/rds_rdma/ of a kernel tree.

TEST_PROGS := run.py
TEST_GEN_FILES := verbs_peer.so listen_early.so tcp_echo tcp_echo_static tcp_echo_go
TEST_FILES := lib rdma rds sdp excused.yaml soak.py soak_streams.py compare.py ports.py
TEST_INCLUDES := $(addprefix ../lib/py/,consts.py ksft.py utils.py)

CFLAGS += -O2 -Wall -Wextra -Werror

ifneq ($(wildcard ../../lib.mk),)
include ../../lib.mk
else
OUTPUT ?= $(CURDIR)/../build/bin
BUILT := $(addprefix $(OUTPUT)/,$(TEST_GEN_FILES))

# Compiling Python in an emulated guest takes seconds.
all: $(BUILT)
	python3 -m compileall -q lib rdma rds sdp

run_tests: $(BUILT)
	@PATH="$(OUTPUT):$$PATH" ./run.py $(TESTS)

clean:
	$(RM) -r $(BUILT) $(addsuffix /__pycache__,lib rdma rds sdp sdp/like_tcp)

.PHONY: all run_tests clean
endif

$(OUTPUT)/tcp_echo_static: VARIANT := -static
$(OUTPUT)/tcp_echo_go: VARIANT := -DLIKE_GO
$(addprefix $(OUTPUT)/tcp_echo,_static _go) $(OUTPUT)/tcp_echo: tcp_echo.c
	@mkdir -p $(@D)
	$(CC) $(CFLAGS) $(VARIANT) -o $@ $<

$(OUTPUT)/verbs_peer.so: LDLIBS += -lrdmacm -libverbs
$(OUTPUT)/%.so: %.c
	@mkdir -p $(@D)
	$(CC) $(CFLAGS) -shared -fPIC -o $@ $< $(LDLIBS)
