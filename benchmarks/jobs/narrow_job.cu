// Two kernels for three seconds: 12 blocks for three quarters of the time, and 264 for the rest.
#include <chrono>

__device__ void spin(long long cycles) {
    for (long long start = clock64(); clock64() - start < cycles;) {}
}
__global__ void narrow() { spin(3000000); }
__global__ void wide() { spin(1000000); }

int main() {
    cudaFree(0);
    auto end = std::chrono::steady_clock::now() + std::chrono::seconds(3);
    while (std::chrono::steady_clock::now() < end) {
        narrow<<<12, 128>>>();
        wide<<<264, 128>>>();
        cudaDeviceSynchronize();
    }
    return cudaGetLastError();
}
