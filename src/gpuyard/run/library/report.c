#include "report.h"

#include <dirent.h>
#include <string.h>
#include <unistd.h>

#include "blocks.h"

enum { ATTRIBUTE_INTEGRATED = 18, ATTRIBUTE_HAS_HANDLES = 102 };

Obstacle lasting_obstacle(void) {
    int devices = 0;
    if (!in_driver("cuCtxRecordEvent")) return OLD_DRIVER;
    if (DRIVER(cuDeviceGetCount)(&devices) || devices != 1) return SEVERAL_GPUS;
    if (device_attribute(ATTRIBUTE_INTEGRATED, 0)) return INTEGRATED;
    return device_attribute(ATTRIBUTE_HAS_HANDLES, 0) ? NO_OBSTACLE : OLD_DRIVER;
}

/* A NIC or a disk would go on writing to the pages that a block has left. */
static bool may_use_rdma(void) {
    static const char *const files[] = {"/dev/infiniband/uverbs", "/dev/gdrdrv", "/dev/nvidia-fs",
                                        "/dev/cxi"};
    bool found = false;
    DIR *open_files = opendir("/proc/self/fd");
    for (struct dirent *entry; open_files && !found && (entry = readdir(open_files));) {
        char target[32] = "";
        if (readlinkat(dirfd(open_files), entry->d_name, target, sizeof target - 1) < 0) continue;
        for (size_t i = 0; i < sizeof files / sizeof *files; i++)
            found |= !strncmp(target, files[i], strlen(files[i]));
    }
    if (open_files) closedir(open_files);
    return found;
}

void survey(Report *report) {
    report->movable_bytes = report->unpinned_bytes = report->fixed_bytes = 0;
    report->obstacle = may_use_rdma() ? RDMA : NO_OBSTACLE;
    for (const Block *block = blocks; block; block = block->next) {
        *(is_movable(block) ? &report->movable_bytes : &report->fixed_bytes) += block->bytes;
        if (is_movable(block) && !block->on_host) report->unpinned_bytes += block->bytes;
        if (block->kind == MANAGED) report->obstacle = MANAGED_MEMORY;
    }
}
