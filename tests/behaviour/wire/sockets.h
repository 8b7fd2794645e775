/* The library's own sockets. */
#pragma once

/* Linux's default net.core.rmem_max and wmem_max. */
#define DEFAULT_BUFFER_LIMIT 212992

/* Gives each UDP socket of this process what it would get under that limit. */
void limit_socket_buffers(int limit);
