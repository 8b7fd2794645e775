/* An interface of the case's own, with a device on it. It needs CAP_NET_ADMIN. */
#pragma once

#include "cm.h"
#include "end.h"
#include "outside.h"

#define INTERFACE "case0"
#define CABLE_END "case1"
#define DEVICE "sv_" INTERFACE
#define IP(host) "192.0.2." #host

/* Both sides call this, and then use that device. It has IP(1) at GID index 1. */
void make_interface(struct side *s);
bool is_listed(void);

/* The index of an IPv4 address in the GID table, or -1. */
int index_of(struct ibv_context *context, const char *ip);
/* These return once the table shows the change. The first returns the index. */
int add_address(struct ibv_context *context, const char *ip);
void delete_address(struct ibv_context *context, const char *ip);

/* Waits for an event of port 1, and passes over others. Linux repeats some. */
void await_port_event(struct ibv_context *context, enum ibv_event_type type);
