#include "tally.h"

#include <fcntl.h>
#include <stdbool.h>
#include <stdint.h>
#include <sys/mman.h>
#include <unistd.h>

#include "agent.h"
#include "caps.h"
#include "driver.h"

typedef struct {
    _Atomic uint64_t launches, peak_bytes, largest_bytes, asking_bytes, refused_bytes, cap_bytes;
} Tally;

static Tally *_Atomic tally;
static _Atomic uint64_t asked_bytes;
static _Atomic bool was_refused;

void open_tally(void) {
    char path[JOB_PATH_BYTES];
    int file = !tally && job_path(path, "tally") ? open(path, O_RDWR | O_CLOEXEC) : -1;
    if (file < 0) return;
    if (lseek(file, 0, SEEK_END) == sizeof(Tally)) {
        Tally *mapped = mmap(NULL, sizeof(Tally), PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
        if (mapped != MAP_FAILED) tally = mapped;
    }
    close(file);
}

/* A process that goes on has got over its own refusal. Another may have died of its one. */
static void clear_refusal(void) {
    if (!was_refused) return;
    was_refused = false;
    tally->refused_bytes = 0;
}

void tally_launch(void) {
    if (!tally) return;
    tally->launches++;
    clear_refusal();
}

void tally_request(size_t bytes, size_t in_all) {
    asked_bytes = bytes;
    if (tally) tally->asking_bytes = in_all;
}

static void raise_to(_Atomic uint64_t *most, uint64_t bytes) {
    if (bytes > *most) *most = bytes;
}

/* A later success clears a refusal, since PyTorch then frees its cache and asks again. */
int tally_answer(int result) {
    if (!tally) return result;
    if (result == OUT_OF_MEMORY && tally->asking_bytes && (was_refused || !tally->refused_bytes)) {
        was_refused = true;
        tally->refused_bytes = tally->asking_bytes;
    }
    if (!result) {
        clear_refusal();
        raise_to(&tally->largest_bytes, asked_bytes);
        raise_to(&tally->peak_bytes, own_bytes() + others_bytes());
    }
    tally->asking_bytes = 0;
    return result;
}

size_t lowered_cap(void) { return tally ? tally->cap_bytes : 0; }
