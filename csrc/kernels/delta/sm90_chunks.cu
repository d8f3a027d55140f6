#include <cute/arch/copy_sm75.hpp>
#include <cute/arch/copy_sm80.hpp>
#include <cute/arch/copy_sm90.hpp>
#include <cute/arch/mma_sm80.hpp>

#include "core/launch.cuh"
#include "kernels/delta/chunk_passes.h"

namespace tigon {
namespace {

// The `Simt` of tiles.h. The atoms do not tell the compiler which memory they touch, so a barrier must part
// them from any plain access to the same tile.
struct Hardware {
  static __device__ __forceinline__ unsigned thread() { return threadIdx.x; }
  static __device__ __forceinline__ void sync() { __syncthreads(); }
  static __device__ __forceinline__ float shuffle(float value, int lane) {
    return __shfl_sync(kAllLanes, value, lane);
  }

  template <bool kTransposed>
  static __device__ __forceinline__ void load_matrices(uint32_t* to, const BFloat16* row) {
    using Atom = std::conditional_t<kTransposed, cute::SM75_U16x8_LDSM_T, cute::SM75_U32x4_LDSM_N>;
    Atom::copy(*reinterpret_cast<const cute::uint128_t*>(row), to[0], to[1], to[2], to[3]);
  }

  template <bool kTransposed>
  static __device__ __forceinline__ void store_matrices(const uint32_t* from, BFloat16* row) {
    using Atom = std::conditional_t<kTransposed, cute::SM90_U16x8_STSM_T, cute::SM90_U32x4_STSM_N>;
    Atom::copy(from[0], from[1], from[2], from[3], *reinterpret_cast<cute::uint128_t*>(row));
  }

  static __device__ __forceinline__ void mma(float* sums, const uint32_t* a, const uint32_t* b) {
    cute::SM80_16x8x16_F32BF16BF16F32_TN::fma(sums[0], sums[1], sums[2], sums[3], a[0], a[1], a[2], a[3],
                                              b[0], b[1], sums[0], sums[1], sums[2], sums[3]);
  }

  static __device__ __forceinline__ void copy(void* to, const void* from, bool real) {
    cute::SM80_CP_ASYNC_CACHEGLOBAL_ZFILL<cute::uint128_t>::copy(*static_cast<const cute::uint128_t*>(from),
                                                                 *static_cast<cute::uint128_t*>(to), real);
  }
  static __device__ __forceinline__ void commit() { cute::cp_async_fence(); }
  template <int kPending>
  static __device__ __forceinline__ void await() {
    asm volatile("cp.async.wait_group %0;" ::"n"(kPending) : "memory");
  }
};

template <class Kernel>
__global__ void __launch_bounds__(Kernel::kThreads, Kernel::kResident)
    delta_pass(const __grid_constant__ Kernel kernel) {
  extern __shared__ uint4 memory[];
  kernel(*reinterpret_cast<typename Kernel::Shared*>(memory), static_cast<int>(blockIdx.x));
}

template <class Op>
void run_on(const Gpu& gpu, const Op& op) {
  delta::run_passes<Hardware>(op, gpu.multiprocessors, [&]<class Kernel>(const Kernel& kernel) {
    constexpr int64_t kBytes = sizeof(typename Kernel::Shared);
    static_assert(kBytes * Kernel::kResident <= 227 * 1024);
    launch(gpu, delta_pass<Kernel>, {dim3(kernel.blocks()), Kernel::kThreads, kBytes}, kernel);
  });
}

}  // namespace

void run(const HopperDeltaRule& op, const Gpu& gpu) { run_on(gpu, op); }
void run(const HopperDeltaRuleBackward& op, const Gpu& gpu) { run_on(gpu, op); }

}  // namespace tigon
