/* Collectives, for one COUNT type. Included by mpi.c.
 *
 * The algorithm that MPI picks cannot be seen, so each is counted as the one that moves least:
 * round a ring in rank order, or straight to the peer.
 * For p ranks and a count of n bytes, a rank sends:
 *
 *   Allreduce                                  2n(p - 1)/p to the next rank
 *   Allgather, Reduce_scatter                  p - 1 blocks to the next rank
 *   Bcast, Reduce, Scan                        n to the next, on a chain from or to the root
 *   Gather, Scatter, Alltoall, neighbourhood   each block straight to its peer
 */

#if MPI_VERSION >= 4
#define STANDING(name, params, args, counting)                                                     \
    MPI_HOOK(SIZED(name), (LIST params, MPI_Info info, MPI_Request *request),                      \
             (LIST args, info, request), PERSISTENT(counting))
#else
#define STANDING(name, params, args, counting)
#endif

/* The blocking, immediate and persistent form. `model` sees `group`, its `size` and `own` rank. */
#define MODELLED(model)                                                                            \
    (const struct peers *group = members(comm); if (group) {                                       \
        int size = group->size, own = group->own, next = (own + 1) % size;                         \
        (void)next;                                                                                \
        LIST model;                                                                                \
    })
#define FORMS(blocking, immediate, params, args, model)                                            \
    MPI_HOOK(SIZED(blocking), (LIST params, MPI_Comm comm), (LIST args, comm), MODELLED(model))    \
    MPI_HOOK(SIZED(immediate), (LIST params, MPI_Comm comm, MPI_Request *request),                 \
             (LIST args, comm, request), MODELLED(model))                                          \
    STANDING(blocking##_init, (LIST params, MPI_Comm comm), (LIST args, comm), MODELLED(model))

#define IN_PLACE (out == MPI_IN_PLACE)
#define TO(peer, bytes) count_bytes(group, peer, COLLECTIVE, IN_PLACE ? in : out, bytes)
#define TO_OTHERS(bytes)                                                                           \
    for (int peer = 0; peer < size; peer++)                                                        \
        if (peer != own)                                                                           \
    TO(peer, bytes)
#define TO_NEIGHBOURS(bytes)                                                                       \
    int degree, *peers = neighbours(comm, &degree);                                                \
    for (int at = 0; at < degree; at++)                                                            \
        TO(peers[at], bytes);                                                                      \
    free(peers)
#define ALL_BUT(skipped, counts, type)                                                             \
    ({                                                                                             \
        MPI_Count sum = 0;                                                                         \
        for (int peer = 0; peer < size; peer++)                                                    \
            sum += peer == (skipped) ? 0 : (counts)[peer];                                         \
        bytes_of(sum, type);                                                                       \
    })

#define REDUCING const void *out, void *in, COUNT count, MPI_Datatype type, MPI_Op op
#define REDUCING_ARGS out, in, count, type, op
#define OUT const void *out, COUNT count, MPI_Datatype type
#define OUT_ARGS out, count, type
#define OUT_V const void *out, const COUNT counts[], const OFFSET offsets[], MPI_Datatype type
#define OUT_V_ARGS out, counts, offsets, type
#define IN void *in, COUNT in_count, MPI_Datatype in_type
#define IN_ARGS in, in_count, in_type
#define IN_V void *in, const COUNT in_counts[], const OFFSET in_offsets[], MPI_Datatype in_type
#define IN_V_ARGS in, in_counts, in_offsets, in_type
#define BOTH_W(offset)                                                                             \
    const void *out, const COUNT counts[], const offset offsets[], const MPI_Datatype types[],     \
        void *in, const COUNT in_counts[], const offset in_offsets[], const MPI_Datatype in_types[]
#define BOTH_W_ARGS out, counts, offsets, types, in, in_counts, in_offsets, in_types
#define BYTES bytes_of(count, type)
#define IN_BYTES bytes_of(in_count, in_type)

FORMS(Bcast, Ibcast, (void *in, COUNT count, MPI_Datatype type, int root), (in, count, type, root),
      (if (next != root) count_bytes(group, next, COLLECTIVE, in, BYTES)))
FORMS(Reduce, Ireduce, (REDUCING, int root), (REDUCING_ARGS, root),
      (if (own != root) TO(next, BYTES)))
FORMS(Allreduce, Iallreduce, (REDUCING), (REDUCING_ARGS),
      (TO(next, 2 * BYTES * (size - 1) / size)))
FORMS(Scan, Iscan, (REDUCING), (REDUCING_ARGS), (if (next) TO(next, BYTES)))
FORMS(Exscan, Iexscan, (REDUCING), (REDUCING_ARGS), (if (next) TO(next, BYTES)))
FORMS(Reduce_scatter_block, Ireduce_scatter_block, (REDUCING), (REDUCING_ARGS),
      (TO(next, BYTES * (size - 1))))
FORMS(Reduce_scatter, Ireduce_scatter,
      (const void *out, void *in, const COUNT counts[], MPI_Datatype type, MPI_Op op),
      (out, in, counts, type, op), (TO(next, ALL_BUT(own, counts, type))))
FORMS(Allgather, Iallgather, (OUT, IN), (OUT_ARGS, IN_ARGS), (TO(next, IN_BYTES * (size - 1))))
FORMS(Allgatherv, Iallgatherv, (OUT, IN_V), (OUT_ARGS, IN_V_ARGS),
      (TO(next, ALL_BUT(next, in_counts, in_type))))

FORMS(Gather, Igather, (OUT, IN, int root), (OUT_ARGS, IN_ARGS, root),
      (if (own != root) TO(root, BYTES)))
FORMS(Gatherv, Igatherv, (OUT, IN_V, int root), (OUT_ARGS, IN_V_ARGS, root),
      (if (own != root) TO(root, BYTES)))
FORMS(Scatter, Iscatter, (OUT, IN, int root), (OUT_ARGS, IN_ARGS, root),
      (if (own == root) TO_OTHERS(BYTES)))
FORMS(Scatterv, Iscatterv, (OUT_V, IN, int root), (OUT_V_ARGS, IN_ARGS, root),
      (if (own == root) TO_OTHERS(bytes_of(counts[peer], type))))
FORMS(Alltoall, Ialltoall, (OUT, IN), (OUT_ARGS, IN_ARGS), (TO_OTHERS(IN_BYTES)))
FORMS(Alltoallv, Ialltoallv, (OUT_V, IN_V), (OUT_V_ARGS, IN_V_ARGS),
      (TO_OTHERS(IN_PLACE ? bytes_of(in_counts[peer], in_type) : bytes_of(counts[peer], type))))
FORMS(Alltoallw, Ialltoallw, (BOTH_W(OFFSET)), (BOTH_W_ARGS),
      (TO_OTHERS(IN_PLACE ? bytes_of(in_counts[peer], in_types[peer])
                          : bytes_of(counts[peer], types[peer]))))

FORMS(Neighbor_allgather, Ineighbor_allgather, (OUT, IN), (OUT_ARGS, IN_ARGS),
      (TO_NEIGHBOURS(BYTES)))
FORMS(Neighbor_allgatherv, Ineighbor_allgatherv, (OUT, IN_V), (OUT_ARGS, IN_V_ARGS),
      (TO_NEIGHBOURS(BYTES)))
FORMS(Neighbor_alltoall, Ineighbor_alltoall, (OUT, IN), (OUT_ARGS, IN_ARGS), (TO_NEIGHBOURS(BYTES)))
FORMS(Neighbor_alltoallv, Ineighbor_alltoallv, (OUT_V, IN_V), (OUT_V_ARGS, IN_V_ARGS),
      (TO_NEIGHBOURS(bytes_of(counts[at], type))))
FORMS(Neighbor_alltoallw, Ineighbor_alltoallw, (BOTH_W(MPI_Aint)), (BOTH_W_ARGS),
      (TO_NEIGHBOURS(bytes_of(counts[at], types[at]))))
