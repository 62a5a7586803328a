// copying_job THREADS: each makes copies, memsets, launches and waits at random for five seconds.
// All the while it meets new kernels, which CUDA then loads.
// It exits 1 on a CUDA error, or if a kernel was lost.
#include <array>
#include <chrono>
#include <cstdlib>
#include <random>
#include <thread>
#include <utility>
#include <vector>

using Clock = std::chrono::steady_clock;
constexpr size_t BYTES = 4 << 20, KERNELS = 400;
constexpr std::chrono::seconds LENGTH(5);

template <size_t N> __global__ void count(int *launches) { ++*launches; }
template <size_t... N> auto all(std::index_sequence<N...>) {
    return std::array<void (*)(int *), KERNELS>{count<N>...};
}
const auto kernels = all(std::make_index_sequence<KERNELS>());

void work(int seed) {
    std::minstd_rand random(seed);
    std::vector<char> pageable(BYTES);
    char *from, *to, *pinned;
    int *counter, launches = 0, counted = -1;
    cudaStream_t stream;
    cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking);
    cudaMalloc(&from, BYTES), cudaMalloc(&to, BYTES), cudaMallocHost(&pinned, BYTES);
    cudaMalloc(&counter, sizeof *counter), cudaMemsetAsync(counter, 0, sizeof *counter, stream);
    auto copy = [&](void *target, void *source, size_t bytes) {
        cudaMemcpyAsync(target, source, bytes, cudaMemcpyDefault, stream);
    };

    cudaGraph_t graph;
    cudaGraphExec_t replay;
    cudaStreamBeginCapture(stream, cudaStreamCaptureModeRelaxed);
    copy(to, pinned, 4096), cudaMemsetAsync(to, 0, 1003, stream);
    count<0><<<1, 1, 0, stream>>>(counter);
    cudaStreamEndCapture(stream, &graph), cudaGraphInstantiate(&replay, graph);

    for (auto began = Clock::now(), now = began; now - began < LENGTH; now = Clock::now()) {
        auto kernel = kernels[(now - began) * KERNELS / LENGTH];
        size_t bytes = 1 + random() % (1 << random() % 22);
        int choice = random() % 300;
        if (choice == 0) cudaStreamSynchronize(stream);
        else if (choice == 1) copy(pageable.data(), from, bytes);
        else if (choice < 10) cudaGraphLaunch(replay, stream), launches++;
        else if (choice < 60) copy(to, pageable.data(), bytes);
        else if (choice < 120) copy(to, pinned, bytes);
        else if (choice < 180) copy(to + random() % 4, from, bytes);
        else if (choice < 250) cudaMemsetAsync(to + random() % 4, 1, bytes, stream);
        else kernel<<<1, 1, 0, stream>>>(counter), launches++;
    }
    copy(&counted, counter, sizeof counted), cudaStreamSynchronize(stream);
    if (cudaGetLastError() || counted != launches) _Exit(1);
}

int main(int, char **arguments) {
    std::vector<std::thread> threads;
    for (int seed = 1; seed <= atoi(arguments[1]); seed++) threads.emplace_back(work, seed);
    for (auto &thread : threads) thread.join();
    return 0;
}
