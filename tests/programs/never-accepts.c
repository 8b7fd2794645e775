/* Listens on the connection manager's port 7174, and answers no request until its input closes. */
#include <arpa/inet.h>
#include <assert.h>
#include <rdma/rdma_cma.h>
#include <stdio.h>

int main(void)
{
    struct rdma_cm_id *id;
    struct sockaddr_in any = {AF_INET, htons(7174)};
    assert(!rdma_create_id(rdma_create_event_channel(), &id, NULL, RDMA_PS_TCP));
    assert(!rdma_bind_addr(id, (struct sockaddr *)&any) && !rdma_listen(id, 1));
    fputs("ready\n", stderr);
    getchar();
}
