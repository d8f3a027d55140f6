#include "plan/holdings.h"

#include <algorithm>

#include "kernels/quantize/quantize.h"

namespace tigon {
namespace {

bool is_of_experts(const Weights& weights) {
  return weights.kind == Kind::bank || weights.kind == Kind::bank_adapter;
}

Matrices& matrices_at(Holdings& holdings, int64_t place) {
  if (place == kTower) return holdings.tower;
  if (place == kMergers) return holdings.mergers;
  return place == kHead ? holdings.head : holdings.text;
}

void add_work(const Job& job, const Weights& weights, Holdings& holdings) {
  if (weights.is_reference != 0 || weights.place == kEmbedding) return;
  Matrices& matrices = matrices_at(holdings, weights.place);
  if (weights.kind == Kind::matrix) {
    matrices.dense += weights.elements;
    matrices.dense_trained += weights.elements * weights.trains;
  } else if (weights.kind == Kind::bank) {
    matrices.banks += weights.elements;
    matrices.banks_trained += weights.elements * weights.trains;
  }
  const StackShape& text = job.model.text;
  matrices.adapted_width +=
      weights.adapted_width * (is_of_experts(weights) ? static_cast<double>(text.top_k) / text.experts : 1);
}

void add_storage(const Job& job, const Sizes& sizes, const Weights& weights, Holdings& holdings) {
  if (weights.is_tied != 0 && weights.place == kHead && sizes.pipeline == 1) return;
  const bool is_spread = is_of_experts(weights) && sizes.expert > 1;
  const int64_t cuts = is_spread ? sizes.expert : weights.is_split != 0 ? sizes.tensor : 1;
  const int64_t shards = weights.is_sharded == 0 ? 1 : is_spread ? sizes.bank_shard : sizes.shard;
  const double elements = static_cast<double>(weights.elements) / cuts;
  if (weights.bits != 0) {
    const double packed = elements / kQuantizedBlock * quantized_block_bytes(weights.bits);
    const double expanded = elements * job.model.element_bytes;
    holdings.quantized_bytes += packed;
    holdings.expanded_bytes += expanded;
    (is_of_experts(weights) ? holdings.text.bank_expanding_bytes : holdings.text.dense_expanding_bytes) +=
        packed + expanded;
    return;
  }
  (weights.trains != 0 ? holdings.trained : holdings.frozen) += elements / shards;
  Pooled& pooled = is_spread ? holdings.banks : holdings.dense;
  if (shards == 1) {
    pooled.whole += elements * weights.trains;
    return;
  }
  pooled.gathered += elements;
  if (weights.is_reference == 0) holdings.decoded_with += elements;
  pooled.scattered += elements * weights.trains;
  const bool is_block = weights.place == kTower || weights.place >= kFirstLayer;
  if (is_block && !is_spread && weights.is_reference == 0) pooled.in_blocks += elements;
}

}  // namespace

Matrices& Matrices::operator+=(const Matrices& other) {
  dense += other.dense;
  dense_trained += other.dense_trained;
  banks += other.banks;
  banks_trained += other.banks_trained;
  adapted_width += other.adapted_width;
  dense_expanding_bytes += other.dense_expanding_bytes;
  bank_expanding_bytes += other.bank_expanding_bytes;
  return *this;
}

Pooled& Pooled::operator+=(const Pooled& other) {
  gathered += other.gathered;
  in_blocks += other.in_blocks;
  scattered += other.scattered;
  whole += other.whole;
  return *this;
}

Holdings& Holdings::operator+=(const Holdings& other) {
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
  expanded_bytes = std::max(expanded_bytes, other.expanded_bytes);
  dense += other.dense;
  banks += other.banks;
  decoded_with += other.decoded_with;
  gathering_bytes = std::max(gathering_bytes, other.gathering_bytes);
  return *this;
}

Inventory::Inventory(const Job& job, const Sizes& sizes)
    : ranks_(sizes.pipeline), places_(kFirstLayer + job.model.text.blocks) {
  for (const Weights& weights : job.weights) {
    add_work(job, weights, places_[weights.place]);
    add_storage(job, sizes, weights, places_[weights.place]);
  }
  for (int64_t place = 0; place < std::ssize(places_); ++place) {
    Holdings& here = places_[place];
    const double each =
        place == kEmbedding || place == kHead ? job.reserves.end_bytes : job.reserves.layer_bytes;
    here.gathering_bytes = each * std::max(here.dense.gathered, here.banks.gathered);
  }
  places_[kTower].gathering_bytes /= std::max<int64_t>(1, job.model.vision.blocks);
  places_[kEmbedding].is_first = true;
  places_[kHead].is_last = true;
  for (int64_t layer = 0; layer < job.model.text.blocks; ++layer) {
    places_[kFirstLayer + layer].layers = 1;
    places_[kFirstLayer + layer].recurrent_layers = job.is_recurrent[layer];
  }
}

std::vector<Holdings> Inventory::of_ranks(std::span<const int64_t> stages,
                                          std::vector<int64_t>& counts) const {
  std::vector<Holdings> ranks(ranks_);
  for (const Place place : {kTower, kMergers, kEmbedding}) ranks.front() += places_[place];
  ranks.back() += places_[kHead];
  auto layer = places_.begin() + kFirstLayer;
  for (size_t stage = 0; stage < stages.size(); ++stage) {
    for (int64_t count = 0; count < stages[stage]; ++count) ranks[stage % ranks_] += *layer++;
  }

  std::vector<Holdings> distinct;
  counts.clear();
  for (const Holdings& rank : ranks) {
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
