// A job as those of parked_jobs.py, in plain CUDA. With an argument, it only launches.
#include <chrono>
#include <cstdio>
#include <cstdlib>
#include <vector>

#define CHECKED(call) \
    if (cudaError_t error = (call)) fprintf(stderr, #call ": %d\n", error), exit(1)

__global__ void mix(unsigned *to, const unsigned *from, size_t count) {
    size_t at = blockIdx.x * (size_t)blockDim.x + threadIdx.x;
    if (at < count) to[at] = 1664525 * to[at] + from[(at + 1) % count] + at;
}

__global__ void nothing() {}

static double now() {
    using namespace std::chrono;
    return duration<double>(steady_clock::now().time_since_epoch()).count();
}

int main(int words, char **) {
    const size_t count = 64 << 20, bytes = count * sizeof(unsigned), sampled = 1 << 18;
    unsigned *field, *spare, *pooled;
    size_t pitch;
    CHECKED(cudaMalloc(&field, bytes));
    CHECKED(cudaMallocPitch(&spare, &pitch, 4096, bytes / 4096));
    CHECKED(cudaMemset(field, 1, bytes));
    std::vector<unsigned> host(sampled);
    puts("ready"), fflush(stdout);
    for (double steps, seconds; scanf("%lf %lf", &steps, &seconds) == 2;) {
        long taken = 0;
        for (double end = now() + seconds; taken < steps || now() < end; taken++) {
            for (int i = 0; words > 1 && i < 100; i++) nothing<<<1, 1>>>();
            if (words > 1) continue;
            CHECKED(cudaMallocAsync(&pooled, 4096, 0));
            CHECKED(cudaMemcpyAsync(spare, field, bytes, cudaMemcpyDeviceToDevice));
            mix<<<count / 256, 256>>>(field, spare, count);
            CHECKED(cudaFreeAsync(pooled, 0));
            CHECKED(cudaStreamSynchronize(0));
        }
        const size_t apart = bytes / sampled;
        CHECKED(cudaMemcpy2D(host.data(), 4, field, apart, 4, sampled, cudaMemcpyDefault));
        unsigned long digest = 0;
        for (unsigned word : host) digest = 31 * digest + word;
        printf("%ld %lx\n", taken, digest), fflush(stdout);
    }
    CHECKED(cudaFree(field));
}
