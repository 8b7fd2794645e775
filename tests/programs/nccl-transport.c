// Drives the InfiniBand transport of NCCL's own library on host memory, as its proxy thread does.
// That needs no GPU. The transport is not exported, so the caller gives its offset in the library.
//
// usage: nccl-transport LIBRARY OFFSET RANK DEVICE
// Ranks 0 and 1 meet through files in the current folder. Each sends to the other.
#define _GNU_SOURCE
#include <dlfcn.h>
#include <link.h>
#include <sched.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#define CHECK(condition)                                                    \
    do {                                                                    \
        if (!(condition)) {                                                 \
            fprintf(stderr, "line %d: failed: %s\n", __LINE__, #condition); \
            exit(1);                                                        \
        }                                                                   \
    } while (0)
#define CALL(call) CHECK((call) == 0)

enum { HANDLE_LEN = 128, HOST_MEMORY = 1, GROUP = 4, STEP_LEN = 512 << 10 };
// More than the 256 slots through which a receiver offers its buffers.
enum { ROUNDS = 600 };

// The start of ncclNetProperties_v12_t, and room for the rest.
struct properties {
    const char *name, *path;
    uint64_t guid;
    int memory_kinds, is_registration_global, forces_flush, mbps;
    char rest[256];
};

// The layout of ncclNet_v12_t.
static const struct {
    const char *name;
    int (*init)(void **context, uint64_t id, int *traffic_class, void *log, void *profiler);
    int (*count_devices)(int *count);
    int (*describe)(int device, struct properties *);
    int (*listen)(void *context, int device, void *handle, void **listener);
    int (*connect)(void *context, int device, void *handle, void **sender, void **offload);
    int (*accept)(void *listener, void **receiver, void **offload);
    int (*reg)(void *end, void *data, size_t len, int kind, void **region);
    void *reg_dma_buf;
    int (*dereg)(void *end, void *region);
    int (*send)(void *sender, void *data, size_t len, int tag, void *region, void *profile,
                void **request);
    int (*receive)(void *receiver, int count, void **data, size_t *lens, int *tags, void **regions,
                   void **profiles, void **request);
    void *flush;
    int (*test)(void *request, int *is_done, int *lens);
    int (*close_sender)(void *sender);
    int (*close_receiver)(void *receiver);
    int (*close_listener)(void *listener);
    void *others[3];
    int (*finalize)(void *context);
} * net;

struct end {
    void *connection, *region;
    unsigned char (*steps)[STEP_LEN];
};

static void load(const char *library, const char *offset)
{
    struct link_map *map;
    void *loaded = dlopen(library, RTLD_NOW);
    CHECK(loaded);
    CALL(dlinfo(loaded, RTLD_DI_LINKMAP, &map));
    net = (void *)(map->l_addr + strtoull(offset, NULL, 16));
    CHECK(strcmp(net->name, "IB") == 0);
}

static void exchange(const char *subject, int rank, const char *ours, char *theirs)
{
    char draft[64], path[64];
    snprintf(draft, sizeof draft, "%s-%d.draft", subject, rank);
    snprintf(path, sizeof path, "%s-%d", subject, rank);
    FILE *file = fopen(draft, "w");
    CHECK(file && fwrite(ours, HANDLE_LEN, 1, file) == 1 && fclose(file) == 0);
    CALL(rename(draft, path));
    snprintf(path, sizeof path, "%s-%d", subject, !rank);
    while (!(file = fopen(path, "r")))
        usleep(1000);
    CHECK(fread(theirs, HANDLE_LEN, 1, file) == 1 && fclose(file) == 0);
}

static void add_memory(struct end *end)
{
    end->steps = aligned_alloc(4096, GROUP * STEP_LEN);
    CHECK(end->steps);
    CALL(net->reg(end->connection, end->steps, GROUP * STEP_LEN, HOST_MEMORY, &end->region));
}

static int length_of(int round, int tag)
{
    static const int short_lens[] = {0, 4, 100, 4096, 8193};
    return round % 25 == 0 ? STEP_LEN : short_lens[(round + tag) % 5];
}

static unsigned char byte_of(int rank, int round, int tag, int at)
{
    return rank * 101 + round * 31 + tag * 7 + at % 251;
}

// Returns the bytes that have arrived.
static long play_round(int rank, int round, struct end *sender, struct end *receiver)
{
    int count = 1 + round % GROUP, tags[GROUP], arrived[GROUP];
    void *places[GROUP], *regions[GROUP], *profiles[GROUP] = {0}, *requests[GROUP + 1] = {0};
    size_t room[GROUP];
    for (int tag = 0; tag < count; tag++) {
        tags[tag] = tag;
        places[tag] = receiver->steps[tag];
        regions[tag] = receiver->region;
        room[tag] = STEP_LEN;
    }
    CALL(net->receive(receiver->connection, count, places, room, tags, regions, profiles,
                      &requests[count]));
    CHECK(requests[count]);
    for (int tag = 0; tag < count; tag++) {
        for (int at = 0; at < length_of(round, tag); at++)
            sender->steps[tag][at] = byte_of(rank, round, tag, at);
        // There is no request until the peer's offer of a buffer has come.
        for (; !requests[tag]; sched_yield())
            CALL(net->send(sender->connection, sender->steps[tag], length_of(round, tag), tag,
                           sender->region, NULL, &requests[tag]));
    }
    for (int at = 0; at <= count; at++)
        for (int is_done = 0; !is_done; sched_yield())
            CALL(net->test(requests[at], &is_done, arrived));

    long total = 0;
    for (int tag = 0; tag < count; tag++) {
        CHECK(arrived[tag] == length_of(round, tag));
        for (int at = 0; at < arrived[tag]; at++)
            CHECK(receiver->steps[tag][at] == byte_of(!rank, round, tag, at));
        total += arrived[tag];
    }
    return total;
}

int main(int argc, char **argv)
{
    CHECK(argc == 5);
    load(argv[1], argv[2]);
    int rank = atoi(argv[3]), device = atoi(argv[4]), count, traffic_class = -1;
    void *context, *listener, *offload = NULL;
    CALL(net->init(&context, 0, &traffic_class, NULL, NULL));
    CALL(net->count_devices(&count));
    CHECK(device < count);
    struct properties found;
    CALL(net->describe(device, &found));
    CHECK(found.path && found.guid);
    printf("%s has %d Mb/s and memory kinds %d\n", found.name, found.mbps, found.memory_kinds);

    _Alignas(8) char ours[HANDLE_LEN], theirs[HANDLE_LEN];
    CALL(net->listen(context, device, ours, &listener));
    exchange("handle", rank, ours, theirs);
    struct end sender = {0}, receiver = {0};
    for (; !sender.connection || !receiver.connection; sched_yield()) {
        if (!sender.connection)
            CALL(net->connect(context, device, theirs, &sender.connection, &offload));
        if (!receiver.connection)
            CALL(net->accept(listener, &receiver.connection, &offload));
    }
    add_memory(&sender);
    add_memory(&receiver);

    long total = 0;
    for (int round = 0; round < ROUNDS; round++)
        total += play_round(rank, round, &sender, &receiver);
    printf("rank %d has received %ld bytes\n", rank, total);

    exchange("end", rank, ours, theirs);
    CALL(net->dereg(sender.connection, sender.region));
    CALL(net->dereg(receiver.connection, receiver.region));
    CALL(net->close_sender(sender.connection));
    CALL(net->close_receiver(receiver.connection));
    CALL(net->close_listener(listener));
    CALL(net->finalize(context));
    return 0;
}
