/* Nanoseconds for one MPI_Sendrecv of a rank with itself: the best of many short rounds. */
#include <mpi.h>
#include <stdio.h>

#define CALLS 20000

static double cost_ns(MPI_Comm comm) {
    double out = 0, in, best = 1e9;
    for (int round = 0; round < 200; round++) {
        double started = MPI_Wtime();
        for (int call = 0; call < CALLS; call++)
            MPI_Sendrecv(&out, 1, MPI_DOUBLE, 0, 0, &in, 1, MPI_DOUBLE, 0, 0, comm,
                         MPI_STATUS_IGNORE);
        double ns = (MPI_Wtime() - started) * 1e9 / CALLS;
        best = ns < best ? ns : best;
    }
    return best;
}

int main(int argc, char **argv) {
    MPI_Comm split;
    MPI_Init(&argc, &argv);
    MPI_Comm_split(MPI_COMM_WORLD, 0, 0, &split);
    printf("%f %f\n", cost_ns(MPI_COMM_WORLD), cost_ns(split));
    return MPI_Finalize();
}
