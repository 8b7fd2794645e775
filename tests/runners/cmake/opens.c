/* Opens a device, and closes it unless there is an argument. */
#include <infiniband/verbs.h>

int main(int argc, char **argv)
{
    struct ibv_device **devices = ibv_get_device_list(NULL);
    struct ibv_context *context = ibv_open_device(devices[0]);
    ibv_free_device_list(devices);
    return !context || (argc == 1 && ibv_close_device(context));
}
