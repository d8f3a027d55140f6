// The memory that the delta rule block saves and allocates.
#pragma once

#include "kernels/delta/chunked.h"
#include "layers/footprint.h"

namespace tigon {

// It saves [q | k | v | z | b | a] and the recurrence's output. Off tensor cores, its intermediate tensors
// are in fp32.
inline Footprint delta_rule_footprint(const LayerShape& layer) {
  const int64_t values = layer.recurrent_value_width;
  const int64_t chunk_states = values * layer.recurrent_head_size / kChunkRows;
  const int64_t inner = 2 * (layer.convolved_width() + values + chunk_states);
  // Each chunk's triangular systems are about as large as its values.
  const int64_t recurrence = layer.delta_on_tensor_cores ? layer.bytes(inner + values)
                                                         : (inner + layer.recurrent_key_width) * kWordBytes;
  const int64_t saved =
      layer.bytes(layer.rows * (layer.convolved_width() + 2 * (values + layer.recurrent_heads)));
  return {saved, saved + layer.rows * recurrence};
}

// Returns what `saves_states` adds.
inline int64_t recurrent_state_bytes(const LayerShape& layer) {
  if (!layer.delta_on_tensor_cores) return 0;
  const int64_t values = layer.recurrent_value_width;
  const int64_t elements = layer.convolved_width() + values + values * layer.recurrent_head_size / kChunkRows;
  const int64_t per_head = kDeltaFactorsBytes / kChunkRows + 2 * kWordBytes;
  return layer.rows * (2 * elements + values / kChunkedDeltaHeadDim * per_head);
}

}  // namespace tigon
