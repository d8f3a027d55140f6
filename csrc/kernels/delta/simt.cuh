// Launches the chunkwise kernels on a GPU.
#pragma once

#include "core/kernel_table.h"
#include "core/sm80.cuh"
#include "kernels/delta/chunk_launch.h"

namespace tigon::delta {

// The `Simt` of tiles.h for sm_80 and later. ldmatrix and stmatrix do not tell the compiler which memory they
// touch, so a barrier must separate them from any ordinary access to the same tile.
struct Sm80 {
  static constexpr bool kPortable = true;
  static constexpr int kSharedBytes = kPortableCapabilities.shared_bytes;

  static __device__ __forceinline__ unsigned thread() { return threadIdx.x; }
  // Unlike __syncthreads, this lets warps arrive from different branches.
  static __device__ __forceinline__ void sync() { __barrier_sync(0); }
  static __device__ __forceinline__ float shuffle(float value, int lane) {
    return __shfl_sync(kAllLanes, value, lane);
  }

  template <bool kTransposed>
  static __device__ __forceinline__ void ldmatrix(uint32_t* to, const BFloat16* row) {
    sm80::ldmatrix<kTransposed>(to, sm80::shared_address(row));
  }

  static __device__ __forceinline__ void mma(float* acc, const uint32_t* a, const uint32_t* b) {
    sm80::mma<BFloat16>(acc, a, b[0], b[1]);
  }

  static __device__ __forceinline__ void cp_async(void* to, const void* from, bool valid) {
    sm80::cp_async(sm80::shared_address(to), from, valid);
  }
  static __device__ __forceinline__ void prefetch(const void* address) { sm80::prefetch_to_l2(address); }
  static __device__ __forceinline__ void cp_async_commit() { sm80::commit_copies(); }
  template <int kPending>
  static __device__ __forceinline__ void cp_async_wait() {
    sm80::wait_for_copies<kPending>();
  }
};

template <class Kernel>
__global__ void __launch_bounds__(Kernel::kThreads, Kernel::kBlocksPerSm)
    chunk_gated_delta_rule(const __grid_constant__ Kernel kernel) {
  extern __shared__ uint4 smem[];
  kernel(*reinterpret_cast<typename Kernel::SharedStorage*>(smem), static_cast<int>(blockIdx.x));
}

template <class Simt, class Op>
void run_on(const Gpu& gpu, const Op& op) {
  delta::launch_chunked<Simt>(op, gpu.multiprocessors, [&]<class Kernel>(const Kernel& kernel) {
    constexpr int64_t kBytes = sizeof(typename Kernel::SharedStorage);
    static_assert(kBytes <= Simt::kSharedBytes);
    launch(gpu, chunk_gated_delta_rule<Kernel>, {dim3(kernel.blocks()), Kernel::kThreads, kBytes}, kernel);
  });
}

}  // namespace tigon::delta
