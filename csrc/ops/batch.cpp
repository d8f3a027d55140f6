// The batch builder's operators, which take and return CPU tensors. The headers in batch/ define them.
#include <algorithm>

#include "batch/balancing.h"
#include "batch/bins.h"
#include "batch/forks.h"
#include "batch/media.h"
#include "batch/prefixes.h"
#include "layers/call.h"

namespace tigon {
namespace {

// A call on the CPU. It keeps alive the tensors that its spans point into.
class HostCall : public Call {
 public:
  HostCall(const char* name, const Tensor& first) : Call(name, first) {
    require(first.is_cpu(), "batches are built on the CPU");
  }

  Numbers numbers(const OptionalTensor& tensor, const char* name) {
    held_.push_back(values<int64_t>(tensor, name));
    return {held_.back().data, static_cast<size_t>(held_.back().size)};
  }

  template <class T>
  Tensor tensor(const std::vector<T>& values, const Shape& shape) const {
    const auto result = empty<T>(shape);
    std::ranges::copy(values, result.data);
    return result.tensor();
  }

  template <class T>
  Tensor tensor(const std::vector<T>& values) const {
    return tensor(values, {std::ssize(values)});
  }

 private:
  std::vector<Values<int64_t>> held_;
};

std::tuple<Tensor, Tensor, Tensor> find_samples_op(const Tensor& mask, const OptionalTensor& positions,
                                                   const OptionalTensor& cu_seqlens) {
  HostCall call("find_samples", mask);
  call.require(mask.dim() == 2, "the mask must be [rows, tokens]");
  const Samples samples =
      find_samples({mask.size(0), mask.size(1), call.numbers(mask, "attention_mask"),
                    call.numbers(positions, "position_ids"), call.numbers(cu_seqlens, "cu_seq_lens_q")});
  return {call.tensor(samples.source), call.tensor(invert(samples.source, mask.numel())),
          call.tensor(samples.lengths)};
}

Tensor shift_labels_op(const Tensor& labels, const std::vector<int64_t>& lengths) {
  HostCall call("shift_labels", labels);
  return call.tensor(shift_labels(call.numbers(labels, "labels"), lengths));
}

std::tuple<Tensor, Tensor, Tensor> select_targets_op(const Tensor& labels, int64_t vocabulary) {
  HostCall call("select_targets", labels);
  const Targets targets = select_targets(call.numbers(labels, "labels"), vocabulary);
  return {call.tensor(targets.rows), call.tensor(invert(targets.rows, labels.numel())),
          call.tensor(targets.tokens)};
}

std::tuple<Tensor, Tensor, Tensor> place_media_op(const Tensor& tokens, const std::vector<int64_t>& lengths,
                                                  const OptionalTensor& image_grids,
                                                  const OptionalTensor& video_grids, int64_t image_token,
                                                  int64_t video_token, int64_t merge) {
  HostCall call("place_media", tokens);
  const MediaKind images{"image", image_token,
                         read_grids(call.numbers(image_grids, "image_grid_thw"), merge)};
  const MediaKind videos{"video", video_token,
                         read_grids(call.numbers(video_grids, "video_grid_thw"), merge)};
  const MediaLayout layout = place_media(call.numbers(tokens, "input_ids"), lengths, images, videos, merge);
  return {call.tensor(layout.positions, {3, tokens.numel()}), call.tensor(layout.feature_of_token),
          call.tensor(invert(layout.feature_of_token, layout.features))};
}

std::tuple<Tensor, Tensor, Tensor, Tensor> place_patches_op(const Tensor& grids, int64_t merge,
                                                            int64_t side) {
  HostCall call("place_patches", grids);
  const PatchLayout layout = place_patches(read_grids(call.numbers(grids, "grid_thw"), merge), merge, side);
  const int64_t patches = std::ssize(layout.taps) / 4;
  return {call.tensor(layout.positions, {2, patches}), call.tensor(layout.taps, {patches, 4}),
          call.tensor(layout.weights, {patches, 4}), call.tensor(layout.frame_lengths)};
}

Tensor share_prefixes_op(const Tensor& keys, const std::vector<int64_t>& lengths,
                         const std::vector<int64_t>& limits) {
  HostCall call("share_prefixes", keys);
  return call.tensor(share_prefixes(call.numbers(keys, "keys"), lengths, limits));
}

std::tuple<Tensor, Tensor, Tensor, Tensor> fork_sequences_op(const Tensor& row_of_token,
                                                             const Tensor& cu_seqlens) {
  HostCall call("fork_sequences", row_of_token);
  const ForkedSequences forked =
      fork_sequences(call.numbers(row_of_token, "row_of_token"), call.numbers(cu_seqlens, "cu_seqlens"));
  return {call.tensor(forked.tokens), call.tensor(forked.cu_seqlens), call.tensor(forked.children),
          call.tensor(forked.level_ends)};
}

Tensor fill_bins_op(const Tensor& lengths, int64_t capacity) {
  HostCall call("fill_bins", lengths);
  return call.tensor(fill_bins(call.numbers(lengths, "lengths"), capacity));
}

Tensor balance_micro_batches_op(const Tensor& costs, int64_t ranks, int64_t size) {
  HostCall call("balance_micro_batches", costs);
  return call.tensor(balance_micro_batches(call.numbers(costs, "costs"), ranks, size));
}

}  // namespace

STABLE_TORCH_LIBRARY_FRAGMENT(tigon, library) {
  define<find_samples_op>(
      library,
      "find_samples(Tensor mask, Tensor? positions, Tensor? cu_seqlens) -> (Tensor, Tensor, Tensor)");
  define<share_prefixes_op>(library, "share_prefixes(Tensor keys, int[] lengths, int[] limits) -> Tensor");
  define<fork_sequences_op>(
      library, "fork_sequences(Tensor row_of_token, Tensor cu_seqlens) -> (Tensor, Tensor, Tensor, Tensor)");
  define<fill_bins_op>(library, "fill_bins(Tensor lengths, int capacity) -> Tensor");
  define<balance_micro_batches_op>(library,
                                   "balance_micro_batches(Tensor costs, int ranks, int size) -> Tensor");
  define<shift_labels_op>(library, "shift_labels(Tensor labels, int[] lengths) -> Tensor");
  define<select_targets_op>(library,
                            "select_targets(Tensor labels, int vocabulary) -> (Tensor, Tensor, Tensor)");
  define<place_media_op>(
      library,
      "place_media(Tensor tokens, int[] lengths, Tensor? image_grids, Tensor? video_grids, int image_token, "
      "int video_token, int merge) -> (Tensor, Tensor, Tensor)");
  define<place_patches_op>(
      library, "place_patches(Tensor grids, int merge, int side) -> (Tensor, Tensor, Tensor, Tensor)");
}

}  // namespace tigon
