/* cuMemAlloc and its like. All are counted against the cap. In a job that may be parked, a large
 * one is made of a handle and an address, so that other memory can later be mapped there.
 */
#include <stdio.h>

#include "agent.h"
#include "blocks.h"
#include "caps.h"
#include "captures.h"
#include "contexts.h"
#include "gate.h"
#include "moves.h"
#include "shortage.h"

enum { PAGE_BYTES = 2 << 20, LARGE_BYTES = PAGE_BYTES / 2 + 1, PITCH_BYTES = 512 };
enum { ATTRIBUTE_RDMA_WITH_HANDLES = 110 };

static size_t rounded_up(size_t bytes, size_t unit) { return (bytes + unit - 1) / unit * unit; }

/* Records the driver's answer to an allocation for which `bytes` were charged. */
static int recorded(int result, const Address *address, size_t bytes, Kind kind, bool owned) {
    if (result || !*address) {
        refund(bytes);
        return result;
    }
    lock_memory();
    Block *block = add_block(kind, bytes, 0);
    block->owner = owned ? current_context() : NULL;
    add_mapping(block, *address, 1, 0);
    unlock_memory();
    return result;
}

static int stand_in(Address *address, size_t bytes) {
    Properties properties = {.type = PINNED, .location = {ON_DEVICE, 0}};
    properties.rdma_capable = device_attribute(ATTRIBUTE_RDMA_WITH_HANDLES, 0);
    Block *block;
    lock_memory();
    Context owner = current_context();
    int result = owner ? create_block(&block, STAND_IN, bytes, &properties, 0) : NOT_SUPPORTED;
    if (!result && (result = map_anywhere(address, bytes, handle_of(block)))) drop_block(block);
    if (!result) {
        block->owner = owner;
        add_mapping(block, *address, bytes, READ_WRITE);
    }
    unlock_memory();
    return result;
}

static bool is_large(size_t bytes) { return bytes >= LARGE_BYTES && bytes < SIZE_MAX / 2; }

/* A parked job's room on the device may be another's by now. */
static bool may_take(size_t bytes) { return !(is_parked() && is_large(bytes)) && charge(bytes); }

static int allocate(Address *address, size_t bytes) {
    size_t taken = is_large(bytes) ? rounded_up(bytes, PAGE_BYTES) : bytes;
    if (may_be_parked() && address && is_large(bytes)) {
        int result = stand_in(address, taken);
        if (!result || result == OUT_OF_MEMORY) return result;
    }
    if (!may_take(taken)) return OUT_OF_MEMORY;
    return recorded(DRIVER(cuMemAlloc_v2)(address, bytes), address, taken, PLAIN, true);
}

EXPORTED int cuMemAlloc_v2(Address *address, size_t bytes) {
    return WITH_ROOM((enter(), leave(allocate(address, bytes))));
}

static int allocate_rows(Address *address, size_t *pitch, size_t width, size_t height,
                         unsigned element_bytes) {
    size_t row = rounded_up(width, PITCH_BYTES), bytes;
    if (__builtin_mul_overflow(row, height, &bytes)) return OUT_OF_MEMORY;
    enter();
    if (may_be_parked() && pitch && is_large(bytes)) {
        *pitch = row;
        return leave(allocate(address, bytes));
    }
    if (!may_take(bytes)) return leave(OUT_OF_MEMORY);
    int result = DRIVER(cuMemAllocPitch_v2)(address, pitch, width, height, element_bytes);
    return leave(recorded(result, address, bytes, PLAIN, true));
}

EXPORTED int cuMemAllocPitch_v2(Address *address, size_t *pitch, size_t width, size_t height,
                                unsigned element_bytes) {
    return WITH_ROOM(allocate_rows(address, pitch, width, height, element_bytes));
}

/* MPS does not count it against the cap, since the driver pages it out. */
EXPORTED int cuMemAllocManaged(Address *address, size_t bytes, unsigned flags) {
    enter();
    int result = DRIVER(cuMemAllocManaged)(address, bytes, flags);
    return leave(recorded(result, address, 0, MANAGED, true));
}

#define FROM_A_POOL(symbol, parameters, arguments)                                \
    static int try_##symbol parameters {                                          \
        enter();                                                                  \
        if (!may_take(bytes)) return leave(OUT_OF_MEMORY);                        \
        int result = DRIVER(symbol) arguments;                                    \
        return leave(recorded(result, address, bytes, PLAIN, false));             \
    }                                                                             \
    EXPORTED int symbol parameters { return WITH_ROOM(try_##symbol arguments); }
#define FROM_THE_STREAMS_POOL(symbol) \
    FROM_A_POOL(symbol, (Address *address, size_t bytes, Stream stream), (address, bytes, stream))
#define FROM_THIS_POOL(symbol)                                                    \
    FROM_A_POOL(symbol, (Address *address, size_t bytes, void *pool, Stream stream), \
                (address, bytes, pool, stream))

FROM_THE_STREAMS_POOL(cuMemAllocAsync)
FROM_THE_STREAMS_POOL(cuMemAllocAsync_ptsz)
FROM_THIS_POOL(cuMemAllocFromPoolAsync)
FROM_THIS_POOL(cuMemAllocFromPoolAsync_ptsz)

/* The block that an allocation at exactly this address made, if any. Hold the lock. */
static Block *allocation_at(Address address) {
    Mapping *mapping = mapping_at(address);
    bool is_one = mapping && mapping->address == address && !mapping->block->key;
    return is_one && !mapping->block->freed ? mapping->block : NULL;
}

/* As the driver does, it first waits for the kernels that may use the block. In a capture nothing
 * can wait, so the block goes with a later one, or once the process is idle. */
static int free_stand_in(Context owner, uint64_t number) {
    if (!forbid_captures()) return 0;
    Context before = NULL;
    DRIVER(cuCtxGetCurrent)(&before);
    DRIVER(cuCtxSetCurrent)(owner);
    int result = DRIVER(cuCtxSynchronize)();
    allow_captures();
    lock_memory();
    drop_freed_blocks(owner, number);
    unlock_memory();
    DRIVER(cuCtxSetCurrent)(before);
    return result;
}

/* Frees pass no gate, or a parked job would have to wake in order to end. */
static bool freed_by_us(Address address, int *result) {
    static uint64_t frees;
    lock_memory();
    Block *block = allocation_at(address);
    Context owner = block && block->kind == STAND_IN ? block->owner : NULL;
    uint64_t number = owner ? block->freed = ++frees : 0;
    if (block && !owner) drop_block(block);
    unlock_memory();
    if (owner) *result = free_stand_in(owner, number);
    return owner;
}

#define FREES(symbol, parameters, arguments)                                      \
    EXPORTED int symbol parameters {                                              \
        int result;                                                               \
        return freed_by_us(address, &result) ? result : DRIVER(symbol) arguments; \
    }

FREES(cuMemFree_v2, (Address address), (address))
FREES(cuMemFreeAsync, (Address address, Stream stream), (address, stream))
FREES(cuMemFreeAsync_ptsz, (Address address, Stream stream), (address, stream))

EXPORTED int cuIpcGetMemHandle(IpcHandle *handle, Address address) {
    lock_memory();
    Mapping *mapping = mapping_at(address);
    bool is_ours = mapping && mapping->block->kind == STAND_IN;
    unlock_memory();
    if (!is_ours) return DRIVER(cuIpcGetMemHandle)(handle, address);
    static _Atomic int refusals;
    if (!refusals++)
        fputs("gpuyard: the job tries to share GPU memory with another process (CUDA IPC), which "
              "fails on memory that can be parked. Start it with `gpuyard run --park-after "
              "never`.\n",
              stderr);
    return NOT_SUPPORTED;
}

const Hook allocation_hooks[] = {
    HOOK(cuMemAlloc, _v2, 3020),
    HOOK(cuMemAllocPitch, _v2, 3020),
    HOOK(cuMemAllocManaged, , 6000),
    TWIN_HOOKS(cuMemAllocAsync, , 11020, _ptsz),
    TWIN_HOOKS(cuMemAllocFromPoolAsync, , 11020, _ptsz),
    HOOK(cuMemFree, _v2, 3020),
    TWIN_HOOKS(cuMemFreeAsync, , 11020, _ptsz),
    HOOK(cuIpcGetMemHandle, , 4010),
    {0},
};
