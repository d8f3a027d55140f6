#pragma once

#include "core/access.h"
#include "kernels/pixels/pixels.h"

namespace tigon {

template <class A>
struct NormalizePack {
  NormalizePixels op;

  TIGON_INLINE void operator()(int64_t row, int64_t col) const {
    const int plane = static_cast<int>(col) / op.area;
    const int index = plane / op.frames;
    const NormalizePixels::Channel channel = index == 0 ? op.red : (index == 1 ? op.green : op.blue);
    const int64_t source = op.still ? row * 3 + index : row * 3 * op.frames + plane;
    const auto bytes =
        *reinterpret_cast<const Pack<uint8_t, A::width>*>(op.bytes + (source - plane) * op.area + col);
    Floats<A::width> values;
    // This divides, and does not multiply by an inverse, so that the floats equal the image processor's.
    TIGON_UNROLL
    for (int i = 0; i < A::width; ++i) values[i] = (bytes.values[i] - channel.mean) / channel.deviation;
    A::store(op.out, row, col, values);
  }
};

template <class Backend>
void run_loops(const NormalizePixels& op, const Backend& backend) {
  const auto loop = [&]<class A>(A) {
    for_each_pack<A::width>(backend, op.out.rows, op.out.cols, NormalizePack<A>{op});
  };
  // A pack must lie within one plane.
  if (op.area % 8 != 0 || reinterpret_cast<uintptr_t>(op.bytes) % 8 != 0) return loop(RaggedAccess{});
  with_access({op.out}, loop);
}

}  // namespace tigon
