// The operators for sharing a GPU's SMs with collectives.
#include "kernels/hold/hold.h"
#include "layers/call.h"

namespace tigon {
namespace {

void set_sm_margin(int64_t count) { sm_margin_setting() = static_cast<int>(count); }

void hold_multiprocessors(const Tensor& release_in, int64_t count, [[maybe_unused]] double max_seconds) {
  const Call call("hold_multiprocessors", release_in);
  [[maybe_unused]] const auto release = call.values<int32_t>(release_in, "release", 1);
  call.require(call.gpu() != nullptr, "release must be on a GPU");
  call.require(count >= 0 && count <= call.gpu()->all_multiprocessors() / 2, "count is ", count,
               ", but at most half of the GPU's SMs can be held");
#ifdef TIGON_WITH_CUDA
  run(HoldMultiprocessors{static_cast<int>(count), release.data, max_seconds}, *call.gpu());
#endif
}

}  // namespace

STABLE_TORCH_LIBRARY_FRAGMENT(tigon, library) {
  define<set_sm_margin>(library, "set_sm_margin(int count) -> ()");
  define<hold_multiprocessors>(library,
                               "hold_multiprocessors(Tensor release, int count, float max_seconds) -> ()");
}

}  // namespace tigon
