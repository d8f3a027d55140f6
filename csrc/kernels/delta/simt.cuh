// Runs the chunked kernels on a GPU.
#pragma once

#include "core/kernel_table.h"
#include "core/sm80.cuh"
#include "kernels/delta/chunk_passes.h"

namespace tigon::delta {

// The `Simt` of tiles.h. ldmatrix and stmatrix do not tell the compiler which memory they touch, so a barrier
// must part them from any plain access to the same tile.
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
  static __device__ __forceinline__ void load_matrices(uint32_t* to, const BFloat16* row) {
    sm80::ldmatrix<kTransposed>(to, sm80::shared_address(row));
  }

  static __device__ __forceinline__ void mma(float* sums, const uint32_t* a, const uint32_t* b) {
    sm80::mma<BFloat16>(sums, a, b[0], b[1]);
  }

  static __device__ __forceinline__ void copy(void* to, const void* from, bool real) {
    sm80::cp_async(sm80::shared_address(to), from, real);
  }
  static __device__ __forceinline__ void prefetch(const void* address) { sm80::prefetch_to_l2(address); }
  static __device__ __forceinline__ void commit() { sm80::commit_copies(); }
  template <int kPending>
  static __device__ __forceinline__ void await() {
    sm80::wait_for_copies<kPending>();
  }
};

template <class Kernel>
__global__ void __launch_bounds__(Kernel::kThreads, Kernel::kResident)
    delta_pass(const __grid_constant__ Kernel kernel) {
  extern __shared__ uint4 memory[];
  kernel(*reinterpret_cast<typename Kernel::Shared*>(memory), static_cast<int>(blockIdx.x));
}

template <class Simt, class Op>
void run_on(const Gpu& gpu, const Op& op) {
  delta::run_passes<Simt>(op, gpu.multiprocessors, [&]<class Kernel>(const Kernel& kernel) {
    constexpr int64_t kBytes = sizeof(typename Kernel::Shared);
    static_assert(kBytes <= Simt::kSharedBytes);
    launch(gpu, delta_pass<Kernel>, {dim3(kernel.blocks()), Kernel::kThreads, kBytes}, kernel);
  });
}

}  // namespace tigon::delta
