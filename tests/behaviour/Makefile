# Builds the behaviour suite against the system's rdma-core headers: make OUT=folder
OUT ?= ../../target/behaviour
CFLAGS ?= -O1 -g
WARNINGS = -Wall -Wextra -Werror -Wno-override-init -Wno-missing-field-initializers

OBJECTS = $(patsubst %.c,$(OUT)/%.o,$(sort $(wildcard harness/*.c cases/*.c)))

$(OUT)/behaviour: $(OBJECTS)
	$(CC) -pthread -o $@ $^ -libverbs -lrdmacm -ldl

$(OUT)/%.o: %.c $(wildcard harness/*.h cases/*.h)
	@mkdir -p $(@D)
	$(CC) -std=gnu11 -D_GNU_SOURCE -pthread $(WARNINGS) $(CFLAGS) -Iharness -c -o $@ $<
