/* RoCEv2 over IPv4 from a plain socket. It shares no code with the library that it checks. */
#pragma once

#include "end.h"

#include <netinet/in.h>

#define BTH_SIZE 12
#define ICRC_SIZE 4

enum opcode {
    RC_SEND_ONLY = 0x04,
    RC_WRITE_FIRST = 0x06,
    RC_WRITE_MIDDLE = 0x07,
    RC_WRITE_ONLY = 0x0a,
    RC_READ_REQUEST = 0x0c,
    RC_READ_RESPONSE_ONLY = 0x10,
    RC_ACKNOWLEDGE = 0x11,
    RC_FETCH_ADD = 0x14,
    UC_WRITE_ONLY = 0x2a,
    UD_SEND_ONLY = 0x64,
    CNP = 0x81,
    XRC_WRITE_FIRST = 0xa6,
    XRC_WRITE_LAST_WITH_IMMEDIATE = 0xa9,
    XRC_ACKNOWLEDGE = 0xb1,
};

enum syndrome { ACK = 0, NAK_SEQUENCE = 0x60, NAK_INVALID_REQUEST, NAK_REMOTE_ACCESS };

struct packet {
    uint8_t bytes[2048];
    size_t size;
};

struct crafter {
    int socket;
    struct sockaddr_in from, to;
};

/* Binds the RoCE port of `address`, to send to the other side. */
struct crafter open_crafter(const struct side *s, const char *address);

/* A base transport header that asks for an acknowledgement. */
struct packet start_packet(enum opcode opcode, uint32_t qpn, uint32_t psn);
/* Appends a big-endian field. */
void put(struct packet *p, uint64_t value, int size);
void put_payload(struct packet *p, size_t size, unsigned seed);
/* With an RDMA header that claims `claimed` bytes at `address`, and `size` bytes of payload. */
struct packet rdma_packet(enum opcode opcode, const struct card *to, uint64_t address,
                          uint32_t claimed, size_t size);
struct packet datagram(const struct card *to, uint32_t qkey, size_t size);

/* Appends the ICRC. */
struct packet sealed(const struct crafter *c, struct packet p);
void send_raw(const struct crafter *c, struct packet p);
void send_sealed(const struct crafter *c, struct packet p);

/* Waits for the next packet. */
struct packet next_packet(const struct crafter *c);
uint32_t destination_of(const struct packet *p);
void check_answer(struct packet p, enum syndrome syndrome, uint32_t psn);
