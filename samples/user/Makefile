# SPDX-License-Identifier: GPL-2.0

OUTPUT ?= $(CURDIR)/../../build/bin
CFLAGS += -O2 -Wall -Wextra -Werror
PROGRAMS := $(OUTPUT)/rds_echo $(OUTPUT)/rds_transfer

all: $(PROGRAMS)

$(OUTPUT)/%: %.c rds_sample.h
	@mkdir -p $(@D)
	$(CC) $(CFLAGS) -o $@ $<

clean:
	$(RM) $(PROGRAMS)

.PHONY: all clean
