// Kernel launches, and the GPU's generic loops and teams. A team is the threads that cooperate on one row.
// core/threads.h has the CPU's loops under the same names.
#pragma once

#include <cuda_runtime.h>

#include <algorithm>
#include <array>
#include <stdexcept>
#include <string>

#include "core/arithmetic.h"
#include "core/backend.h"

namespace tigon {

constexpr int kWarpSize = 32;
constexpr unsigned kAllLanes = 0xffffffffU;

inline void check(cudaError_t status) {
  if (status != cudaSuccess) throw std::runtime_error(std::string("CUDA: ") + cudaGetErrorString(status));
}

inline cudaStream_t stream_of(const Gpu& gpu) { return static_cast<cudaStream_t>(gpu.stream); }

struct Grid {
  dim3 blocks;
  dim3 threads;
  int64_t shared_bytes = 0;
  unsigned cluster = 1;
  // Enables programmatic dependent launch on Hopper, so that the launch overlaps the end of the previous
  // kernel. The kernel must then begin with wait_for_previous_kernel.
  bool programmatic_launch = false;
};

// Lets the next kernel start, if it has a programmatic launch.
inline __device__ void launch_dependents() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.launch_dependents;");
#endif
}

// Waits until the previous kernel has ended, and its writes are visible.
inline __device__ void wait_for_dependencies() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

inline __device__ void wait_for_previous_kernel() {
  launch_dependents();
  wait_for_dependencies();
}

// A GPU that has clusters may be running code that was built for an older architecture. This function is
// static because each source file has its own list of architectures.
static inline bool can_use_clusters(const Gpu& gpu) {
  return gpu.capabilities.clusters &&
         std::ranges::count(std::to_array({__CUDA_ARCH_LIST__}), 10 * gpu.architecture) > 0;
}

template <class Kernel>
void allow_shared_bytes(Kernel kernel, int64_t bytes) {
  if (bytes > 32 * 1024)
    check(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, bytes));
}

template <class... Parameters, class... Arguments>
void launch(const Gpu& gpu, void (*kernel)(Parameters...), const Grid& grid, const Arguments&... arguments) {
  if (grid.blocks.x == 0 || grid.blocks.y == 0) return;
  if (grid.shared_bytes > gpu.capabilities.shared_bytes) {
    throw std::runtime_error("A kernel needs " + std::to_string(grid.shared_bytes) +
                             " bytes of shared memory, more than this GPU offers");
  }
  allow_shared_bytes(kernel, grid.shared_bytes);
  cudaLaunchAttribute attributes[2]{};
  unsigned count = 0;
  if (grid.cluster > 1) {
    attributes[count].id = cudaLaunchAttributeClusterDimension;
    attributes[count++].val.clusterDim = {grid.cluster, 1, 1};
  }
  if (grid.programmatic_launch && can_use_clusters(gpu)) {
    attributes[count].id = cudaLaunchAttributeProgrammaticStreamSerialization;
    attributes[count++].val.programmaticStreamSerializationAllowed = 1;
  }
  const cudaLaunchConfig_t config{grid.blocks,    grid.threads, static_cast<size_t>(grid.shared_bytes),
                                  stream_of(gpu), attributes,   count};
  check(cudaLaunchKernelEx(&config, kernel, arguments...));
}

struct WarpTeam {
  using Sum = float;
  static constexpr int size = kWarpSize;
  static __device__ int lane() { return threadIdx.x % kWarpSize; }

  // Sums within aligned groups of `lanes`, a power of two.
  static __device__ float sum(float value, int lanes = kWarpSize) {
    for (int step = lanes / 2; step > 0; step /= 2) value += __shfl_xor_sync(kAllLanes, value, step);
    return value;
  }
  static __device__ float max(float value) {
    for (int step = kWarpSize / 2; step > 0; step /= 2)
      value = fmaxf(value, __shfl_xor_sync(kAllLanes, value, step));
    return value;
  }
  static __device__ int min(int value) { return __reduce_min_sync(kAllLanes, value); }
};

// A team that is a whole block of at most kThreads threads.
template <int kThreads>
struct BlockTeam {
  using Sum = float;
  static constexpr int size = kThreads;
  static __device__ int lane() { return threadIdx.x; }
  static __device__ float sum(float value) { return WarpTeam::sum(across_warps(WarpTeam::sum(value), 0.0F)); }
  static __device__ float max(float value) {
    return WarpTeam::max(across_warps(WarpTeam::max(value), -INFINITY));
  }

 private:
  // Gives lane i the value of warp i.
  static __device__ float across_warps(float value, float identity) {
    __shared__ float values[kWarpSize];
    __syncthreads();
    if (WarpTeam::lane() == 0) values[threadIdx.x / kWarpSize] = value;
    __syncthreads();
    return WarpTeam::lane() * kWarpSize < blockDim.x ? values[WarpTeam::lane()] : identity;
  }
};

constexpr int kLoopThreads = 256;

inline __device__ int64_t global_thread() { return int64_t{blockIdx.x} * blockDim.x + threadIdx.x; }

template <int kWidth, class Body>
__global__ void __launch_bounds__(kLoopThreads) pack_loop(int64_t rows, int64_t packs, Body body) {
  wait_for_previous_kernel();
  const int64_t index = global_thread();
  if (index < rows * packs) body(index / packs, index % packs * kWidth);
}

template <class Body>
__global__ void __launch_bounds__(kLoopThreads) row_loop(int64_t rows, Body body) {
  wait_for_previous_kernel();
  const int64_t row = global_thread() / kWarpSize;
  if (row < rows) body(WarpTeam{}, row);
}

// Many loops are too short to amortise the gap between two ordinary launches.
inline Grid loop_grid(int64_t threads) {
  return {
      .blocks = dim3(ceil_div(threads, kLoopThreads)), .threads = kLoopThreads, .programmatic_launch = true};
}

template <int kWidth, class Body>
void for_each_pack(const Gpu& gpu, int64_t rows, int64_t cols, const Body& body) {
  const int64_t packs = cols / kWidth;
  launch(gpu, pack_loop<kWidth, Body>, loop_grid(rows * packs), rows, packs, body);
}

template <class Body>
void for_each_row(const Gpu& gpu, int64_t rows, int64_t /*cols*/, const Body& body) {
  launch(gpu, row_loop<Body>, loop_grid(rows * kWarpSize), rows, body);
}

}  // namespace tigon
