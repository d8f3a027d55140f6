// The parameters that a rank stores under a layout, and those that its rows pass through.
#pragma once

#include <span>

#include "plan/job.h"

namespace tigon {

// The weights that GEMMs read, in elements of whole tensors. A rank that has part of a matrix has that many
// more rows for it, so its FLOPs are the same.
struct Matrices {
  double dense = 0;
  double dense_trained = 0;
  double experts = 0;
  double experts_trained = 0;
  double adapted_width = 0;  // summed over the adapters that one row meets
  // The bytes moved to dequantise this rank's weights once.
  double dense_dequantize_bytes = 0;
  double expert_dequantize_bytes = 0;

  bool operator==(const Matrices&) const = default;
  Matrices& operator+=(const Matrices& other);
};

// The elements that one group of ranks gathers and reduces, counted as they are once gathered.
struct SyncedElements {
  double gathered = 0;
  double in_blocks = 0;   // those of `gathered` that lie in text layers or vision blocks
  double scattered = 0;   // those of `gathered` that train, whose gradients are reduce-scattered
  double replicated = 0;  // those that train and are not sharded, whose gradients are all-reduced

  bool operator==(const SyncedElements&) const = default;
  SyncedElements& operator+=(const SyncedElements& other);
};

// The parameters of one rank, or of one location in the model.
struct RankParameters {
  int64_t layers = 0;
  int64_t recurrent_layers = 0;
  bool is_first = false;
  bool is_last = false;
  Matrices text;
  Matrices tower;
  Matrices mergers;
  Matrices head;
  double frozen = 0;  // elements stored on this rank
  double trained = 0;
  double quantized_bytes = 0;    // of the quantised weights, which `frozen` leaves out
  double dequantized_bytes = 0;  // of the largest layer's
  SyncedElements dense;
  SyncedElements experts;  // under expert parallelism; otherwise they count as dense
  double gathered_for_rollouts = 0;
  double gather_buffer_bytes = 0;  // for the FSDP unit that needs most

  bool operator==(const RankParameters&) const = default;
  RankParameters& operator+=(const RankParameters& other);
};

// A model's parameters under one layout, by location.
class ParameterTable {
 public:
  ParameterTable(const Job& job, const Layout& layout);

  const RankParameters& at(int64_t location) const { return locations_[location]; }

  // The parameters of the pipeline's ranks. Equal ranks are given once, and `counts` gets their numbers.
  std::vector<RankParameters> of_ranks(std::span<const int64_t> stages, std::vector<int64_t>& counts) const;

 private:
  int64_t ranks_;
  std::vector<RankParameters> locations_;
};

}  // namespace tigon
