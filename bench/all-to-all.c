/* all-to-all BYTES: prints the mean microseconds of an MPI_Alltoall with so much for each rank. */
#include <mpi.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

int main(int argc, char **argv)
{
    int rank, ranks;
    MPI_Init(&argc, &argv);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    MPI_Comm_size(MPI_COMM_WORLD, &ranks);
    int size = atoi(argv[1]), rounds = size > 4096 ? 200 : 10000;
    char *ours = malloc(ranks * size), *theirs = malloc(ranks * size);
    memset(ours, 1 + rank, ranks * size);

    double start = 0;
    for (int round = -rounds / 10; round < rounds; round++) {
        if (!round)
            start = MPI_Wtime();
        MPI_Alltoall(ours, size, MPI_CHAR, theirs, size, MPI_CHAR, MPI_COMM_WORLD);
    }
    double time = (MPI_Wtime() - start) / rounds * 1e6;
    for (int peer = 0; peer < ranks; peer++)
        if (theirs[(peer + 1) * size - 1] != 1 + peer)
            MPI_Abort(MPI_COMM_WORLD, 1);
    if (!rank)
        printf("time=%g\n", time);
    return MPI_Finalize();
}
