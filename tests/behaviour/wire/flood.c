/* Floods from another host: memory stays bounded, and an established connection goes on. */
#include "cm.h"
#include "craft.h"
#include "outside.h"

#include <arpa/inet.h>
#include <stdio.h>
#include <stdlib.h>

#define SERVICE_PORT 7179
#define WAVE 30000
/* The test gives the requester's host this address too. */
#define STRANGER "10.99.0.3"

static void put_zeros(struct packet *p, size_t count) { p->size += count; }

static void put_gid(struct packet *p, const struct sockaddr_in *address, uint16_t mapped)
{
    put_zeros(p, 10);
    put(p, mapped, 2);
    put(p, ntohl(address->sin_addr.s_addr), 4);
}

static struct packet connection_request(const struct crafter *c, uint32_t id, uint16_t port)
{
    struct packet p = datagram(&(struct card){.qpn = 1}, 0x80010000, 0);
    p.size -= 4;
    put(&p, 1, 4);
    size_t end = p.size + 256;
    put(&p, 0x01070203ul << 32, 8); /* a CM message */
    put(&p, id, 8);
    put(&p, 0x0010ul << 48, 8); /* REQ */
    put(&p, (uint64_t)id << 32, 8);
    put(&p, 0x01060000 | port, 8);
    put(&p, 1, 8); /* the GUID */
    put_zeros(&p, 8);
    put(&p, id << 8, 4); /* the QPN */
    put_zeros(&p, 12);
    put(&p, 0xffff30f0, 4); /* the P_Key, MTU and retries */
    put(&p, 0xffffffff, 4);
    put_gid(&p, &c->from, 0xffff);
    put_gid(&p, &c->to, 0xffff);
    put_zeros(&p, 8 + 44);
    put(&p, 0x00401234, 4); /* IPv4, and a source port */
    put_gid(&p, &c->from, 0);
    put_gid(&p, &c->to, 0);
    p.size = end;
    return p;
}

static void flood(const struct crafter *c, uint32_t qpn, int first)
{
    for (int i = first; i < first + WAVE; i++) {
        /* Half go to the listener, and half to a port that has none. */
        send_sealed(c, connection_request(c, i, SERVICE_PORT + i % 2));
        struct packet bad = start_packet(random(), i % 2 ? qpn : qpn ^ (random() & 0xff), random());
        put_payload(&bad, 4 * (random() % 64), i);
        (i % 3 ? send_sealed : send_raw)(c, bad);
        if (i % 100 == 0)
            sleep_ms(1);
    }
}

/* Of this process and of this host's broker, in KiB. */
static long memory_in_use(void)
{
    return atol(
        shell("for p in $PPID $(pgrep --ns $PPID --nslist net -f 'softverbs [b]roker$'); do "
              "cat /proc/$p/status; done | awk '/^RssAnon/ {n++; s += $2} "
              "END {print s; exit n != 2}'"));
}

CASE(of_requests_and_bad_packets, PROCESSES)
{
    struct rdma_event_channel *channel = NULL;
    struct rdma_cm_id *listener = NULL;
    struct crafter c = {0};
    struct end *e = NULL;
    uint32_t qpn = 0;
    if (s->responder) {
        listener = new_id(channel = open_channel(s), RDMA_PS_TCP);
        CHECK_EQ(rdma_bind_addr(listener, ADDRESS(s->address, SERVICE_PORT)), 0);
        CHECK_EQ(rdma_listen(listener, 0), 0);
        /* Under --link udp its packets share the socket that is flooded. */
        struct side *alone = malloc(sizeof *alone);
        *alone = (struct side){true, true, ALONE, .gid_index = s->gid_index};
        e = connect_ends(alone, OPTIONS());
        qpn = e->qp->qp_num;
    } else {
        c = open_crafter(s, STRANGER);
    }
    trade(s, &qpn, &qpn, sizeof qpn);
    long used[3];
    for (size_t wave = 0; wave < COUNT(used); wave++) {
        if (s->requester)
            flood(&c, qpn, 1 + wave * WAVE);
        while (s->responder && !readable_within(s->socket, 1))
            check_traffic(e);
        meet(s);
        if (s->responder)
            used[wave] = memory_in_use();
        meet(s);
    }
    if (s->requester)
        return;
    dprintf(1, "KiB in use: %ld %ld %ld\n", used[0], used[1], used[2]);
    /* Keeping even 32 bytes for each request would take twice this. */
    CHECK(used[2] < used[0] + 1024);
    check_traffic(e);
    /* They were real requests. */
    struct rdma_cm_event *event = TAKE_CM(channel, CONNECT_REQUEST, 0);
    struct rdma_cm_id *first = event->id;
    CHECK_EQ(rdma_ack_cm_event(event), 0);
    destroy_id(&first);
    destroy_id(&listener);
}
