/* Loads the library that is named. A thread that has never called it then frees registered memory.
 */
#include <assert.h>
#include <dlfcn.h>
#include <infiniband/verbs.h>
#include <pthread.h>
#include <stdlib.h>

#define CALL(name, ...) ((__typeof__(name) *)dlsym(library, #name))(__VA_ARGS__)

/* Pieces of the thread's heap, which `free` shrinks with the heap locked. */
enum { PIECES = 32, SIZE = 64 << 10 };
static char *pieces[PIECES];
static pthread_barrier_t turn;

static void *allocate_and_free(void *unused)
{
    for (int i = 0; i < PIECES; i++)
        pieces[i] = malloc(SIZE);
    pthread_barrier_wait(&turn);
    pthread_barrier_wait(&turn);
    for (int i = PIECES; i--;)
        free(pieces[i]);
    return unused;
}

int main(int argc, char **argv)
{
    pthread_t thread;
    pthread_barrier_init(&turn, NULL, 2);
    assert(!pthread_create(&thread, NULL, allocate_and_free, NULL));
    pthread_barrier_wait(&turn);
    void *library = dlopen(argv[1], RTLD_NOW);
    assert(library);
    struct ibv_context *context = CALL(ibv_open_device, *CALL(ibv_get_device_list, NULL));
    assert(CALL(ibv_reg_mr, CALL(ibv_alloc_pd, context), pieces[PIECES / 2], SIZE, 0));
    pthread_barrier_wait(&turn);
    return pthread_join(thread, NULL);
}
