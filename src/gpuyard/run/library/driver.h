/* The part of CUDA's driver API that this library uses, so that it builds without the toolkit. */
#pragma once

#include <stddef.h>
#include <stdint.h>

#include "hooks.h"

typedef unsigned long long Address, Handle, Flags;
typedef void *Context, *Stream, *Event;

enum { ON_DEVICE = 1, ON_HOST_NUMA = 3 };
enum { PINNED = 1, READ_WRITE = 3, EVENT_WITHOUT_TIMING = 2 };

typedef struct {
    int type, id;
} Location;

typedef struct {
    int type, handle_types;
    Location location;
    void *for_windows;
    unsigned char compression, rdma_capable;
    unsigned short usage;
    unsigned char reserved[4];
} Properties;

typedef struct {
    Location location;
    int flags;
} Access;

typedef struct {
    char bytes[64];
} IpcHandle;

#define DRIVER_CALLS(CALL)                                                    \
    CALL(cuInit, unsigned)                                                    \
    CALL(cuDeviceGetCount, int *)                                             \
    CALL(cuDeviceGetAttribute, int *, int, int)                               \
    CALL(cuDeviceTotalMem_v2, size_t *, int)                                  \
    CALL(cuDevicePrimaryCtxRetain, Context *, int)                            \
    CALL(cuDevicePrimaryCtxGetState, int, unsigned *, int *)                  \
    CALL(cuDevicePrimaryCtxRelease, int)                                      \
    CALL(cuDevicePrimaryCtxRelease_v2, int)                                   \
    CALL(cuDevicePrimaryCtxReset, int)                                        \
    CALL(cuDevicePrimaryCtxReset_v2, int)                                     \
    CALL(cuCtxCreate_v2, Context *, unsigned, int)                            \
    CALL(cuCtxCreate_v3, Context *, void *, int, unsigned, int)               \
    CALL(cuCtxCreate_v4, Context *, void *, unsigned, int)                    \
    CALL(cuCtxDestroy_v2, Context)                                            \
    CALL(cuCtxGetCurrent, Context *)                                          \
    CALL(cuCtxSetCurrent, Context)                                            \
    CALL(cuCtxSynchronize, void)                                              \
    CALL(cuCtxRecordEvent, Context, Event)                                    \
    CALL(cuThreadExchangeStreamCaptureMode, int *)                            \
    CALL(cuEventCreate, Event *, unsigned)                                    \
    CALL(cuEventRecord, Event, Stream)                                        \
    CALL(cuEventQuery, Event)                                                 \
    CALL(cuEventElapsedTime, float *, Event, Event)                           \
    CALL(cuStreamCreate, Stream *, unsigned)                                  \
    CALL(cuStreamDestroy_v2, Stream)                                          \
    CALL(cuStreamSynchronize, Stream)                                         \
    CALL(cuStreamEndCapture, Stream, void *)                                  \
    CALL(cuStreamEndCapture_ptsz, Stream, void *)                             \
    CALL(cuMemcpyAsync, Address, Address, size_t, Stream)                     \
    CALL(cuMemGetInfo_v2, size_t *, size_t *)                                 \
    CALL(cuMemAlloc_v2, Address *, size_t)                                    \
    CALL(cuMemAllocPitch_v2, Address *, size_t *, size_t, size_t, unsigned)   \
    CALL(cuMemAllocManaged, Address *, size_t, unsigned)                      \
    CALL(cuMemAllocAsync, Address *, size_t, Stream)                          \
    CALL(cuMemAllocAsync_ptsz, Address *, size_t, Stream)                     \
    CALL(cuMemAllocFromPoolAsync, Address *, size_t, void *, Stream)          \
    CALL(cuMemAllocFromPoolAsync_ptsz, Address *, size_t, void *, Stream)     \
    CALL(cuMemFree_v2, Address)                                               \
    CALL(cuMemFreeAsync, Address, Stream)                                     \
    CALL(cuMemFreeAsync_ptsz, Address, Stream)                                \
    CALL(cuIpcGetMemHandle, IpcHandle *, Address)                             \
    CALL(cuMemAddressReserve, Address *, size_t, size_t, Address, Flags)      \
    CALL(cuMemAddressFree, Address, size_t)                                   \
    CALL(cuMemCreate, Handle *, size_t, const Properties *, Flags)            \
    CALL(cuMemRelease, Handle)                                                \
    CALL(cuMemMap, Address, size_t, size_t, Handle, Flags)                    \
    CALL(cuMemUnmap, Address, size_t)                                         \
    CALL(cuMemSetAccess, Address, size_t, const Access *, size_t)             \
    CALL(cuMemRetainAllocationHandle, Handle *, void *)                       \
    CALL(cuMemGetAllocationPropertiesFromHandle, Properties *, Handle)        \
    CALL(cuMemExportToShareableHandle, void *, Handle, int, Flags)            \
    CALL(cuMemImportFromShareableHandle, Handle *, void *, int)

#define DECLARE(name, ...) int name(__VA_ARGS__);
DRIVER_CALLS(DECLARE)

#define NUMBER(name, ...) AT_##name,
enum { DRIVER_CALLS(NUMBER) DRIVER_CALL_COUNT };

/* DRIVER(cuInit)(0) calls the driver's own function. One that it lacks fails. */
#define DRIVER(name) ((__typeof__(&name))driver_call(AT_##name))
void *driver_call(int number);

/* Looks all of them up now. A lookup takes the loader's lock, which a thread may hold while it
 * waits at the gate. */
void find_driver_calls(void);

/* Of device 0; `otherwise` where the driver does not say. */
int device_attribute(int which, int otherwise);
