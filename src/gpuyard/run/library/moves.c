/* A parked block's host memory is mapped at the block's own address, open to the GPU. So a call
 * that this library misses is only slow, unless it comes in the middle of a move.
 */
#include "moves.h"

#include "caps.h"
#include "contexts.h"

enum { ATTRIBUTE_HOST_NUMA_ID = 134 };

/* The keeper has not checked that the host can spare these. */
static const size_t MOST_BORN_PARKED_BYTES = 2ul << 30;
static size_t born_parked_bytes;

static _Atomic bool parked;

bool is_parked(void) { return parked; }
void set_parked(bool is_so) { parked = is_so; }

static int pin(Block *block) {
    int numa = device_attribute(ATTRIBUTE_HOST_NUMA_ID, 0);
    Properties properties = {.type = PINNED, .location = {ON_HOST_NUMA, numa < 0 ? 0 : numa}};
    Handle handle;
    int result = DRIVER(cuMemCreate)(&handle, block->bytes, &properties, 0);
    if (result) return result;
    block->on_host = handle;
    result = map_anywhere(&block->host_address, block->bytes, handle);
    if (result) drop_host_copy(block);
    return result;
}

int create_block(Block **made, Kind kind, size_t bytes, const Properties *properties, Flags flags) {
    size_t counted = properties->location.type == ON_DEVICE ? bytes : 0;
    if (!charge(counted)) return OUT_OF_MEMORY;
    Block *block = *made = add_block(kind, counted, 0);
    block->properties = *properties;
    block->parked = parked && counted;
    Handle handle;
    int result = OUT_OF_MEMORY;
    if (!block->parked) {
        if (!(result = DRIVER(cuMemCreate)(&handle, bytes, properties, flags)))
            block->on_device = handle;
    } else if (is_movable(block) && bytes <= MOST_BORN_PARKED_BYTES - born_parked_bytes) {
        if (!(result = pin(block))) born_parked_bytes += bytes;
    }
    if (result) drop_block(block);
    return result;
}

static Block *first_unpinned(void) {
    Block *block = blocks;
    while (block && (!is_movable(block) || block->on_host)) block = block->next;
    return block;
}

/* It takes seconds, so the job runs on meanwhile, and the lock is held for one block at a time. */
int pin_host_memory(size_t allowed_bytes) {
    for (;;) {
        lock_memory();
        Block *block = first_unpinned();
        Stream stream;
        int result = !block ? 0 : block->bytes > allowed_bytes ? NOT_READY : 0;
        if (block && !result) result = stream_for_copies(&stream); /* for its context */
        if (block && !result && !(result = pin(block))) allowed_bytes -= block->bytes;
        unlock_memory();
        if (!block || result) return result;
    }
}

void unpin_host_memory(void) {
    lock_memory();
    Stream stream;
    for (Block *block = blocks; block; block = block->next)
        if (block->on_host && !block->parked && !stream_for_copies(&stream)) drop_host_copy(block);
    unlock_memory();
}

static int replace(const Mapping *mapping, Handle from, Handle to) {
    int result = DRIVER(cuMemUnmap)(mapping->address, mapping->bytes);
    if (!result && (result = map_open(mapping->address, mapping->bytes, to, mapping->access)))
        map_open(mapping->address, mapping->bytes, from, mapping->access);
    return result;
}

/* All of the block's mappings, or none. */
static int remap(const Block *block, Handle from, Handle to) {
    for (const Mapping *mapping = block->mappings; mapping; mapping = mapping->next) {
        int result = replace(mapping, from, to);
        if (!result) continue;
        for (const Mapping *done = block->mappings; done != mapping; done = done->next)
            replace(done, to, from);
        return result;
    }
    return 0;
}

static int copy_at(Address address, const Block *block, bool to_host, Stream stream) {
    Address to = to_host ? block->host_address : address;
    Address from = to_host ? address : block->host_address;
    return DRIVER(cuMemcpyAsync)(to, from, block->bytes, stream);
}

/* Starts a copy between its two handles, while its addresses lead to the device's. */
static int copy(const Block *block, bool to_host, Stream stream) {
    for (const Mapping *mapping = block->mappings; mapping; mapping = mapping->next)
        if (mapping->bytes == block->bytes && mapping->access == READ_WRITE)
            return copy_at(mapping->address, block, to_host, stream);
    Address spare;
    int result = map_anywhere(&spare, block->bytes, block->on_device);
    if (result) return result;
    result = copy_at(spare, block, to_host, stream);
    if (!result) result = DRIVER(cuStreamSynchronize)(stream);
    unmap_and_free(spare, block->bytes);
    return result;
}

/* Waits for the copies even after a failure, whose result it then keeps. */
static int await_copies(int result, Stream stream) {
    int waited = stream ? DRIVER(cuStreamSynchronize)(stream) : 0;
    return result ? result : waited;
}

static void release_from_device(Block *block) {
    DRIVER(cuMemRelease)(block->on_device);
    block->on_device = 0;
}

static bool is_to_park(const Block *block) { return is_movable(block) && !block->parked; }

int move_to_host(void) {
    lock_memory();
    parked = true;
    Stream stream = NULL;
    int result = first_unpinned() ? NOT_READY : 0;
    for (Block *block = blocks; block && !result; block = block->next) {
        if (!is_to_park(block)) continue;
        if (!stream) result = stream_for_copies(&stream);
        if (!result) result = copy(block, true, stream);
    }
    result = await_copies(result, stream);
    for (Block *block = blocks; block && !result; block = block->next)
        if (is_to_park(block) && !(result = remap(block, block->on_device, block->on_host))) {
            release_from_device(block);
            block->parked = true;
        }
    unlock_memory();
    return result;
}

static int create_on_device(Block *block) {
    Handle handle;
    int result = DRIVER(cuMemCreate)(&handle, block->bytes, &block->properties, 0);
    if (!result) block->on_device = handle;
    return result;
}

/* Each block is made and mapped while those before it are being copied. */
int move_to_device(void) {
    lock_memory();
    Stream stream = NULL;
    int result = 0;
    for (Block *block = blocks; block && !result; block = block->next) {
        if (!block->parked) continue;
        if (!stream) result = stream_for_copies(&stream);
        if (!result) result = create_on_device(block);
        if (!result && (result = remap(block, block->on_host, block->on_device)))
            release_from_device(block);
        if (!result) result = copy(block, false, stream);
    }
    result = await_copies(result, stream);
    for (Block *block = blocks; block; block = block->next)
        if (!result) {
            block->parked = false;
        } else if (block->parked && block->on_device) {
            remap(block, block->on_device, block->on_host);
            release_from_device(block);
        }
    parked = result;
    if (!result) born_parked_bytes = 0;
    unlock_memory();
    return result;
}
