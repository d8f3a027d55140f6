// The PTX instructions that the attention kernels need beyond those of core/sm80.cuh.
#pragma once

#include "core/sm80.cuh"

namespace tigon::sm80 {

// Starts to copy one float to shared memory. If it is not `valid`, this reads nothing and writes zero.
inline __device__ void cp_async_float(float* to, const float* from, bool valid) {
  asm volatile("cp.async.ca.shared.global [%0], [%1], 4, %2;" ::"r"(shared_address(to)), "l"(from),
               "r"(valid ? 4 : 0));
}

inline __device__ void atomic_add(float* to, float value) {
  asm volatile("red.relaxed.gpu.global.add.f32 [%0], %1;" ::"l"(to), "f"(value));
}

// Stops the compiler from delaying the computation of `value` until its use.
inline __device__ void compute_now(uint32_t& value) { asm volatile("" : "+r"(value)); }

// __syncthreads() for warps that run different code.
inline __device__ void sync_block() { asm volatile("bar.sync 0;" ::: "memory"); }

// A named barrier, which completes when kThreads threads have arrived or synchronised.
template <int kId, int kThreads>
struct NamedBarrier {
  static __device__ void arrive() { asm volatile("bar.arrive %0, %1;" ::"n"(kId), "n"(kThreads) : "memory"); }
  static __device__ void sync() { asm volatile("bar.sync %0, %1;" ::"n"(kId), "n"(kThreads) : "memory"); }
};

}  // namespace tigon::sm80
