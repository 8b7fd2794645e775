/* Handles four failures: one well, and the others by a crash, a hang and a leak. */
#include <infiniband/verbs.h>
#include <unistd.h>

int main(void)
{
    struct ibv_device **devices = ibv_get_device_list(NULL);
    if (!devices)
        return 1;
    struct ibv_context *context = ibv_open_device(devices[0]);
    ibv_free_device_list(devices);
    if (context->num_comp_vectors == 0)
        return 1;
    struct ibv_pd *pd = ibv_alloc_pd(context);
    if (!pd)
        pause();
    struct ibv_cq *cq = ibv_create_cq(context, 1, NULL, NULL, 0);
    if (cq) {
        ibv_destroy_cq(cq);
        ibv_dealloc_pd(pd);
    }
    return ibv_close_device(context);
}
