/* Memory that the program creates and maps itself, as JAX and PyTorch's expandable segments do.
 *
 * A block keeps one reference to the driver's handle, until the program has released its own and
 * unmapped it everywhere.
 */
#include "blocks.h"
#include "gate.h"
#include "moves.h"
#include "shortage.h"

static void begin(void) {
    enter();
    lock_memory();
}

static int end(int result) {
    unlock_memory();
    return leave(result);
}

static Handle real_handle(const Block *block, Handle key) {
    return block ? handle_of(block) : key;
}

static void drop_if_unused(Block *block) {
    if (!block->references && !block->mappings) drop_block(block);
}

static int create(Handle *handle, size_t bytes, const Properties *properties, Flags flags) {
    bool on_device = properties->location.type == ON_DEVICE;
    Kind kind = on_device && !properties->compression && !properties->usage ? CREATED : FIXED;
    Block *block;
    begin();
    int result = create_block(&block, kind, bytes, properties, flags);
    if (!result) *handle = give_key(block);
    return end(result);
}

EXPORTED int cuMemCreate(Handle *handle, size_t bytes, const Properties *properties, Flags flags) {
    if (!handle || !properties) return INVALID_VALUE;
    return WITH_ROOM(create(handle, bytes, properties, flags));
}

EXPORTED int cuMemImportFromShareableHandle(Handle *handle, void *shared, int type) {
    begin();
    int result = DRIVER(cuMemImportFromShareableHandle)(handle, shared, type);
    if (!result) *handle = give_key(add_block(FIXED, 0, *handle));
    return end(result);
}

EXPORTED int cuMemExportToShareableHandle(void *shared, Handle key, int type, Flags flags) {
    begin();
    Block *block = block_with_key(key);
    if (block && block->parked) return end(NOT_SUPPORTED);
    int result = DRIVER(cuMemExportToShareableHandle)(shared, real_handle(block, key), type, flags);
    if (!result && block) block->kind = FIXED;
    return end(result);
}

EXPORTED int cuMemGetAllocationPropertiesFromHandle(Properties *properties, Handle key) {
    begin();
    Handle handle = real_handle(block_with_key(key), key);
    return end(DRIVER(cuMemGetAllocationPropertiesFromHandle)(properties, handle));
}

EXPORTED int cuMemMap(Address address, size_t bytes, size_t offset, Handle key, Flags flags) {
    begin();
    Block *block = block_with_key(key);
    int result = DRIVER(cuMemMap)(address, bytes, offset, real_handle(block, key), flags);
    if (!result && block) add_mapping(block, address, bytes, 0);
    if (!result && block && offset && !block->parked) block->kind = FIXED;
    return end(result);
}

EXPORTED int cuMemSetAccess(Address address, size_t bytes, const Access *wanted, size_t count) {
    begin();
    int result = DRIVER(cuMemSetAccess)(address, bytes, wanted, count);
    Mapping *mapping;
    for (Address at = address; !result && at < address + bytes && (mapping = mapping_at(at));) {
        for (size_t i = 0; i < count; i++)
            if (wanted[i].location.type == ON_DEVICE) mapping->access = wanted[i].flags;
        at = mapping->address + mapping->bytes;
    }
    return end(result);
}

/* This and the next two pass no gate, or a parked job would have to wake in order to end. */
EXPORTED int cuMemUnmap(Address address, size_t bytes) {
    lock_memory();
    int result = DRIVER(cuMemUnmap)(address, bytes);
    Mapping *mapping;
    for (Address at = address; !result && at < address + bytes && (mapping = mapping_at(at));) {
        Block *block = mapping->block;
        if (!block->key) break;
        at = mapping->address + mapping->bytes;
        drop_mapping(mapping);
        drop_if_unused(block);
    }
    unlock_memory();
    return result;
}

EXPORTED int cuMemRelease(Handle key) {
    lock_memory();
    Block *block = block_with_key(key);
    int result = !block ? DRIVER(cuMemRelease)(key) : block->references ? 0 : INVALID_VALUE;
    if (block && !result) {
        block->references--;
        drop_if_unused(block);
    }
    unlock_memory();
    return result;
}

EXPORTED int cuMemRetainAllocationHandle(Handle *key, void *address) {
    lock_memory();
    Mapping *mapping = key ? mapping_at((Address)address) : NULL;
    int result = INVALID_VALUE; /* as for any memory from cuMemAlloc */
    if (!mapping) {
        result = DRIVER(cuMemRetainAllocationHandle)(key, address);
    } else if (mapping->block->key) {
        mapping->block->references++;
        *key = mapping->block->key;
        result = 0;
    }
    unlock_memory();
    return result;
}

const Hook handle_hooks[] = {
    HOOK(cuMemCreate, , 10020),
    HOOK(cuMemImportFromShareableHandle, , 10020),
    HOOK(cuMemExportToShareableHandle, , 10020),
    HOOK(cuMemGetAllocationPropertiesFromHandle, , 10020),
    HOOK(cuMemMap, , 10020),
    HOOK(cuMemSetAccess, , 10020),
    HOOK(cuMemUnmap, , 10020),
    HOOK(cuMemRelease, , 10020),
    HOOK(cuMemRetainAllocationHandle, , 11000),
    {0},
};
