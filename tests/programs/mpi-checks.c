/* Point-to-point, collective and one-sided traffic between all ranks, with each result checked. */
#include <assert.h>
#include <mpi.h>
#include <stdio.h>
#include <unistd.h>

#define LONGEST (1 << 18)
#define PIECE (1 << 14)

static int rank, size;
static long out[LONGEST], in[LONGEST];

static long value(int from, int at) { return from * 1000003L + at; }

static void check(const long *got, int count, int from, int first)
{
    for (int at = 0; at < count; at++)
        assert(got[at] == value(from, first + at));
}

static void point_to_point(void)
{
    for (int step = 1; step < size; step++)
        for (int count = 1; count <= LONGEST; count *= 8) {
            int to = (rank + step) % size, from = (rank + size - step) % size;
            MPI_Sendrecv(out, count, MPI_LONG, to, 0, in, count, MPI_LONG, from, 0, MPI_COMM_WORLD,
                         MPI_STATUS_IGNORE);
            check(in, count, from, 0);
        }
}

static void collectives(void)
{
    MPI_Allreduce(out, in, LONGEST, MPI_LONG, MPI_SUM, MPI_COMM_WORLD);
    for (int at = 0; at < LONGEST; at++)
        assert(in[at] == (value(0, at) + value(size - 1, at)) * size / 2);
    MPI_Alltoall(out, PIECE, MPI_LONG, in, PIECE, MPI_LONG, MPI_COMM_WORLD);
    for (int from = 0; from < size; from++)
        check(in + from * PIECE, PIECE, from, rank * PIECE);
    MPI_Bcast(rank ? in : out, LONGEST, MPI_LONG, 0, MPI_COMM_WORLD);
    check(rank ? in : out, LONGEST, 0, 0);
}

/* Each rank's window has a piece for each rank, and then a counter. */
static void one_sided(void)
{
    static long exposed[LONGEST];
    long one = 1, before;
    MPI_Win window;
    MPI_Win_create(exposed, sizeof exposed, sizeof(long), MPI_INFO_NULL, MPI_COMM_WORLD, &window);
    MPI_Win_lock_all(0, window);
    for (int to = 0; to < size; to++) {
        MPI_Put(out, PIECE, MPI_LONG, to, rank * PIECE, PIECE, MPI_LONG, window);
        MPI_Fetch_and_op(&one, &before, MPI_LONG, to, size * PIECE, MPI_SUM, window);
        MPI_Win_flush(to, window);
        assert(before >= 0 && before < size);
    }
    MPI_Barrier(MPI_COMM_WORLD);
    MPI_Get(in, LONGEST, MPI_LONG, (rank + size / 2) % size, 0, LONGEST, MPI_LONG, window);
    MPI_Win_unlock_all(window);
    for (int from = 0; from < size; from++)
        check(in + from * PIECE, PIECE, from, 0);
    assert(in[size * PIECE] == size);
    MPI_Win_free(&window);
}

int main(int argc, char **argv)
{
    char host[256];
    MPI_Init(&argc, &argv);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    MPI_Comm_size(MPI_COMM_WORLD, &size);
    for (int at = 0; at < LONGEST; at++)
        out[at] = value(rank, at);
    point_to_point();
    collectives();
    one_sided();
    assert(!gethostname(host, sizeof host));
    printf("verified on %s\n", host);
    return MPI_Finalize();
}
