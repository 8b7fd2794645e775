# Builds the behaviour suite against the system's rdma-core headers: make OUT=folder
OUT ?= ../../target/behaviour
CFLAGS ?= -O1 -g
WARNINGS = -Wall -Wextra -Werror -Wno-override-init -Wno-missing-field-initializers

objects = $(patsubst %.c,$(OUT)/%.o,$(sort $(wildcard harness/*.c $(1)/*.c)))
PROGRAMS = $(OUT)/behaviour $(OUT)/wire-cases $(OUT)/admin-cases $(OUT)/abuse-cases

.PHONY: all
all: $(PROGRAMS)

$(OUT)/behaviour: $(call objects,cases)
$(OUT)/wire-cases: $(call objects,wire)
$(OUT)/admin-cases: $(call objects,admin)
$(OUT)/abuse-cases: $(call objects,abuse)

$(PROGRAMS):
	$(CC) -pthread -o $@ $^ -libverbs -lrdmacm -ldl

$(OUT)/%.o: %.c $(wildcard */*.h)
	@mkdir -p $(@D)
	$(CC) -std=gnu11 -D_GNU_SOURCE -pthread $(WARNINGS) $(CFLAGS) -Iharness -c -o $@ $<
