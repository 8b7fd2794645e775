/* One end of a connection: a device, a QP with its queues, and two registered buffers. */
#pragma once

#include <infiniband/verbs.h>

#include "harness.h"

#define KiB ((size_t)1 << 10)
#define MiB ((size_t)1 << 20)
#define GRH_SIZE 40
#define QKEY 0x11223344
#define MAX_SGE 4
#define REMOTE_ACCESS (IBV_ACCESS_REMOTE_WRITE | IBV_ACCESS_REMOTE_READ | IBV_ACCESS_REMOTE_ATOMIC)
#define FULL_ACCESS (IBV_ACCESS_LOCAL_WRITE | REMOTE_ACCESS)
#define RETRY_FOREVER 7

struct options {
    struct ibv_context *context; /* borrowed; by default the end opens its own */
    enum ibv_qp_type type;
    uint32_t depth; /* of each work queue */
    int cqe;
    size_t size; /* of each buffer */
    bool srq, channel, signal_all;
    uint64_t send_ops; /* makes it an extended QP */
    unsigned qp_access;
    enum ibv_mtu path_mtu;
    uint8_t traffic_class, hop_limit;
    uint8_t timeout, retry_cnt, rnr_retry, min_rnr_timer, max_dest_rd_atomic;
};

/* OPTIONS(.field = value...) changes only those fields. */
#define OPTIONS(...)                              \
    ((struct options){.type = IBV_QPT_RC,         \
                      .depth = 16,                \
                      .cqe = 255,                 \
                      .size = 64 * KiB,           \
                      .qp_access = REMOTE_ACCESS, \
                      .path_mtu = IBV_MTU_1024,   \
                      .hop_limit = 64,            \
                      .timeout = 18,              \
                      .retry_cnt = 6,             \
                      .rnr_retry = RETRY_FOREVER, \
                      .min_rnr_timer = 12,        \
                      .max_dest_rd_atomic = 4,    \
                      __VA_ARGS__})

/* What the other end needs to know. */
struct card {
    union ibv_gid gid;
    uint32_t qpn, psn;
    uint64_t address; /* of `exposed` */
    uint32_t rkey;
};

struct end {
    struct side *side;
    struct options options;
    struct ibv_context *context;
    struct ibv_port_attr port;
    struct ibv_pd *pd;
    struct ibv_comp_channel *channel; /* of both CQs */
    struct ibv_cq *send_cq, *recv_cq;
    struct ibv_srq *srq;
    struct ibv_qp *qp;
    struct ibv_qp_cap cap;
    struct ibv_ah *ah;
    uint8_t *local;   /* what this end's own requests read and write */
    uint8_t *exposed; /* what its receives and the other end's requests do */
    struct ibv_mr *local_mr, *exposed_mr;
    struct card mine, peer;
};

struct ibv_context *open_device(const struct side *s);
uint8_t *map_buffer(size_t size);

/*
 * Makes an end whose QP is in RESET and whose peer is itself. It is destroyed after the case, so a
 * case that destroys one of its objects sets that field to NULL.
 */
struct end *open_end(struct side *s, struct options options);
/* Trades cards, so that the peer is the other side's end. */
void introduce(struct end *e);
/* Both sides call this, and return with their QPs in RTS. */
struct end *connect_ends(struct side *s, struct options options);
struct ibv_qp *create_qp(struct end *e);

/* Valid values for every attribute, and the mask that a step from RESET towards RTS requires. */
struct ibv_qp_attr attributes_for(const struct end *e, enum ibv_qp_state state);
int required_mask(enum ibv_qp_type type, enum ibv_qp_state state);
/* Takes one step. */
void move_to(struct end *e, enum ibv_qp_state state);
/* Takes every step from RESET to `state`. */
void bring_to(struct end *e, enum ibv_qp_state state);
enum ibv_qp_state state_of(struct ibv_qp *qp);

/* Bytes that differ with `seed` and do not repeat at any power of two. */
void fill(uint8_t *buffer, size_t size, unsigned seed);
void check_filled_at(const char *file, int line, const uint8_t *buffer, size_t size, unsigned seed);
#define CHECK_FILLED(...) check_filled_at(__FILE__, __LINE__, __VA_ARGS__)
bool is_zero(const uint8_t *buffer, size_t size);

/* A signaled request from the start of `local` to the start of the peer's `exposed`. */
struct request {
    struct ibv_send_wr wr;
    struct ibv_sge sge[MAX_SGE];
};
struct request request(const struct end *e, enum ibv_wr_opcode opcode, uint64_t id, size_t length);
void aim(struct request *r, uint64_t address, uint32_t rkey);
struct request unsignaled(struct request r);
/* These return what the post did. */
int try_post(struct end *e, struct request r);
int try_receive(struct end *e, uint64_t id, struct ibv_sge *sges, int count);
struct ibv_sge exposed_sge(const struct end *e, size_t offset, size_t length);

#define POST(e, r) CHECK_EQ(try_post(e, r), 0)
#define RECEIVE(e, id, offset, length) \
    CHECK_EQ(try_receive(e, id, (struct ibv_sge[]){exposed_sge(e, offset, length)}, 1), 0)

struct ibv_wc next_completion_at(const char *file, int line, struct ibv_cq *cq);
struct ibv_wc expect_at(const char *file, int line, struct ibv_cq *cq, uint64_t id,
                        enum ibv_wc_status status);
/* Waits for the next completion, and for EXPECT checks its id and status. */
#define NEXT_COMPLETION(cq) next_completion_at(__FILE__, __LINE__, cq)
#define EXPECT(cq, id, status) expect_at(__FILE__, __LINE__, cq, id, IBV_WC_##status)
bool stays_empty(struct ibv_cq *cq);

/* Waits for the next asynchronous event, checks its type and object, and leaves it unacked. */
struct ibv_async_event take_event_at(const char *file, int line, struct ibv_context *context,
                                     enum ibv_event_type type, const void *object);
#define TAKE_EVENT(e, type, object) \
    take_event_at(__FILE__, __LINE__, (e)->context, IBV_EVENT_##type, object)
#define EXPECT_EVENT(e, type, object) \
    ibv_ack_async_event((struct ibv_async_event[]){TAKE_EVENT(e, type, object)})
bool no_event_comes(const struct end *e);

/* Both sides call this: a few requests that succeed, so that a link can set up its shortcuts. */
void warm_up(struct end *e, enum ibv_wr_opcode opcode, size_t length);
/* Both sides call this: one verified SEND, to show that the connection works. */
void check_traffic(struct end *e);
