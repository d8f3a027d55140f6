#include "plan/parameters.h"

#include <algorithm>

#include "kernels/quantize/quantize.h"

namespace tigon {
namespace {

bool is_of_experts(const ParameterGroup& group) {
  return group.kind == ParameterKind::experts || group.kind == ParameterKind::expert_adapter;
}

Matrices& matrices_at(RankParameters& parameters, int64_t location) {
  if (location == kTower) return parameters.tower;
  if (location == kMergers) return parameters.mergers;
  return location == kHead ? parameters.head : parameters.text;
}

// Counts the group's part in the rank's GEMMs.
void add_work(const Job& job, const ParameterGroup& group, RankParameters& parameters) {
  if (group.is_reference || group.part == kEmbedding) return;
  Matrices& matrices = matrices_at(parameters, group.part);
  if (group.kind == ParameterKind::matrix) {
    matrices.dense += group.elements;
    matrices.dense_trained += group.trains ? group.elements : 0;
  } else if (group.kind == ParameterKind::experts) {
    matrices.experts += group.elements;
    matrices.experts_trained += group.trains ? group.elements : 0;
  }
  const StackShape& text = job.model.text;
  matrices.adapted_width +=
      group.adapted_width * (is_of_experts(group) ? static_cast<double>(text.top_k) / text.experts : 1);
}

// Counts what the rank stores, gathers and reduces of the group.
void add_storage(const Job& job, const Layout& layout, const ParameterGroup& group,
                 RankParameters& parameters) {
  if (group.is_tied && group.part == kHead && layout.pipeline == 1) return;
  const bool is_expert_parallel = is_of_experts(group) && layout.expert > 1;
  const int64_t splits = is_expert_parallel ? layout.expert : group.is_split ? layout.tensor : 1;
  const int64_t shards = !group.is_sharded ? 1 : is_expert_parallel ? layout.expert_shard : layout.shard;
  const double elements = static_cast<double>(group.elements) / splits;
  if (group.bits != 0) {
    const double packed = elements / kQuantizedBlock * quantized_block_bytes(group.bits);
    const double dequantized = elements * job.model.element_bytes;
    parameters.quantized_bytes += packed;
    parameters.dequantized_bytes += dequantized;
    (is_of_experts(group) ? parameters.text.expert_dequantize_bytes
                          : parameters.text.dense_dequantize_bytes) += packed + dequantized;
    return;
  }
  (group.trains ? parameters.trained : parameters.frozen) += elements / shards;
  SyncedElements& synced = is_expert_parallel ? parameters.experts : parameters.dense;
  if (shards == 1) {
    if (group.trains) synced.replicated += elements;
    return;
  }
  synced.gathered += elements;
  if (!group.is_reference) parameters.gathered_for_rollouts += elements;
  if (group.trains) synced.scattered += elements;
  const bool is_block = group.part == kTower || group.part == kFirstLayer;
  if (is_block && !is_expert_parallel && !group.is_reference) synced.in_blocks += elements;
}

}  // namespace

Matrices& Matrices::operator+=(const Matrices& other) {
  dense += other.dense;
  dense_trained += other.dense_trained;
  experts += other.experts;
  experts_trained += other.experts_trained;
  adapted_width += other.adapted_width;
  dense_dequantize_bytes += other.dense_dequantize_bytes;
  expert_dequantize_bytes += other.expert_dequantize_bytes;
  return *this;
}

SyncedElements& SyncedElements::operator+=(const SyncedElements& other) {
  gathered += other.gathered;
  in_blocks += other.in_blocks;
  scattered += other.scattered;
  replicated += other.replicated;
  return *this;
}

RankParameters& RankParameters::operator+=(const RankParameters& other) {
  layers += other.layers;
  recurrent_layers += other.recurrent_layers;
  is_first |= other.is_first;
  is_last |= other.is_last;
  text += other.text;
  tower += other.tower;
  mergers += other.mergers;
  head += other.head;
  frozen += other.frozen;
  trained += other.trained;
  quantized_bytes += other.quantized_bytes;
  dequantized_bytes = std::max(dequantized_bytes, other.dequantized_bytes);
  dense += other.dense;
  experts += other.experts;
  gathered_for_rollouts += other.gathered_for_rollouts;
  gather_buffer_bytes = std::max(gather_buffer_bytes, other.gather_buffer_bytes);
  return *this;
}

ParameterTable::ParameterTable(const Job& job, const Layout& layout)
    : ranks_(layout.pipeline), locations_(kFirstLayer + job.model.text.blocks) {
  for (const ParameterGroup& group : job.parameter_groups) {
    add_work(job, group, locations_[group.location()]);
    add_storage(job, layout, group, locations_[group.location()]);
  }
  for (int64_t location = 0; location < std::ssize(locations_); ++location) {
    RankParameters& here = locations_[location];
    const double bytes_per_element = location == kEmbedding || location == kHead
                                         ? job.reserves.head_gather_bytes
                                         : job.reserves.layer_gather_bytes;
    here.gather_buffer_bytes = bytes_per_element * std::max(here.dense.gathered, here.experts.gathered);
  }
  locations_[kTower].gather_buffer_bytes /= std::max<int64_t>(1, job.model.vision.blocks);
  locations_[kEmbedding].is_first = true;
  locations_[kHead].is_last = true;
  for (int64_t layer = 0; layer < job.model.text.blocks; ++layer) {
    locations_[kFirstLayer + layer].layers = 1;
    locations_[kFirstLayer + layer].recurrent_layers = job.is_recurrent[layer] ? 1 : 0;
  }
}

std::vector<RankParameters> ParameterTable::of_ranks(std::span<const int64_t> stages,
                                                     std::vector<int64_t>& counts) const {
  std::vector<RankParameters> ranks(ranks_);
  for (const Location location : {kTower, kMergers, kEmbedding}) ranks.front() += locations_[location];
  ranks.back() += locations_[kHead];
  auto layer = locations_.begin() + kFirstLayer;
  for (size_t stage = 0; stage < stages.size(); ++stage) {
    for (int64_t count = 0; count < stages[stage]; ++count) ranks[stage % ranks_] += *layer++;
  }

  std::vector<RankParameters> distinct;
  counts.clear();
  for (const RankParameters& rank : ranks) {
    const size_t index = std::ranges::find(distinct, rank) - distinct.begin();
    if (index == distinct.size()) {
      distinct.push_back(rank);
      counts.push_back(0);
    }
    ++counts[index];
  }
  return distinct;
}

}  // namespace tigon
