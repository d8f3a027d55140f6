#include <map>
#include <mutex>

#include "core/launch.cuh"

namespace tigon::sm90 {
namespace {

constexpr size_t kMaxStreams = 256;  // Any further streams get no counter, and so a round-robin schedule.

__device__ int tile_counters[kMaxStreams];

}  // namespace

int* tile_counter_of(const Gpu& gpu) {
  cudaStreamCaptureStatus capture{};
  check(cudaStreamIsCapturing(stream_of(gpu), &capture));
  if (capture != cudaStreamCaptureStatusNone) return nullptr;
  std::pair<int, unsigned long long> stream;
  check(cudaGetDevice(&stream.first));
  check(cudaStreamGetId(stream_of(gpu), &stream.second));

  static std::mutex mutex;
  static std::map<decltype(stream), int*> counters;
  const std::scoped_lock lock(mutex);
  if (const auto found = counters.find(stream); found != counters.end()) return found->second;
  if (counters.size() == kMaxStreams) return nullptr;
  void* first = nullptr;
  check(cudaGetSymbolAddress(&first, tile_counters));
  int* const counter = static_cast<int*>(first) + counters.size();
  return counters[stream] = counter;
}

}  // namespace tigon::sm90
