#include <cuda/std/chrono>

#include "core/launch.cuh"
#include "kernels/hold/hold.h"

namespace tigon {
namespace {

__global__ void hold_multiprocessors(const volatile int32_t* release, int64_t max_nanoseconds) {
  using Clock = cuda::std::chrono::system_clock;
  const auto deadline = Clock::now() + cuda::std::chrono::nanoseconds(max_nanoseconds);
  while (*release == 0 && Clock::now() < deadline) __nanosleep(2000);
}

}  // namespace

void run(const HoldMultiprocessors& op, const Gpu& gpu) {
  constexpr int kNcclClusterSize = 4;
  // A block takes all of its SM's shared memory, whatever TIGON_KERNELS allows other kernels.
  Gpu whole = gpu;
  int device = 0;
  check(cudaGetDevice(&device));
  check(cudaDeviceGetAttribute(&whole.capabilities.shared_bytes, cudaDevAttrMaxSharedMemoryPerBlockOptin,
                               device));
  const bool is_clustered = can_use_clusters(gpu) && op.count % kNcclClusterSize == 0;
  launch(whole, hold_multiprocessors,
         {dim3(op.count), 1, whole.capabilities.shared_bytes, is_clustered ? kNcclClusterSize : 1U},
         op.release, static_cast<int64_t>(op.max_seconds * 1e9));
}

}  // namespace tigon
