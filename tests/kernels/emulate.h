// Runs CUDA kernels on the CPU for the tests: a block is real threads with real barriers, and blocks run in turn.
#include <algorithm>
#include <atomic>
#include <barrier>
#include <cmath>
#include <cstddef>
#include <thread>
#include <utility>
#include <vector>

#define __global__
#define __device__
#define __launch_bounds__(...)
#define __shared__ static  // one block at a time, so one copy serves

struct Index {
  unsigned x, y;
};
static thread_local Index threadIdx, blockIdx;
static Index gridDim;
static std::barrier<>* block_barrier;
static std::atomic<int> votes[3];
static thread_local unsigned ballot;

using std::max, std::min;
inline float rsqrtf(float x) { return 1 / std::sqrt(x); }
inline void __syncthreads() { block_barrier->arrive_and_wait(); }
inline void __threadfence() { std::atomic_thread_fence(std::memory_order_seq_cst); }

// Three boxes in rotation: the next is emptied while the last may still be read.
inline int __syncthreads_or(int vote) {
  const unsigned box = ballot++ % 3;
  if (threadIdx.x == 0) votes[(box + 1) % 3] = 0;
  if (vote) votes[box] = 1;
  __syncthreads();
  return votes[box];
}

inline unsigned atomicInc(unsigned* address, unsigned limit) {
  std::atomic_ref<unsigned> cell(*address);
  unsigned old = cell;
  while (!cell.compare_exchange_weak(old, old >= limit ? 0 : old + 1)) {
  }
  return old;
}

template <class... Pointers>
void launch(void (*kernel)(Pointers...), unsigned blocks, unsigned frames, unsigned threads, void** arguments) {
  std::barrier<> barrier(threads);
  block_barrier = &barrier, gridDim = {blocks, frames}, votes[0] = 0;
  std::vector<std::jthread> pool;
  for (unsigned t = 0; t < threads; ++t)
    pool.emplace_back([=] {
      threadIdx = {t, 0};
      for (unsigned block = blocks * frames; block-- > 0;) {  // backwards: a kernel may assume no order
        blockIdx = {block % blocks, block / blocks};
        [&]<size_t... I>(std::index_sequence<I...>) {
          kernel(static_cast<Pointers>(arguments[I])...);
        }(std::index_sequence_for<Pointers...>{});
        __syncthreads();
      }
    });
}

#define EXPORT(kernel)                                                                                 \
  extern "C" void launch_##kernel(unsigned blocks, unsigned frames, unsigned threads, void** arguments) { \
    launch(kernel, blocks, frames, threads, arguments);                                                \
  }
