// The chunked delta rule with stmatrix, and with pipelines as deep as Hopper's shared memory allows.
#include <cute/arch/copy_sm90.hpp>

#include "kernels/delta/simt.cuh"

namespace tigon::delta {
namespace {

struct Sm90 : Sm80 {
  static constexpr bool kPortable = false;
  static constexpr int kSharedBytes = kSm90Needs.shared_bytes;

  static __device__ __forceinline__ void sync() { asm volatile("bar.sync 0;" ::: "memory"); }

  template <bool kTransposed>
  static __device__ __forceinline__ void stmatrix(const uint32_t* from, BFloat16* row) {
    using Atom = std::conditional_t<kTransposed, cute::SM90_U16x8_STSM_T, cute::SM90_U32x4_STSM_N>;
    Atom::copy(from[0], from[1], from[2], from[3], *reinterpret_cast<cute::uint128_t*>(row));
  }
};

}  // namespace

void run_sm90(const ChunkedDeltaRule& op, const Gpu& gpu) { run_on<Sm90>(gpu, op); }
void run_sm90(const ChunkedDeltaRuleBackward& op, const Gpu& gpu) { run_on<Sm90>(gpu, op); }

}  // namespace tigon::delta
