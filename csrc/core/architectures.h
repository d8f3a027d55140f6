// Which GPUs a build of the library can run on. An architecture is a compute capability without its dot.
#pragma once

#include <algorithm>
#include <span>

namespace tigon {

// A build has machine code for each architecture in `built`, which also runs on later minor versions. It has
// PTX for the newest of them, which the driver compiles for any later GPU.
constexpr bool has_code_for(int architecture, std::span<const int> built) {
  const auto runs = [&](int code) { return code / 10 == architecture / 10 && code <= architecture; };
  return std::ranges::any_of(built, runs) || architecture > std::ranges::max(built);
}

}  // namespace tigon
