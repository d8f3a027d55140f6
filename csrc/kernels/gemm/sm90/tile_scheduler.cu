#include <map>
#include <mutex>
#include <tuple>

#include "kernels/gemm/sm90/tile_scheduler.cuh"

namespace tigon::sm90 {
namespace {

constexpr size_t kMaxQueues = 1 << 15;

__device__ TileCounters tile_counters[kMaxQueues];

// Kernels can share counters if they run one after another. That holds for a stream's kernels, and for those
// that one CUDA graph captured from a stream, wherever the graph is replayed. Returns null if no counters are
// left.
TileCounters* counters_for(const Gpu& gpu) {
  int device = 0;
  cudaStreamCaptureStatus status{};
  unsigned long long id = 0;
  check(cudaGetDevice(&device));
  check(cudaStreamGetCaptureInfo(stream_of(gpu), &status, &id));
  const bool is_captured = status != cudaStreamCaptureStatusNone;
  if (!is_captured) check(cudaStreamGetId(stream_of(gpu), &id));
  const std::tuple queue{device, is_captured, id, gpu.stream};

  static std::mutex mutex;
  static std::map<std::remove_const_t<decltype(queue)>, TileCounters*> counters;
  const std::scoped_lock lock(mutex);
  if (const auto found = counters.find(queue); found != counters.end()) return found->second;
  if (counters.size() == kMaxQueues) return nullptr;
  void* first = nullptr;
  check(cudaGetSymbolAddress(&first, tile_counters));
  TileCounters* const unused = static_cast<TileCounters*>(first) + counters.size();
  return counters[queue] = unused;
}

}  // namespace

TileSchedule TileSchedule::dynamic(const Gpu& gpu) {
  TileSchedule schedule = round_robin(gpu);
  schedule.counters = counters_for(gpu);
  if (schedule.counters != nullptr) schedule.clusters = gpu.all_multiprocessors() / kClusterSize;
  return schedule;
}

}  // namespace tigon::sm90
