#include "batch/packing.h"

#include <algorithm>
#include <climits>
#include <numeric>

#include "core/error.h"

namespace tigon {
namespace {

bool positions_restart(const RowLayout& layout, int64_t previous, int64_t offset) {
  if (layout.positions.empty()) return false;
  bool all_zero = true;
  for (int64_t i = offset; i < std::ssize(layout.positions); i += layout.rows * layout.width) {
    all_zero = all_zero && layout.positions[i] == 0;
  }
  return all_zero || layout.positions[offset] < layout.positions[previous];
}

}  // namespace

Samples find_samples(const RowLayout& layout) {
  const int64_t total_tokens = layout.rows * layout.width;
  require(total_tokens > 0 && total_tokens <= INT_MAX, "A batch of ", layout.rows, " x ", layout.width,
          " tokens is empty or too large");
  require(layout.mask.empty() || std::ssize(layout.mask) == total_tokens, "attention_mask has ",
          layout.mask.size(), " entries, but the input is ", layout.rows, " x ", layout.width);
  require(std::ssize(layout.positions) % total_tokens == 0, "position_ids has ", layout.positions.size(),
          " entries, but the input is ", layout.rows, " x ", layout.width);
  require(std::ranges::is_sorted(layout.cu_seqlens), "cu_seq_lens_q must not decrease");
  require(std::ranges::none_of(layout.mask, [](int64_t mark) { return mark < 0; }),
          "attention_mask has negative values. Mark real tokens with 1 and padding with 0.");
  Samples samples;
  for (int64_t offset = 0; offset < total_tokens; ++offset) {
    if (!layout.mask.empty() && layout.mask[offset] == 0) continue;
    const int64_t previous = samples.source.empty() ? -1 : samples.source.back();
    const bool continues = previous >= offset - offset % layout.width &&
                           (layout.mask.empty() || layout.mask[previous] == layout.mask[offset]) &&
                           !positions_restart(layout, previous, offset) &&
                           !std::ranges::binary_search(layout.cu_seqlens, std::ssize(samples.source));
    if (!continues) samples.lengths.push_back(0);
    ++samples.lengths.back();
    samples.source.push_back(static_cast<int32_t>(offset));
  }
  if (!layout.cu_seqlens.empty()) {
    require(layout.cu_seqlens.back() == std::ssize(samples.source), "cu_seq_lens_q ends at ",
            layout.cu_seqlens.back(), ", but the input has ", samples.source.size(), " real tokens");
  }
  return samples;
}

Indices invert(const Indices& index, int64_t size) {
  Indices inverse(size, -1);
  for (int32_t i = 0; i < std::ssize(index); ++i) {
    if (index[i] >= 0) inverse[index[i]] = i;
  }
  return inverse;
}

void check_lengths(Numbers lengths, int64_t tokens) {
  require(std::ranges::all_of(lengths, [](int64_t length) { return length > 0; }), "A sample has no tokens");
  const int64_t total = std::accumulate(lengths.begin(), lengths.end(), int64_t{0});
  require(total == tokens && total <= INT_MAX, "The samples hold ", total, " tokens, but ", tokens,
          " values came with them");
}

std::vector<int64_t> shift_labels(Numbers labels, Numbers lengths) {
  check_lengths(lengths, std::ssize(labels));
  std::vector<int64_t> shifted;
  for (const int64_t length : lengths) {
    const Numbers rest = labels.subspan(shifted.size() + 1, length - 1);
    shifted.insert(shifted.end(), rest.begin(), rest.end());
    shifted.push_back(kIgnoredLabel);
  }
  return shifted;
}

Targets select_targets(Numbers shifted_labels, int64_t vocabulary) {
  Targets targets;
  for (int32_t row = 0; row < std::ssize(shifted_labels); ++row) {
    const int64_t label = shifted_labels[row];
    if (label == kIgnoredLabel) continue;
    require(label >= 0 && label < vocabulary, "Label ", label, " is outside the vocabulary of ", vocabulary,
            ". Use ", kIgnoredLabel, " for tokens without a loss, or resize the model's embeddings.");
    targets.rows.push_back(row);
    targets.tokens.push_back(static_cast<int32_t>(label));
  }
  return targets;
}

}  // namespace tigon
