#include "tally.h"

#include <fcntl.h>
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

/* A run that goes on to launch has got over a refusal. */
void tally_launch(void) {
    if (!tally) return;
    tally->launches++;
    if (tally->refused_bytes) tally->refused_bytes = 0;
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
    if (result == OUT_OF_MEMORY && tally->asking_bytes) tally->refused_bytes = tally->asking_bytes;
    if (!result) {
        tally->refused_bytes = 0;
        raise_to(&tally->largest_bytes, asked_bytes);
        raise_to(&tally->peak_bytes, own_bytes() + others_bytes());
    }
    tally->asking_bytes = 0;
    return result;
}

size_t lowered_cap(void) { return tally ? tally->cap_bytes : 0; }
