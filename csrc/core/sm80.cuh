// The tensor-core and asynchronous-copy instructions that every GPU from sm_80 on has.
#pragma once

#include "core/dtype.h"
#include "core/launch.cuh"

namespace tigon::sm80 {

inline __device__ uint32_t shared_address(const void* pointer) {
  return static_cast<uint32_t>(__cvta_generic_to_shared(pointer));
}

// Starts to copy 16 bytes to shared memory. If they are not `valid`, it reads nothing and writes zeros.
inline __device__ void cp_async(uint32_t to, const void* from, bool valid) {
  asm volatile("cp.async.cg.shared.global.L2::128B [%0], [%1], 16, %2;" ::"r"(to), "l"(from),
               "r"(valid ? 16 : 0));
}

inline __device__ void commit_copies() { asm volatile("cp.async.commit_group;"); }

template <int kPending>
__device__ __forceinline__ void wait_for_copies() {
  asm volatile("cp.async.wait_group %0;" ::"n"(kPending) : "memory");
}

inline __device__ void prefetch_to_l2(const void* address) {
  asm volatile("prefetch.global.L2 [%0];" ::"l"(address));
}

// Loads four 8 x 8 matrices of 16-bit values. Lane 8m + r gives the address of row r of matrix m.
template <bool kTransposed>
__device__ __forceinline__ void ldmatrix(uint32_t* to, uint32_t row) {
  if constexpr (kTransposed) {
    asm volatile("ldmatrix.sync.aligned.x4.trans.m8n8.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(to[0]), "=r"(to[1]), "=r"(to[2]), "=r"(to[3])
                 : "r"(row));
  } else {
    asm volatile("ldmatrix.sync.aligned.x4.m8n8.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(to[0]), "=r"(to[1]), "=r"(to[2]), "=r"(to[3])
                 : "r"(row));
  }
}

// Computes acc[16, 8] += a[16, 16] x b[16, 8]. Lane 4g + t holds the pairs of elements that start at:
//   a:   (g, 2t), (g + 8, 2t), (g, 2t + 8) and (g + 8, 2t + 8)
//   b:   (2t, g) and (2t + 8, g)
//   acc: (g, 2t) and (g + 8, 2t)
template <class T>
__device__ __forceinline__ void mma(float* acc, const uint32_t* a, uint32_t b0, uint32_t b1) {
#define TIGON_MMA(type)                                                          \
  asm volatile("mma.sync.aligned.m16n8k16.row.col.f32." type "." type            \
               ".f32 "                                                           \
               "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};" \
               : "+f"(acc[0]), "+f"(acc[1]), "+f"(acc[2]), "+f"(acc[3])          \
               : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1))
  if constexpr (std::is_same_v<T, BFloat16>) {
    TIGON_MMA("bf16");
  } else {
    TIGON_MMA("f16");
  }
#undef TIGON_MMA
}

}  // namespace tigon::sm80
