/* Loads the library, uses it and unloads it, with a context left open the last time. */
#include <assert.h>
#include <dlfcn.h>
#include <infiniband/verbs.h>
#include <stdlib.h>

#define CALL(name, ...) ((__typeof__(name) *)dlsym(library, #name))(__VA_ARGS__)

int main(int argc, char **argv)
{
    for (int round = 3; round--;) {
        void *library = dlopen(argv[1], RTLD_NOW);
        assert(library);
        struct ibv_device **list = CALL(ibv_get_device_list, NULL);
        struct ibv_context *context = CALL(ibv_open_device, *list);
        assert(context);
        CALL(ibv_free_device_list, list);
        assert(!round || !CALL(ibv_close_device, context));
        assert(!dlclose(library));
    }
    /* This wakes the library's thread. */
    assert(!system("softverbs why"));
}
