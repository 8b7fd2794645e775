/* For leaks.c, which unloads it. */
#include <assert.h>
#include <infiniband/verbs.h>

struct ibv_cq *make_cq(struct ibv_context *context)
{
    struct ibv_cq *cq = ibv_create_cq(context, 7, NULL, NULL, 0);
    assert(cq);
    return cq;
}
