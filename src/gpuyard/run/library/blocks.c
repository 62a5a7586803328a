#include "blocks.h"

#include <pthread.h>
#include <search.h>
#include <stdlib.h>

#include "caps.h"

Block *blocks;
_Atomic uint64_t blocks_dropped;
static void *by_key, *by_address;
static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;

void lock_memory(void) { pthread_mutex_lock(&lock); }
bool try_lock_memory(void) { return !pthread_mutex_trylock(&lock); }
void unlock_memory(void) { pthread_mutex_unlock(&lock); }

void forget_memory_in_fork(void) {
    lock = (pthread_mutex_t)PTHREAD_MUTEX_INITIALIZER;
    blocks = by_key = by_address = NULL;
    leave_budget_in_fork();
}

static void *or_abort(void *memory) {
    if (!memory) abort();
    return memory;
}

void *allocated(size_t bytes) { return or_abort(calloc(1, bytes)); }

static int compare_keys(const void *one, const void *other) {
    Handle a = ((const Block *)one)->key, b = ((const Block *)other)->key;
    return (a > b) - (a < b);
}

/* Two that overlap are equal. */
static int compare_addresses(const void *one, const void *other) {
    const Mapping *a = one, *b = other;
    return (a->address >= b->address + b->bytes) - (b->address >= a->address + a->bytes);
}

Block *add_block(Kind kind, size_t bytes, Handle on_device) {
    Block *block = allocated(sizeof *block);
    *block = (Block){.kind = kind, .bytes = bytes, .on_device = on_device, .next = blocks};
    if (blocks) blocks->previous = block;
    return blocks = block;
}

void drop_block(Block *block) {
    if (block->kind == STAND_IN && block->mappings)
        unmap_and_free(block->mappings->address, block->bytes);
    while (block->mappings) drop_mapping(block->mappings);
    if (block->on_device) DRIVER(cuMemRelease)(block->on_device);
    if (block->key) tdelete(block, &by_key, compare_keys);
    drop_host_copy(block);
    refund(block->bytes);
    *(block->previous ? &block->previous->next : &blocks) = block->next;
    if (block->next) block->next->previous = block->previous;
    free(block);
    blocks_dropped++;
}

void drop_blocks_of(Context owner) {
    for (Block *block = blocks, *next; block; block = next) {
        next = block->next;
        if (block->owner == owner) drop_block(block);
    }
}

void drop_freed_blocks(Context owner, uint64_t up_to) {
    for (Block *block = blocks, *next; block; block = next) {
        next = block->next;
        if (block->freed && block->freed <= up_to && (!owner || block->owner == owner))
            drop_block(block);
    }
}

void drop_host_copy(Block *block) {
    if (block->host_address) unmap_and_free(block->host_address, block->bytes);
    if (block->on_host) DRIVER(cuMemRelease)(block->on_host);
    block->host_address = block->on_host = 0;
}

Handle handle_of(const Block *block) { return block->parked ? block->on_host : block->on_device; }

bool is_movable(const Block *block) { return block->kind == STAND_IN || block->kind == CREATED; }

Handle give_key(Block *block) {
    block->key = handle_of(block);
    while (block_with_key(block->key)) block->key++;
    or_abort(tsearch(block, &by_key, compare_keys));
    block->references = 1;
    return block->key;
}

Block *block_with_key(Handle key) {
    Block **found = tfind(&(Block){.key = key}, &by_key, compare_keys);
    return found ? *found : NULL;
}

void add_mapping(Block *block, Address address, size_t bytes, int access) {
    Mapping *mapping = allocated(sizeof *mapping), **found;
    *mapping = (Mapping){address, bytes, access, block, block->mappings};
    /* The driver gives an address again only if it has freed it unseen, as a graph does. */
    while (*(found = or_abort(tsearch(mapping, &by_address, compare_addresses))) != mapping)
        if ((*found)->block->key)
            drop_mapping(*found);
        else
            drop_block((*found)->block);
    mapping->next = block->mappings;
    block->mappings = mapping;
}

void drop_mapping(Mapping *mapping) {
    tdelete(mapping, &by_address, compare_addresses);
    Mapping **link = &mapping->block->mappings;
    while (*link != mapping) link = &(*link)->next;
    *link = mapping->next;
    free(mapping);
}

Mapping *mapping_at(Address address) {
    Mapping **found = tfind(&(Mapping){.address = address, .bytes = 1}, &by_address,
                            compare_addresses);
    return found ? *found : NULL;
}

int map_open(Address address, size_t bytes, Handle handle, int access) {
    int result = DRIVER(cuMemMap)(address, bytes, 0, handle, 0);
    if (result || !access) return result;
    result = DRIVER(cuMemSetAccess)(address, bytes, &(Access){{ON_DEVICE, 0}, access}, 1);
    if (result) DRIVER(cuMemUnmap)(address, bytes);
    return result;
}

int map_anywhere(Address *address, size_t bytes, Handle handle) {
    Address reserved;
    int result = DRIVER(cuMemAddressReserve)(&reserved, bytes, 0, 0, 0);
    if (result) return result;
    result = map_open(reserved, bytes, handle, READ_WRITE);
    if (result)
        DRIVER(cuMemAddressFree)(reserved, bytes);
    else
        *address = reserved;
    return result;
}

void unmap_and_free(Address address, size_t bytes) {
    DRIVER(cuMemUnmap)(address, bytes);
    DRIVER(cuMemAddressFree)(address, bytes);
}
