/* The process's GPU memory: its blocks, and the addresses at which they are mapped. */
#pragma once

#include <stdbool.h>

#include "driver.h"

typedef enum {
    PLAIN,    /* the driver's own allocation, which cannot move */
    MANAGED,  /* the same, and it keeps the whole job from being parked */
    STAND_IN, /* mapped by us in answer to cuMemAlloc */
    CREATED,  /* the program's own, from cuMemCreate */
    FIXED,    /* the same, but shared with another process, or no plain device memory */
} Kind;

typedef struct Mapping {
    Address address;
    size_t bytes;
    int access; /* the device's */
    struct Block *block;
    struct Mapping *next; /* of the same block */
} Mapping;

typedef struct Block {
    Handle key; /* what the program calls it: a block gets a new handle each time it wakes */
    int references; /* to that key */
    Kind kind;
    size_t bytes;
    Properties properties;
    Context owner; /* whose end frees it, if any */
    Mapping *mappings;
    Handle on_device, on_host; /* 0 for none */
    Address host_address;      /* where `on_host` is mapped, for copies */
    bool parked;
    uint64_t freed; /* by which free, counted from 1, while kernels may still use it */
    struct Block *previous, *next;
} Block;

/* For all below, and the contexts. No thread waits at the gate while it has this lock. */
void lock_memory(void);
bool try_lock_memory(void);
void unlock_memory(void);

/* A fork has none of its parent's GPU memory, nor the threads that may hold the lock. */
void forget_memory_in_fork(void);

extern Block *blocks;
extern _Atomic uint64_t blocks_dropped;

/* Zeroed. A process that lacks a few bytes for this is aborted. */
void *allocated(size_t bytes);

/* Its bytes must have been charged to the cap, and are refunded when it is dropped. */
Block *add_block(Kind kind, size_t bytes, Handle on_device);
void drop_block(Block *block);
void drop_blocks_of(Context owner);
void drop_freed_blocks(Context owner, uint64_t up_to); /* NULL for every owner */
void drop_host_copy(Block *block);
Handle handle_of(const Block *block); /* the one that its addresses lead to */
bool is_movable(const Block *block);

/* Gives the block a key: its handle, unless a block that has woken is still known by that. */
Handle give_key(Block *block);
Block *block_with_key(Handle key);

/* These only keep the record. */
void add_mapping(Block *block, Address address, size_t bytes, int access);
void drop_mapping(Mapping *mapping);
Mapping *mapping_at(Address address); /* anywhere in it */

/* These ask the driver, and leave nothing behind if it fails. */
int map_open(Address address, size_t bytes, Handle handle, int access);
int map_anywhere(Address *address, size_t bytes, Handle handle);
void unmap_and_free(Address address, size_t bytes);
