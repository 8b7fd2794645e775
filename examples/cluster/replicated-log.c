/*
 * A small replicated log. failover.sh takes it through a cut link and a crashed node.
 *
 *   replicated-log follow FILE       keeps a copy in FILE, which the leader reads and writes
 *   replicated-log lead NODE...      appends each line of its input, once most nodes have it
 *   replicated-log show FILE         prints a copy
 */
#include <err.h>
#include <fcntl.h>
#include <pthread.h>
#include <rdma/rdma_verbs.h>
#include <stdbool.h>
#include <stddef.h>
#include <stdio.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#define PORT "7471"
#define MOST_ENTRIES 1000
#define MOST_FOLLOWERS 8

/* An entry counts only once `count` covers it, so a crash cannot leave half of one. */
struct log {
    uint64_t count;
    char entries[MOST_ENTRIES][120];
};

/* What a follower tells the leader as it accepts. */
struct offer {
    uint64_t address;
    uint32_t rkey;
};

static struct rdma_cm_id *make_endpoint(const char *node)
{
    struct rdma_addrinfo hints = {.ai_flags = node ? 0 : RAI_PASSIVE, .ai_port_space = RDMA_PS_TCP};
    struct rdma_addrinfo *found;
    struct ibv_qp_init_attr init = {.cap = {2, 1, 1, 1}, .sq_sig_all = 1};
    struct rdma_cm_id *id;
    if (rdma_getaddrinfo(node, PORT, &hints, &found))
        err(1, "cannot find %s", node);
    bool has_failed = rdma_create_ep(&id, found, NULL, &init);
    rdma_freeaddrinfo(found);
    return has_failed ? NULL : id;
}

static struct log *map_log(const char *path)
{
    int file = open(path, O_RDWR | O_CREAT, 0644);
    if (file < 0 || ftruncate(file, sizeof(struct log)))
        err(1, "%s", path);
    struct log *log = mmap(NULL, sizeof *log, PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
    if (log == MAP_FAILED)
        err(1, "%s", path);
    return log;
}

static void follow(struct log *log)
{
    const int access = IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_REMOTE_READ | IBV_ACCESS_REMOTE_WRITE;
    struct rdma_cm_id *listener = make_endpoint(NULL), *current = NULL, *next;
    struct ibv_mr *mr = NULL;
    if (!listener || rdma_listen(listener, 8))
        err(1, "cannot listen");
    while (!rdma_get_request(listener, &next)) {
        /* A late WRITE of the old connection must not undo one of the new. */
        if (current) {
            rdma_dereg_mr(mr);
            rdma_destroy_ep(current);
        }
        current = next;
        if (!(mr = ibv_reg_mr(current->pd, log, sizeof *log, access)))
            err(1, "ibv_reg_mr");
        struct offer offer = {(uintptr_t)log, mr->rkey};
        /* If this fails, the leader asks again. */
        rdma_accept(current, &(struct rdma_conn_param){&offer, sizeof offer, 1, 1});
    }
    err(1, "rdma_get_request");
}

/* The leader has a thread for each follower, so that a silent one holds up no other. */
static struct log leaders;
static struct follower {
    const char *node;
    pthread_t thread;
    uint64_t count;
} followers[MOST_FOLLOWERS];
static bool has_ended;
static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static pthread_cond_t changed = PTHREAD_COND_INITIALIZER;

static bool succeeds(struct rdma_cm_id *id, int posted)
{
    struct ibv_wc wc;
    return !posted && rdma_get_send_comp(id, &wc) == 1 && wc.status == IBV_WC_SUCCESS;
}

/* Notes that a follower has `count` entries, and waits. Returns false if no more will come. */
static bool await_entry(struct follower *follower, uint64_t count)
{
    pthread_mutex_lock(&lock);
    follower->count = count;
    pthread_cond_broadcast(&changed);
    while (leaders.count <= count && !has_ended)
        pthread_cond_wait(&changed, &lock);
    bool has_entry = leaders.count > count;
    pthread_mutex_unlock(&lock);
    return has_entry;
}

/* Goes on from where the follower's copy ends. Returns whether it has got all. */
static bool replicate(struct follower *follower, struct rdma_cm_id *id, struct offer to)
{
    const size_t size = sizeof *leaders.entries;
    uint64_t count, entries_at = to.address + offsetof(struct log, entries);
    struct ibv_mr *count_mr = rdma_reg_msgs(id, &count, sizeof count);
    struct ibv_mr *log_mr = rdma_reg_msgs(id, leaders.entries, sizeof leaders.entries);
    if (!count_mr || !log_mr)
        err(1, "rdma_reg_msgs");
    bool works = succeeds(id, rdma_post_read(id, 0, &count, 8, count_mr, 0, to.address, to.rkey));
    while (works && await_entry(follower, count)) {
        char *entry = leaders.entries[count];
        uint64_t place = entries_at + size * count++;
        works = succeeds(id, rdma_post_write(id, 0, entry, size, log_mr, 0, place, to.rkey)) &&
                succeeds(id, rdma_post_write(id, 0, &count, 8, count_mr, 0, to.address, to.rkey));
    }
    rdma_dereg_mr(count_mr);
    rdma_dereg_mr(log_mr);
    return works;
}

static void *serve_follower(void *argument)
{
    struct follower *follower = argument;
    for (bool is_done = false; !is_done; usleep(50000)) {
        struct rdma_cm_id *id = make_endpoint(follower->node);
        if (!id)
            continue;
        if (!rdma_connect(id, NULL)) {
            struct offer offer;
            memcpy(&offer, id->event->param.conn.private_data, sizeof offer);
            if (!(is_done = replicate(follower, id, offer)))
                printf("lost %s\n", follower->node);
        }
        rdma_destroy_ep(id);
    }
    return NULL;
}

/* The leader's own copy counts too. */
static bool is_committed(int others)
{
    int copies = 1;
    for (int i = 0; i < others; i++)
        copies += followers[i].count == leaders.count;
    return 2 * copies > 1 + others;
}

static void lead(char **nodes, int others)
{
    setlinebuf(stdout);
    for (int i = 0; i < others; i++) {
        followers[i].node = nodes[i];
        pthread_create(&followers[i].thread, NULL, serve_follower, &followers[i]);
    }
    while (leaders.count < MOST_ENTRIES &&
           fgets(leaders.entries[leaders.count], sizeof *leaders.entries, stdin)) {
        pthread_mutex_lock(&lock);
        leaders.count++;
        pthread_cond_broadcast(&changed);
        while (!is_committed(others))
            pthread_cond_wait(&changed, &lock);
        pthread_mutex_unlock(&lock);
        printf("committed %s", leaders.entries[leaders.count - 1]);
    }
    pthread_mutex_lock(&lock);
    has_ended = true;
    pthread_cond_broadcast(&changed);
    pthread_mutex_unlock(&lock);
    for (int i = 0; i < others; i++)
        pthread_join(followers[i].thread, NULL);
}

static void show(const struct log *log)
{
    for (uint64_t i = 0; i < log->count; i++)
        fputs(log->entries[i], stdout);
}

int main(int argc, char **argv)
{
    if (argc == 3 && !strcmp(argv[1], "follow"))
        follow(map_log(argv[2]));
    else if (argc == 3 && !strcmp(argv[1], "show"))
        show(map_log(argv[2]));
    else if (argc > 2 && argc <= 2 + MOST_FOLLOWERS && !strcmp(argv[1], "lead"))
        lead(argv + 2, argc - 2);
    else
        errx(2, "usage: replicated-log follow FILE | lead NODE... | show FILE");
    return 0;
}
