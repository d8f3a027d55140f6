#include "plan/compute.h"

#include <algorithm>

#include "core/arithmetic.h"

namespace tigon {
namespace {

// Shares of the sustained rate, with the kernel's epilogue.
constexpr double kDenseShare = 0.93;
constexpr double kExpertShare = 0.865;
constexpr double kAttentionShare = 0.63;
// The portable kernels do not use a newer GPU's tensor cores any better, so they keep their rates on an H100.
constexpr double kPortableExpertFlops = 242e12;
constexpr double kPortableAttentionFlops = 245e12;
constexpr double kPortableShare = 0.75;
constexpr double kFp32Share = 0.064;
constexpr double kFp32AttentionShare = 0.0015;
constexpr double kFp32ExpertShare = 0.02;
// Of Hopper's FP8 products over its bf16 ones.
constexpr double kFp8DenseGain = 1.9;
constexpr double kFp8ExpertGain = 1.8;
// An assumption, the cost of quantising included.
constexpr double kMxfp8Gain = 1.5;

// Elements that a block's memory-bound kernels move, forward and backward, for each element of...
constexpr double kMovesOfStream = 24;
constexpr double kMovesOfInner = 10;    // the activation, where it is not an epilogue
constexpr double kMovesOfQueries = 15;  // around attention
constexpr double kMovesOfAdapted = 3;
constexpr double kMovesOfEncoded = 2.2;           // FP8 products' inputs and outputs
constexpr double kMovesOfEncodedForFrozen = 1.1;  // which need no second layout
constexpr double kMovesOfEncodedWeight = 5;       // Each of two passes reads it twice, and writes its codes.
constexpr double kMovesOfEmulated = 5;            // more, where the codes are expanded again
constexpr double kMovesOfGuests = 21;
constexpr double kMovesOfValues = 66;  // the delta rule's
constexpr double kMovesOfStates = 16;  // more, if it repeats them
constexpr double kMovesOfPortableValues = 1000;
// The part of reading a weight, or writing its gradient, that the product does not hide.
constexpr double kMovesOfWeight = 0.8;
constexpr double kMovesOfMasterGradient = 2.5;  // more, to add to one in fp32
constexpr double kGapSeconds = 80e-6;           // between a block's kernels
constexpr double kGapSecondsInHybrids = 500e-6;

// The host's time to launch a block's forward and backward pass. Hosts differ in this by a factor of two.
constexpr double kLaunchSeconds = 1.8e-3;
constexpr double kLaunchSecondsForExtras = 0.6e-3;  // for each of experts, adapters and the delta rule
// Waiting for the experts' counts keeps the host from running ahead of the forward pass.
constexpr double kExchangeSeconds = 4.1e-3;
// As in train/graphs.py.
constexpr double kReplayedFlops = 6e11;
constexpr double kReplayedParameters = 3e8;

struct Rates {
  double dense;
  double experts;
  double attention;
  double elements;
};

Rates rates_of(const Job& job) {
  const double flops = job.cluster.flops;
  const double elements = job.cluster.memory_rate / job.model.element_bytes;
  if (job.model.element_bytes == 4)
    return {kFp32Share * flops, kFp32ExpertShare * flops, kFp32AttentionShare * flops, elements};
  if (job.model.is_tuned != 0)
    return {kDenseShare * flops, kExpertShare * flops, kAttentionShare * flops, elements};
  return {kDenseShare * flops, std::min(kPortableShare * flops, kPortableExpertFlops),
          std::min(kPortableShare * flops, kPortableAttentionFlops), elements};
}

double widening(const Job& job, double trained) {
  return job.method.has_masters * kMovesOfMasterGradient * trained / rates_of(job).elements;
}

// The text layers or the vision blocks. Forward counts as a third of a whole pass, and so does each gradient.
class Stack {
 public:
  Stack(const Job& job, const StackShape& shape, const Matrices& matrices, double reached_share,
        const Fp8Extras& extras = {})
      : job_(job),
        shape_(shape),
        matrices_(matrices),
        extras_(extras),
        rates_(rates_of(job)),
        reached_(reached_share),
        forwards_(1.0 + job.method.more_passes) {
    if (shape.is_fp8 == 0 || (job.method.is_mxfp8 == 0 && job.model.is_tuned == 0)) return;
    rates_.dense *= job.method.is_mxfp8 != 0 ? kMxfp8Gain : kFp8DenseGain;
    rates_.experts *= job.method.is_mxfp8 != 0 ? kMxfp8Gain : kFp8ExpertGain;
  }

  double products(int64_t ways) const {
    const double passes = matrices_.dense * (forwards_ + reached_) + matrices_.dense_trained;
    const bool fuses_activation = job_.model.is_tuned != 0 || shape_.experts > 0;
    const double moves = shape_.blocks * (kMovesOfStream * shape_.width +
                                          (fuses_activation ? 0 : kMovesOfInner * shape_.inner_width)) +
                         kMovesOfAdapted * matrices_.adapted_width;
    const double sides = 4 * shape_.width + 2 * (shape_.query_width + shape_.key_width) +
                         3 * (shape_.experts > 0 ? shape_.shared_width : shape_.inner_width);
    const double gap = shape_.gates_attention != 0 ? kGapSecondsInHybrids : kGapSeconds;
    return passes * (2 * shape_.rows / rates_.dense + kMovesOfWeight / ways / rates_.elements) +
           widening(job_, matrices_.dense_trained / ways) + expanding(matrices_.dense_expanding_bytes) +
           encoding(sides, matrices_.dense / ways) +
           whole() * (shape_.rows * moves / rates_.elements + shape_.blocks * gap);
  }

  double experts(int64_t ranks) const {
    if (shape_.experts == 0) return 0;
    const double passes = matrices_.banks * (forwards_ + reached_) + matrices_.banks_trained;
    const double chosen_rows = static_cast<double>(shape_.rows * shape_.top_k) / shape_.experts;
    // Own tokens and each wave of guests read the weights anew.
    const double reads = ranks > 1 ? 3.0 / ranks : 1;
    const double touched = passes - (1 - extras_.bank_writes) * matrices_.banks_trained;
    return passes * 2 * chosen_rows / rates_.experts + touched * reads * kMovesOfWeight / rates_.elements +
           widening(job_, extras_.bank_writes * matrices_.banks_trained / ranks) +
           encoding(shape_.top_k * (3 * shape_.inner_width + shape_.width), reads * matrices_.banks) +
           (ranks > 1 ? 3 : 1) * expanding(matrices_.bank_expanding_bytes) +
           whole() * shape_.blocks * kMovesOfGuests * shape_.guest_rows * shape_.width / rates_.elements;
  }

  double mixers(bool keeps_states) const {
    const double moves = shape_.recurs_on_tensor_cores == 0
                             ? kMovesOfPortableValues
                             : kMovesOfValues + (keeps_states ? 0 : kMovesOfStates);
    const double recurrence = moves * shape_.rows * shape_.recurrent_value_width / rates_.elements;
    return whole() * (attending() * attention() + shape_.recurrent_blocks * recurrence);
  }

  double repeats(const std::vector<Recompute>& levels) const {
    std::array<double, kRecomputeLevels> seconds{};
    const double first_product = repeated_flops(shape_, Recompute::mlp);
    seconds[1] = first_product / (shape_.experts > 0 ? rates_.experts : rates_.dense) +
                 kMovesOfGuests / 4 * shape_.guest_rows * shape_.width / rates_.elements;
    const double recurrence = kMovesOfStates * shape_.recurrent_blocks * shape_.recurrent_value_width;
    const double moves = kMovesOfStream / 3 * shape_.width + recurrence / shape_.blocks;
    seconds[2] = seconds[1] + (repeated_flops(shape_, Recompute::products) - first_product) / rates_.dense +
                 moves * shape_.rows / rates_.elements;
    // Attention's backward pass is 2.5 times its forward pass.
    seconds[3] = seconds[2] + attending() * attention() / 3.5 / shape_.blocks;
    double total = 0;
    for (const Recompute level : levels) total += seconds[static_cast<size_t>(level)];
    return total;
  }

  // How long the GPU waits for the host, if its own work takes `busy`, and what follows the stack `cover`.
  double waiting(const Sizes& sizes, double busy, double cover, const std::vector<Recompute>& levels) const {
    const auto repeated = std::ranges::count_if(levels, [](auto level) { return level > Recompute::mlp; });
    if (repeated == 0 && replays(job_, sizes, shape_, matrices_)) return 0;
    const int extras = static_cast<int>(shape_.experts > 0) + static_cast<int>(matrices_.adapted_width > 0) +
                       static_cast<int>(shape_.recurrent_blocks > 0) + static_cast<int>(sizes.shard > 1) +
                       static_cast<int>(sizes.sharing() > 1);
    const double passes = whole() * shape_.blocks + repeated / 2.0;
    const double launching = passes * (kLaunchSeconds + extras * kLaunchSecondsForExtras);
    if (shape_.guest_rows == 0) return std::max(0.0, launching - busy - cover);
    const double forward = (busy - repeats(levels)) / (3 * whole());
    const double backward = busy - forwards_ * forward;
    return forwards_ * std::max(0.0, shape_.blocks * kExchangeSeconds - forward) +
           std::max(0.0, launching - backward - cover);
  }

 private:
  double whole() const { return (forwards_ + 2 * reached_) / 3; }
  double expanding(double bytes) const { return (forwards_ + reached_) * bytes / job_.cluster.memory_rate; }
  // FP8's passes over so many elements of each row in each block, and over weights that have no copy.
  double encoding(double sides, double weights) const {
    if (shape_.is_fp8 == 0 || job_.method.is_mxfp8 != 0) return 0;
    const double emulated = job_.model.is_tuned != 0 ? 0 : kMovesOfEmulated;
    const double of_rows = emulated + (shape_.keeps_codes != 0 ? kMovesOfEncoded : kMovesOfEncodedForFrozen);
    const double of_weights = emulated + (extras_.has_copies ? 0 : kMovesOfEncodedWeight);
    return whole() * (of_rows * shape_.blocks * shape_.rows * sides + of_weights * weights) / rates_.elements;
  }
  double attending() const { return shape_.blocks - shape_.recurrent_blocks; }

  double attention() const {
    const int64_t padded = shape_.heads * round_up(shape_.query_width / shape_.heads, 32);
    return 12.0 * shape_.attended_pairs * padded / rates_.attention +
           kMovesOfQueries * shape_.rows * shape_.query_width / rates_.elements;
  }

  const Job& job_;
  const StackShape& shape_;
  const Matrices& matrices_;
  Fp8Extras extras_;
  Rates rates_;
  double reached_;
  double forwards_;
};

double plain_products(const Job& job, const Matrices& matrices, double rows, bool is_reached) {
  const Rates rates = rates_of(job);
  const double passes =
      matrices.dense * (1 + job.method.more_passes + static_cast<int>(is_reached)) + matrices.dense_trained;
  if (rows == 0) return 0;
  return passes * (2 * rows / rates.dense + kMovesOfWeight / rates.elements) +
         widening(job, matrices.dense_trained);
}

}  // namespace

Seconds pass_seconds(const Job& job, const Sizes& sizes, const Holdings& holdings, const StepShape& step,
                     const Saving& saving, const Fp8Extras& extras) {
  // A tensor-parallel rank has all its group's labelled rows, and part of the vocabulary.
  const double loss =
      plain_products(job, holdings.head, static_cast<double>(step.labelled) / sizes.tensor, true);
  Seconds seconds{};
  if (step.text.blocks > 0) {
    const double reached = static_cast<double>(job.method.reached_layers) / job.model.text.blocks;
    const Stack text(job, step.text, holdings.text, sizes.pipeline > 1 ? 1 : reached, extras);
    seconds[kAttention] = text.mixers(saving.keeps_states);
    seconds[kProducts] = text.products(sizes.tensor);
    seconds[kExperts] = text.experts(sizes.expert);
    seconds[kRecompute] = text.repeats(saving.text);
    seconds[kLaunches] = text.waiting(sizes, seconds.total(), loss, saving.text);
  }
  seconds[kLoss] = loss;
  if (step.vision.rows > 0) {
    const double reached = static_cast<double>(job.method.reached_blocks) / step.vision.blocks;
    const Stack tower(job, step.vision, holdings.tower, reached);
    const double blocks = tower.products(1) + tower.mixers(false);
    const double repeats = tower.repeats(saving.vision);
    seconds[kVision] = blocks + plain_products(job, holdings.mergers, step.vision.rows / 4.0, reached > 0);
    seconds[kRecompute] += repeats;
    // The host gains a lead in the text layers, unless it is behind there too.
    if (seconds[kLaunches] > 0)
      seconds[kLaunches] += tower.waiting(sizes, blocks + repeats, 0, saving.vision);
  }
  return seconds;
}

bool replays(const Job& job, const Sizes& sizes, const StackShape& shape, const Matrices& matrices) {
  const bool is_replica = sizes.pipeline * sizes.sharing() * sizes.expert * sizes.shard == 1;
  const double chosen = shape.experts > 0 ? matrices.banks * shape.top_k / shape.experts : 0;
  return job.method.replays_graphs != 0 && is_replica &&
         matrices.dense + matrices.banks < kReplayedParameters * shape.blocks &&
         6 * shape.rows * (matrices.dense + chosen) <= kReplayedFlops * shape.blocks;
}

double update_seconds(const Job& job, const Sizes& sizes, const Holdings& holdings, const Fp8Extras& extras,
                      bool is_on_host) {
  // The gradient is read twice; the weight and two moments are read and written.
  const double bytes = job.method.has_masters != 0 ? 34 : 8 * job.model.element_bytes;
  const Matrices& text = holdings.text;
  const double copied =
      extras.has_copies ? text.dense_trained / sizes.tensor + text.banks_trained / sizes.expert : 0;
  // Unless AdamW writes both layouts on its way, a pass of their own reads the weight again.
  const double copy_bytes = job.cluster.gpus == 1 && !is_on_host ? 2 : 4;
  return (holdings.trained * bytes + copied * copy_bytes) / job.cluster.memory_rate;
}

}  // namespace tigon
