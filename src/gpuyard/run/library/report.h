/* What a process and its keeper say to each other. run/parking/protocol.py has the same. */
#pragma once

#include <stdint.h>

/* LEND and BORROW come with the files of pages, and get no answer. */
typedef enum { PARK_IF_IDLE = 1, PARK, WAKE, UNPIN, LET_THROUGH, PIN, LEND, BORROW } Verb;

typedef struct {
    uint64_t verb;
    uint64_t allowed_bytes; /* of new host memory */
} Order;

/* Why a process cannot be parked. Up to FAULT, its idleness is not known either. */
typedef enum { NO_OBSTACLE, OLD_DRIVER, NEW_CUDA, SEVERAL_GPUS, FAULT, INTEGRATED, MANAGED_MEMORY,
               RDMA } Obstacle;

/* Sent whenever it changes, and in answer to each order. */
typedef struct {
    uint32_t is_answer, result; /* the driver's; NOT_READY stands for a process that works */
    uint32_t busy, closed, waits, obstacle;
    uint64_t movable_bytes, unpinned_bytes, fixed_bytes;
    uint64_t recalls; /* it lacks memory that borrowers have */
} Report;

/* What cannot change while the process lives. */
Obstacle lasting_obstacle(void);

/* Fills in the bytes and the obstacle. Hold the memory's lock. */
void survey(Report *report);
