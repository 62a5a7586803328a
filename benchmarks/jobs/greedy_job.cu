// greedy_job.py, in plain CUDA.
#include <chrono>
#include <cstdio>

__global__ void spin(long long cycles) {
    for (long long start = clock64(); clock64() - start < cycles;) {}
}

int main() {
    size_t left, total;
    if (cudaMemGetInfo(&left, &total)) return 1;
    setvbuf(stdout, nullptr, _IOLBF, 0);
    printf("%zu\n", total);
    getchar();
    auto end = std::chrono::steady_clock::now() + std::chrono::seconds(1);
    while (std::chrono::steady_clock::now() < end) {
        spin<<<4096, 256>>>(100000);
        cudaDeviceSynchronize();
    }
    puts("worked");
    for (void *held; !cudaMalloc(&held, 1 << 26);) {}
    puts(cudaGetErrorName(cudaGetLastError()));
    while (getchar() != EOF) {}
}
