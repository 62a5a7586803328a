/* Calling the driver's own functions. */
#include "driver.h"

#include "hooks.h"

#define NAME(name, ...) #name,
static const char *const names[] = {DRIVER_CALLS(NAME)};
static void *_Atomic found[DRIVER_CALL_COUNT];

static int not_loaded(void) { return NOT_INITIALIZED; }
static int not_there(void) { return NOT_SUPPORTED; }

void *driver_call(int number) {
    if (!found[number]) {
        void *call = in_driver(names[number]);
        if (!call && !in_driver("cuInit")) return not_loaded;
        found[number] = call ? call : (void *)not_there;
    }
    return found[number];
}

void find_driver_calls(void) {
    for (int number = 0; number < DRIVER_CALL_COUNT; number++) driver_call(number);
}

int device_attribute(int which, int otherwise) {
    int value;
    return DRIVER(cuDeviceGetAttribute)(&value, which, 0) ? otherwise : value;
}
