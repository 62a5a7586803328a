/* The calls for which this library does nothing but hold them at the gate, or count them.
 *
 * All their parameters are integers or pointers, which x86-64 and Arm pass in whole words. So one
 * function with the most words that any takes can pass them all on.
 */
#include "captures.h"
#include "gate.h"
#include "hooks.h"
#include "lending.h"

/* Name, suffix and first version; then the suffix of its per-thread twin, if it has one. */
#define WITH_TWINS(CALL)                                     \
    CALL(cuMemcpy, , 4000, _ptds)                            \
    CALL(cuMemcpyPeer, , 4000, _ptds)                        \
    CALL(cuMemcpy3DPeer, , 4000, _ptds)                      \
    CALL(cuMemcpyHtoD, _v2, 3020, _ptds)                     \
    CALL(cuMemcpyDtoH, _v2, 3020, _ptds)                     \
    CALL(cuMemcpyDtoD, _v2, 3020, _ptds)                     \
    CALL(cuMemcpyDtoA, _v2, 3020, _ptds)                     \
    CALL(cuMemcpyAtoD, _v2, 3020, _ptds)                     \
    CALL(cuMemcpyHtoA, _v2, 3020, _ptds)                     \
    CALL(cuMemcpyAtoH, _v2, 3020, _ptds)                     \
    CALL(cuMemcpyAtoA, _v2, 3020, _ptds)                     \
    CALL(cuMemcpyHtoAAsync, _v2, 3020, _ptsz)                \
    CALL(cuMemcpyAtoHAsync, _v2, 3020, _ptsz)                \
    CALL(cuMemcpy2D, _v2, 3020, _ptds)                       \
    CALL(cuMemcpy2DUnaligned, _v2, 3020, _ptds)              \
    CALL(cuMemcpy3D, _v2, 3020, _ptds)                       \
    CALL(cuMemcpyAsync, , 4000, _ptsz)                       \
    CALL(cuMemcpyPeerAsync, , 4000, _ptsz)                   \
    CALL(cuMemcpy3DPeerAsync, , 4000, _ptsz)                 \
    CALL(cuMemcpyHtoDAsync, _v2, 3020, _ptsz)                \
    CALL(cuMemcpyDtoHAsync, _v2, 3020, _ptsz)                \
    CALL(cuMemcpyDtoDAsync, _v2, 3020, _ptsz)                \
    CALL(cuMemcpy2DAsync, _v2, 3020, _ptsz)                  \
    CALL(cuMemcpy3DAsync, _v2, 3020, _ptsz)                  \
    CALL(cuMemcpyBatchAsync, _v2, 13000, _ptsz)              \
    CALL(cuMemcpyBatchAsync, , 12080, _ptsz)                 \
    CALL(cuMemcpy3DBatchAsync, _v2, 13000, _ptsz)            \
    CALL(cuMemcpy3DBatchAsync, , 12080, _ptsz)               \
    CALL(cuMemcpyWithAttributesAsync, , 13020, _ptsz)        \
    CALL(cuMemcpy3DWithAttributesAsync, , 13020, _ptsz)      \
    CALL(cuMemBatchDecompressAsync, , 12060, _ptsz)          \
    CALL(cuMemsetD8, _v2, 3020, _ptds)                       \
    CALL(cuMemsetD16, _v2, 3020, _ptds)                      \
    CALL(cuMemsetD32, _v2, 3020, _ptds)                      \
    CALL(cuMemsetD2D8, _v2, 3020, _ptds)                     \
    CALL(cuMemsetD2D16, _v2, 3020, _ptds)                    \
    CALL(cuMemsetD2D32, _v2, 3020, _ptds)                    \
    CALL(cuMemsetD8Async, , 3020, _ptsz)                     \
    CALL(cuMemsetD16Async, , 3020, _ptsz)                    \
    CALL(cuMemsetD32Async, , 3020, _ptsz)                    \
    CALL(cuMemsetD2D8Async, , 3020, _ptsz)                   \
    CALL(cuMemsetD2D16Async, , 3020, _ptsz)                  \
    CALL(cuMemsetD2D32Async, , 3020, _ptsz)                  \
    CALL(cuStreamWriteValue32, _v2, 11070, _ptsz)            \
    CALL(cuStreamWriteValue64, _v2, 11070, _ptsz)            \
    CALL(cuStreamWaitValue32, _v2, 11070, _ptsz)             \
    CALL(cuStreamWaitValue64, _v2, 11070, _ptsz)             \
    CALL(cuStreamBatchMemOp, _v2, 11070, _ptsz)              \
    CALL(cuLaunchCooperativeKernel, , 9000, _ptsz)           \
    CALL(cuGraphUpload, , 11010, _ptsz)                      \
    CALL(cuGraphInstantiateWithParams, , 12000, _ptsz)

/* Most of these ask where an address is, and would take a parked one for host memory. */
#define WITHOUT_TWINS(CALL)                                  \
    CALL(cuLaunch, , 2000)                                   \
    CALL(cuLaunchGrid, , 2000)                               \
    CALL(cuLaunchGridAsync, , 2000)                          \
    CALL(cuLaunchCooperativeKernelMultiDevice, , 9000)       \
    CALL(cuPointerGetAttribute, , 4000)                      \
    CALL(cuPointerGetAttributes, , 7000)                     \
    CALL(cuPointerSetAttribute, , 6000)                      \
    CALL(cuMemGetAddressRange, _v2, 3020)                    \
    CALL(cuMemGetHandleForAddressRange, , 11070)             \
    CALL(cuGraphAddMemcpyNode, , 10000)                      \
    CALL(cuGraphAddMemsetNode, , 10000)                      \
    CALL(cuGraphMemcpyNodeSetParams, , 10000)                \
    CALL(cuGraphMemsetNodeSetParams, , 10000)                \
    CALL(cuGraphExecMemcpyNodeSetParams, , 10020)            \
    CALL(cuGraphExecMemsetNodeSetParams, , 10020)            \
    CALL(cuGraphExecUpdate, _v2, 12000)                      \
    CALL(cuGraphInstantiateWithFlags, , 11040)               \
    CALL(cuTexObjectCreate, , 5000)                          \
    CALL(cuTensorMapEncodeTiled, , 12000)                    \
    CALL(cuTensorMapEncodeIm2col, , 12000)

#define BEGIN_A_CAPTURE(CALL)                                \
    CALL(cuStreamBeginCapture, _v2, 10010, _ptsz)            \
    CALL(cuStreamBeginCaptureToGraph, , 12030, _ptsz)        \
    CALL(cuStreamBeginRecaptureToGraph, , 13030, _ptsz)

/* These pass no gate. They only tell a lender that its work is not done. */
#define WAIT(CALL, TWINS)                                    \
    CALL(cuCtxSynchronize, _v2, 13000)                       \
    CALL(cuCtxSynchronize, , 2000)                           \
    CALL(cuEventSynchronize, , 2000)                         \
    TWINS(cuStreamSynchronize, , 2000, _ptsz)

#define WORDS(T) T a, T b, T c, T d, T e, T f, T g, T h, T i, T j, T k, T l, T m, T n, T o
typedef int Call(WORDS(long));

#define ROUND(before, after, symbol, body)                   \
    EXPORTED int symbol(WORDS(long)) {                       \
        static void *_Atomic kept;                           \
        Call *call = once_in_driver(&kept, #symbol);         \
        if (!call) return NOT_INITIALIZED;                   \
        before();                                            \
        return after(body);                                  \
    }
#define FORWARD(symbol, body) ROUND(enter, leave, symbol, body)
#define COUNT(symbol) ROUND(begin_waiting, end_waiting, symbol, call(WORDS()))
#define CAPTURING (before_capture((void *)a), began_capture((void *)a, call(WORDS())))

#define GATED(name, suffix, since) FORWARD(name##suffix, call(WORDS()))
#define GATED_TWINS(name, suffix, since, twin)               \
    FORWARD(name##suffix, call(WORDS()))                     \
    FORWARD(name##suffix##twin, call(WORDS()))
#define CAPTURING_TWINS(name, suffix, since, twin)           \
    FORWARD(name##suffix, CAPTURING)                         \
    FORWARD(name##suffix##twin, CAPTURING)
#define COUNTED(name, suffix, since) COUNT(name##suffix)
#define COUNTED_TWINS(name, suffix, since, twin) COUNT(name##suffix) COUNT(name##suffix##twin)

WAIT(COUNTED, COUNTED_TWINS)
WITHOUT_TWINS(GATED)
WITH_TWINS(GATED_TWINS)
BEGIN_A_CAPTURE(CAPTURING_TWINS)

#define ROW(name, suffix, since) HOOK(name, suffix, since),
#define TWIN_ROW(name, suffix, since, twin) TWIN_HOOKS(name, suffix, since, twin),

const Hook gated_hooks[] = {
    WITHOUT_TWINS(ROW) WITH_TWINS(TWIN_ROW) BEGIN_A_CAPTURE(TWIN_ROW) WAIT(ROW, TWIN_ROW){0},
};
