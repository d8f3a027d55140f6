// Hopper's copy engine and warpgroup products, on boxes: rows of 128 bytes in the 128-byte swizzle.
#pragma once

#include <cutlass/arch/barrier.h>
#include <cutlass/arch/reg_reconfig.h>

#include <cute/arch/cluster_sm90.hpp>
#include <cute/arch/copy_sm75.hpp>
#include <cute/arch/copy_sm90.hpp>
#include <cute/arch/mma_sm90.hpp>
#include <cute/arch/mma_sm90_gmma.hpp>
#include <utility>

#include "core/tensor_map.cuh"

// ptxas serialises products that are in flight across a call, and nvcc may leave a large lambda as one.
#define TIGON_INLINE_LAMBDA __attribute__((always_inline))

namespace tigon::sm90 {

namespace gmma = cute::SM90::GMMA;

using Barrier = cutlass::arch::ClusterBarrier;
using TransferBarrier = cutlass::arch::ClusterTransactionBarrier;

constexpr int kWarpgroup = 128;
constexpr int kWarpRows = 16;  // a warp's strip of a warpgroup's 64 rows
constexpr int kStep = 16;      // the depth of one wgmma
constexpr int kBoxCols = kBoxRowBytes / sizeof(BFloat16);

// A place in a ring of buffers, with the parity that its barriers wait for.
template <int kStages>
struct PipelineState {
  int stage = 0;
  uint32_t phase = 0;

  __device__ void advance() {
    if (++stage < kStages) return;
    stage = 0;
    phase ^= 1;
  }
};

constexpr auto kLoadHint = static_cast<uint64_t>(cute::TMA::CacheHintSm90::EVICT_NORMAL);
constexpr uint16_t kBothBlocks = 0b11;

inline __device__ void load_box(const CUtensorMap& map, TransferBarrier& barrier, void* box, int col, int row,
                                int layer, bool to_both_blocks = false) {
  auto* address = reinterpret_cast<uint64_t*>(&barrier);
  if (to_both_blocks)
    return cute::SM90_TMA_LOAD_MULTICAST_3D::copy(&map, address, kBothBlocks, kLoadHint, box, col, row,
                                                  layer);
  cute::SM90_TMA_LOAD_3D::copy(&map, address, kLoadHint, box, col, row, layer);
}

inline __device__ char* swizzled(char* box, int row, int byte) {
  return box + row * kBoxRowBytes + (byte ^ (row % 8 * 16));
}

// wgmma's description of an operand that starts at `start`. Its fields count 16 bytes, so adding to it moves
// the start. An operand whose K runs down the rows continues in the next box, `box_bytes` on.
inline __device__ uint64_t smem_descriptor(const void* start, int box_bytes = 16) {
  constexpr uint64_t kSwizzle128 = uint64_t{1} << 62;
  constexpr uint64_t kEightRowsApart = uint64_t{8 * kBoxRowBytes / 16} << 32;
  return kSwizzle128 | kEightRowsApart | uint64_t{static_cast<uint32_t>(box_bytes) / 16} << 16 |
         (cute::cast_smem_ptr_to_uint(start) & 0x3ffff) / 16;
}

// Stops the compiler from moving registers' uses across the wait for a product.
template <class T, int N>
__device__ __forceinline__ void fence_registers(T (&registers)[N]) {
#pragma unroll
  for (int i = 0; i < N; ++i) cute::warpgroup_fence_operand(registers[i]);
}

// A warp's strip in registers: of each 8 columns, a thread holds two in row lane / 4, then the same two 8
// rows down. These move 16 columns of it, as four bf16 pairs, from and to a box whose first row is the
// strip's.
inline __device__ cute::uint128_t& strip_piece(char* box, int col) {
  const int lane = WarpTeam::lane();
  return *reinterpret_cast<cute::uint128_t*>(swizzled(box, lane % 16, (col + lane / 16 * 8) * 2));
}

inline __device__ void store_piece(char* box, int col, const uint32_t* pairs) {
  cute::SM90_U32x4_STSM_N::copy(pairs[0], pairs[1], pairs[2], pairs[3], strip_piece(box, col));
}

inline __device__ void load_piece(char* box, int col, uint32_t* pairs) {
  asm volatile("ldmatrix.sync.aligned.x4.m8n8.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(pairs[0]), "=r"(pairs[1]), "=r"(pairs[2]), "=r"(pairs[3])
               : "r"(cute::cast_smem_ptr_to_uint(&strip_piece(box, col)))
               : "memory");
}

// Element i of a run of bf16 pairs.
inline __device__ float widen(const uint32_t* pairs, int i) {
  return __uint_as_float(i % 2 == 0 ? pairs[i / 2] << 16 : pairs[i / 2] & 0xffff0000U);
}

template <int N>
__device__ __forceinline__ void narrow(const float* values, uint32_t (&pairs)[N]) {
#pragma unroll
  for (int i = 0; i < N; ++i) pairs[i] = narrow_pair(values[2 * i], values[2 * i + 1]);
}

}  // namespace tigon::sm90
