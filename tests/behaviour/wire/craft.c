#include "craft.h"

#include <arpa/inet.h>

static struct sockaddr_in roce_port_of(const char *address)
{
    struct sockaddr_in name = {AF_INET, htons(4791)};
    CHECK_EQ(inet_pton(AF_INET, address, &name.sin_addr), 1);
    return name;
}

struct crafter open_crafter(const struct side *s, const char *address)
{
    struct crafter c = {socket(AF_INET, SOCK_DGRAM, 0), roce_port_of(address),
                        roce_port_of(s->peer_address)};
    /* This makes the IP ID zero, which the ICRC covers. */
    CHECK_EQ(setsockopt(c.socket, IPPROTO_IP, IP_MTU_DISCOVER, &(int){IP_PMTUDISC_DO}, sizeof(int)),
             0);
    CHECK_EQ(bind(c.socket, (struct sockaddr *)&c.from, sizeof c.from), 0);
    return c;
}

void put(struct packet *p, uint64_t value, int size)
{
    while (size--)
        p->bytes[p->size++] = value >> 8 * size;
}

void put_payload(struct packet *p, size_t size, unsigned seed)
{
    fill(p->bytes + p->size, size, seed);
    p->size += size;
}

struct packet start_packet(enum opcode opcode, uint32_t qpn, uint32_t psn)
{
    struct packet p = {{opcode, 0, 0xff, 0xff}, 4};
    put(&p, qpn, 4);
    put(&p, 0x80, 1);
    put(&p, psn, 3);
    return p;
}

struct packet rdma_packet(enum opcode opcode, const struct card *to, uint64_t address,
                          uint32_t claimed, size_t size)
{
    struct packet p = start_packet(opcode, to->qpn, to->psn);
    put(&p, address, 8);
    put(&p, to->rkey, 4);
    put(&p, claimed, 4);
    put_payload(&p, size, size);
    return p;
}

struct packet datagram(const struct card *to, uint32_t qkey, size_t size)
{
    const uint32_t source_qpn = 0x123;
    struct packet p = start_packet(UD_SEND_ONLY, to->qpn, 0);
    put(&p, qkey, 4);
    put(&p, source_qpn, 4);
    put_payload(&p, size, size);
    return p;
}

static uint32_t add_to_crc(uint32_t crc, const struct packet *p)
{
    for (size_t i = 0; i < p->size; i++) {
        crc ^= p->bytes[i];
        for (int bit = 0; bit < 8; bit++)
            crc = crc >> 1 ^ (crc & 1 ? 0xedb88320 : 0);
    }
    return crc;
}

struct packet sealed(const struct crafter *c, struct packet p)
{
    /* The IP and UDP headers, with ones in each field that a router may change. */
    const size_t udp_length = 8 + p.size + ICRC_SIZE;
    struct packet outer = {0}, inner = p;
    put(&outer, UINT64_MAX, 8);
    put(&outer, 0x45ff, 2);
    put(&outer, 20 + udp_length, 2);
    put(&outer, 0x00004000ff11ffff, 8);
    put(&outer, ntohl(c->from.sin_addr.s_addr), 4);
    put(&outer, ntohl(c->to.sin_addr.s_addr), 4);
    put(&outer, ntohs(c->from.sin_port), 2);
    put(&outer, ntohs(c->to.sin_port), 2);
    put(&outer, udp_length, 2);
    put(&outer, 0xffff, 2);
    inner.bytes[4] = 0xff;
    put(&p, __builtin_bswap32(~add_to_crc(add_to_crc(~0u, &outer), &inner)), ICRC_SIZE);
    return p;
}

void send_raw(const struct crafter *c, struct packet p)
{
    CHECK_EQ(sendto(c->socket, p.bytes, p.size, 0, (struct sockaddr *)&c->to, sizeof c->to),
             p.size);
}

void send_sealed(const struct crafter *c, struct packet p) { send_raw(c, sealed(c, p)); }

struct packet next_packet(const struct crafter *c)
{
    struct packet p;
    CHECK(readable_within(c->socket, PATIENCE_MS));
    ssize_t size = recv(c->socket, p.bytes, sizeof p.bytes, 0);
    CHECK(size >= BTH_SIZE + ICRC_SIZE);
    p.size = size;
    return p;
}

static uint32_t get24(const uint8_t *bytes) { return bytes[0] << 16 | bytes[1] << 8 | bytes[2]; }

uint32_t destination_of(const struct packet *p) { return get24(p->bytes + 5); }

void check_answer(struct packet p, enum syndrome syndrome, uint32_t psn)
{
    CHECK_EQ(p.bytes[0], RC_ACKNOWLEDGE);
    /* An ACK's low bits are credits. */
    CHECK_EQ(p.bytes[BTH_SIZE] & (syndrome == ACK ? 0xe0 : 0xff), syndrome);
    CHECK_EQ(get24(p.bytes + 9), psn);
}
