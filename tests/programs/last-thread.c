/* Ends by the end of its last thread, with a device open. An exit handler then closes that. */
#include <infiniband/verbs.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

static struct ibv_context *context;

static void close_device(void)
{
    ibv_free_device_list(ibv_get_device_list(NULL));
    printf("closed: %d\n", ibv_close_device(context));
}

static void *open_device(void *unused)
{
    struct ibv_device **list = ibv_get_device_list(NULL);
    context = ibv_open_device(list[0]);
    ibv_free_device_list(list);
    atexit(close_device);
    return NULL;
}

static void *work(void *unused)
{
    usleep(500 * 1000);
    puts("worked");
    return NULL;
}

/* With an argument, a thread other than the main one opens the device. */
int main(int argc, char **argv)
{
    pthread_t thread;
    if (argc == 1)
        open_device(NULL);
    else if (pthread_create(&thread, NULL, open_device, NULL) || pthread_join(thread, NULL))
        return 1;
    pthread_create(&thread, NULL, work, NULL);
    pthread_exit(NULL);
}
