#include "plan/time/compute.h"

#include <algorithm>
#include <cmath>

#include "core/arithmetic.h"
#include "plan/rules.h"

namespace tigon {
namespace {

// The shares of the sustained FLOP/s that kernels reach, epilogues included.
constexpr double kDenseShare = 0.93;
constexpr double kExpertShare = 0.865;
constexpr double kAttentionShare = 0.63;
// The library path's shares include the passes around torch's GEMMs: gathers, SwiGLU and accumulation.
constexpr double kLibraryExpertShare = 0.57;
constexpr double kLibraryAttentionShare = 0.57;
// The portable kernels do not use a newer GPU's tensor cores any better, so they keep their rates on an H100.
constexpr double kPortableExpertFlops = 390e12;
constexpr double kPortableAttentionFlops = 266e12;
constexpr double kPortableShare = 0.75;
constexpr double kFp32Share = 0.064;
constexpr double kFp32AttentionShare = 0.0015;
constexpr double kFp32ExpertShare = 0.02;
// The speed-up of FP8 GEMMs over bf16 ones on an H100. Other GPUs, and MXFP8, are assumed to gain as much,
// since their FP8 peak is also twice their bf16 peak.
constexpr double kFp8DenseGain = 1.9;
constexpr double kFp8ExpertGain = 1.8;

// The elements that a block's memory-bound kernels move, forward and backward, for each element of a tensor.
constexpr double kMovesOfResidual = 24;
constexpr double kMovesOfInner = 10;    // of the MLP's activation, where it is not an epilogue
constexpr double kMovesOfQueries = 15;  // around attention
constexpr double kMovesOfRepeated =
    4;  // of what a mixer reads of each token, to copy shared prefixes and sum their gradients
constexpr double kMovesOfAdapted = 3;
constexpr double kMovesOfQuantized = 2.2;           // of FP8 GEMMs' inputs and outputs
constexpr double kMovesOfQuantizedForFrozen = 1.1;  // Frozen weights need no transposed copy.
constexpr double kMovesOfQuantizedWeight = 5;       // Each of two passes reads it twice, and writes FP8 data.
constexpr double kMovesOfEmulated = 5;              // more, where FP8 data is dequantised again
constexpr double kMovesOfReceived = 21;
constexpr double kMovesOfGathered = 9;  // in place of those, if tokens are all-gathered
constexpr double kMovesOfValues = 66;   // of the delta rule's values
constexpr double kMovesOfStates = 16;   // more, if the delta rule recomputes its states
constexpr double kMovesOfPortableValues = 1000;
// The part of reading a weight, or writing its gradient, that the GEMM does not hide.
constexpr double kMovesOfWeight = 0.8;
constexpr double kMovesOfMasterGradient = 2.5;  // more, to accumulate a gradient in fp32
constexpr double kGapSeconds = 80e-6;           // between a block's kernels
constexpr double kGapSecondsInHybrids = 500e-6;

// The host's time to launch a block's forward and backward pass. CPUs differ in this by a factor of two.
constexpr double kLaunchSeconds = 1.8e-3;
constexpr double kLaunchSecondsPerFeature = 0.6e-3;  // such as experts, adapters or the delta rule
// Waiting for the experts' counts keeps the host from running ahead of the forward pass.
constexpr double kDispatchSeconds = 4.1e-3;

struct Rates {
  double dense;
  double experts;
  double attention;
  double elements;
};

Rates rates_of(const Job& job) {
  const double flops = job.cluster.flops;
  const double elements = job.cluster.memory_bandwidth / job.model.element_bytes;
  if (job.model.element_bytes == 4)
    return {kFp32Share * flops, kFp32ExpertShare * flops, kFp32AttentionShare * flops, elements};
  if (job.model.on_hopper())
    return {kDenseShare * flops, kExpertShare * flops, kAttentionShare * flops, elements};
  if (job.model.kernel_path == KernelPath::library)
    return {kDenseShare * flops, kLibraryExpertShare * flops, kLibraryAttentionShare * flops, elements};
  return {kDenseShare * flops, std::min(kPortableShare * flops, kPortableExpertFlops),
          std::min(kPortableShare * flops, kPortableAttentionFlops), elements};
}

// The extra time to accumulate the gradients of `trained` elements in fp32.
double fp32_accumulation(const Job& job, double trained) {
  return job.optimizer.master > 0 ? kMovesOfMasterGradient * trained / rates_of(job).elements : 0;
}

// Times the text layers or the vision blocks. The forward pass, dgrad and wgrad are each a third of a pass.
class StackTimer {
 public:
  StackTimer(const Job& job, const StackShape& shape, const Matrices& matrices, double backward_share,
             const Fp8Cache& fp8_cache = {})
      : job_(job),
        shape_(shape),
        matrices_(matrices),
        fp8_cache_(fp8_cache),
        in_fp8_(fp8_shares(shape, matrices)),
        rates_(rates_of(job)),
        backward_share_(backward_share),
        forwards_(1.0 + job.method.extra_forward_passes) {
    if (shape.emulates_fp8) return;
    rates_.dense /= std::lerp(1.0, 1 / kFp8DenseGain, in_fp8_.dense);
    rates_.experts /= std::lerp(1.0, 1 / kFp8ExpertGain, in_fp8_.experts);
  }

  double dense(int64_t tp_size) const {
    const double passes = matrices_.dense * (forwards_ + backward_share_) + matrices_.dense_trained;
    const bool fuses_activation = (job_.model.on_hopper() && !shape_.emulates_fp8) || shape_.experts > 0;
    const double moves = shape_.blocks * (kMovesOfResidual * shape_.width +
                                          (fuses_activation ? 0 : kMovesOfInner * shape_.inner_width)) +
                         kMovesOfAdapted * matrices_.adapted_width;
    const double activations = 4 * shape_.width + 2 * (shape_.query_width + shape_.key_width) +
                               3 * (shape_.experts > 0 ? shape_.shared_width : shape_.inner_width);
    const double gap = shape_.gates_attention ? kGapSecondsInHybrids : kGapSeconds;
    return passes * (2 * shape_.rows / rates_.dense + kMovesOfWeight / tp_size / rates_.elements) +
           fp32_accumulation(job_, matrices_.dense_trained / tp_size) +
           dequantizing(matrices_.dense_dequantize_bytes) +
           in_fp8_.dense * quantizing(activations, matrices_.dense / tp_size) +
           pass_count() * (shape_.rows * moves / rates_.elements + shape_.blocks * gap);
  }

  double experts(int64_t ranks) const {
    if (shape_.experts == 0) return 0;
    const double passes = matrices_.experts * (forwards_ + backward_share_) + matrices_.experts_trained;
    const double chosen_rows = static_cast<double>(shape_.rows * shape_.top_k) / shape_.experts;
    // Each chunk of tokens reads the weights anew. An all-to-all has two, beside the rank's own tokens.
    const double chunks = shape_.gather_chunks > 0 ? shape_.gather_chunks : ranks > 1 ? 3 : 1;
    const double reads = chunks / ranks;
    const double touched = passes - (1 - fp8_cache_.expert_wgrad_share) * matrices_.experts_trained;
    return passes * 2 * chosen_rows / rates_.experts + touched * reads * kMovesOfWeight / rates_.elements +
           fp32_accumulation(job_, fp8_cache_.expert_wgrad_share * matrices_.experts_trained / ranks) +
           quantizing_experts(reads) + chunks * dequantizing(matrices_.expert_dequantize_bytes) +
           pass_count() * shape_.blocks * moving_received();
  }

  // Attention and the delta rule.
  double mixers(bool saves_states) const {
    const double moves = shape_.delta_on_tensor_cores ? kMovesOfValues + (saves_states ? 0 : kMovesOfStates)
                                                      : kMovesOfPortableValues;
    const double recurrence = moves * mixer_rows() * shape_.recurrent_value_width / rates_.elements;
    const double copied =
        attention_blocks() * 2 * shape_.key_width + shape_.recurrent_blocks * shape_.convolved_width();
    const double copies =
        shape_.repeated_rows > 0 ? kMovesOfRepeated * mixer_rows() * copied / rates_.elements : 0;
    return pass_count() * (attention_blocks() * attention() + shape_.recurrent_blocks * recurrence + copies);
  }

  double recomputation(const std::vector<Recompute>& levels) const {
    std::array<double, kRecomputeLevels> seconds{};
    const double first_gemm = recomputed_flops(shape_, Recompute::mlp);
    const double gemm_seconds = first_gemm / (shape_.experts > 0 ? rates_.experts : rates_.dense);
    // Experts that all-gather their tokens never save the pre-activation.
    seconds[0] = shape_.gather_chunks > 0 ? gemm_seconds : 0;
    seconds[1] = gemm_seconds + moving_received() / 4;
    const double recurrence = kMovesOfStates * shape_.recurrent_blocks * shape_.recurrent_value_width;
    const double moves = kMovesOfResidual / 3 * shape_.width + recurrence / shape_.blocks;
    seconds[2] = seconds[1] + (recomputed_flops(shape_, Recompute::products) - first_gemm) / rates_.dense +
                 moves * shape_.rows / rates_.elements;
    // Attention's backward pass is 2.5 times its forward pass.
    seconds[3] = seconds[2] + attention_blocks() * attention() / 3.5 / shape_.blocks;
    double total = 0;
    for (const Recompute level : levels) total += seconds[static_cast<size_t>(level)];
    return total;
  }

  // How long the GPU waits for the host, if the stack's kernels take `busy` and those after it `cover`.
  double launch_stalls(const Layout& layout, double busy, double cover,
                       const std::vector<Recompute>& levels) const {
    const auto recomputed = std::ranges::count_if(levels, [](auto level) { return level > Recompute::mlp; });
    if (recomputed == 0 && uses_cuda_graphs(job_, layout, shape_, matrices_)) return 0;
    const int features =
        static_cast<int>(shape_.experts > 0) + static_cast<int>(matrices_.adapted_width > 0) +
        static_cast<int>(shape_.recurrent_blocks > 0) + static_cast<int>(layout.shard > 1) +
        static_cast<int>(layout.sequence_ranks() > 1) + static_cast<int>(shape_.gather_chunks);
    const double passes = pass_count() * shape_.blocks + recomputed / 2.0;
    const double launching = passes * (kLaunchSeconds + features * kLaunchSecondsPerFeature);
    if (shape_.received_rows == 0 || shape_.gather_chunks > 0) return std::max(0.0, launching - busy - cover);
    const double forward = (busy - recomputation(levels)) / (3 * pass_count());
    const double backward = busy - forwards_ * forward;
    return forwards_ * std::max(0.0, shape_.blocks * kDispatchSeconds - forward) +
           std::max(0.0, launching - backward - cover);
  }

 private:
  double pass_count() const { return (forwards_ + 2 * backward_share_) / 3; }
  double dequantizing(double bytes) const {
    return (forwards_ + backward_share_) * bytes / job_.cluster.memory_bandwidth;
  }
  // The time to quantise `activations` elements of each row in each block, and weights that have no FP8 copy.
  double quantizing(double activations, double weights) const {
    const double emulated = shape_.emulates_fp8 ? kMovesOfEmulated : 0;
    const double of_rows =
        emulated + (shape_.saves_fp8_inputs ? kMovesOfQuantized : kMovesOfQuantizedForFrozen);
    const double of_weights = emulated + (fp8_cache_.has_copies ? 0 : kMovesOfQuantizedWeight);
    return pass_count() * (of_rows * shape_.blocks * shape_.rows * activations + of_weights * weights) /
           rates_.elements;
  }
  double quantizing_experts(double reads) const {
    // MXFP8 casts the gathered tokens and their gradients into both layouts, and its SwiGLU is not fused.
    const double more =
        shape_.is_mxfp8 ? shape_.width + kMovesOfInner / kMovesOfQuantized * shape_.inner_width : 0;
    return in_fp8_.experts * quantizing(shape_.top_k * (3 * shape_.inner_width + shape_.width + more),
                                        reads * matrices_.experts);
  }
  double moving_received() const {
    const double moves = shape_.gather_chunks > 0 ? kMovesOfGathered : kMovesOfReceived;
    return moves * shape_.received_rows * shape_.width / rates_.elements;
  }
  double mixer_rows() const { return shape_.rows + shape_.repeated_rows; }
  double attention_blocks() const { return shape_.blocks - shape_.recurrent_blocks; }

  double attention() const {
    const int64_t padded = shape_.heads * round_up(shape_.query_width / shape_.heads, 32);
    return 12.0 * shape_.attention_pairs * padded / rates_.attention +
           kMovesOfQueries * shape_.rows * shape_.query_width / rates_.elements;
  }

  const Job& job_;
  const StackShape& shape_;
  const Matrices& matrices_;
  Fp8Cache fp8_cache_;
  Fp8Shares in_fp8_;
  Rates rates_;
  double backward_share_;
  double forwards_;
};

// The GEMMs outside the blocks: the head's or the mergers'.
double plain_gemms(const Job& job, const Matrices& matrices, double rows, bool has_dgrad) {
  const Rates rates = rates_of(job);
  const double passes = matrices.dense * (1 + job.method.extra_forward_passes + static_cast<int>(has_dgrad)) +
                        matrices.dense_trained;
  if (rows == 0) return 0;
  return passes * (2 * rows / rates.dense + kMovesOfWeight / rates.elements) +
         fp32_accumulation(job, matrices.dense_trained);
}

}  // namespace

Seconds pass_seconds(const Job& job, const Layout& layout, const RankParameters& parameters,
                     const StepShape& step, const ActivationPlan& plan, const Fp8Cache& fp8_cache) {
  // A tensor-parallel rank has all its group's labelled rows, and part of the vocabulary.
  const double loss =
      plain_gemms(job, parameters.head, static_cast<double>(step.labelled) / layout.tensor, true);
  Seconds seconds{};
  if (step.text.blocks > 0) {
    const double backward_share = static_cast<double>(job.method.backward_layers) / job.model.text.blocks;
    const StackTimer text(job, step.text, parameters.text, layout.pipeline > 1 ? 1 : backward_share,
                          fp8_cache);
    seconds[kAttention] = text.mixers(plan.saves_states);
    seconds[kDense] = text.dense(layout.tensor);
    seconds[kExperts] = text.experts(layout.expert);
    seconds[kRecompute] = text.recomputation(plan.text);
    seconds[kLaunches] = text.launch_stalls(layout, seconds.total(), loss, plan.text);
  }
  seconds[kLoss] = loss;
  if (step.vision.rows > 0) {
    const double backward_share = static_cast<double>(job.method.backward_vision_blocks) / step.vision.blocks;
    const StackTimer tower(job, step.vision, parameters.tower, backward_share);
    const double blocks = tower.dense(1) + tower.mixers(false);
    const double recomputation = tower.recomputation(plan.vision);
    seconds[kVision] =
        blocks + plain_gemms(job, parameters.mergers, step.vision.rows / 4.0, backward_share > 0);
    seconds[kRecompute] += recomputation;
    // The host gains a lead in the text layers, unless it is behind there too.
    if (seconds[kLaunches] > 0)
      seconds[kLaunches] += tower.launch_stalls(layout, blocks + recomputation, 0, plan.vision);
  }
  return seconds;
}

bool uses_cuda_graphs(const Job& job, const Layout& layout, const StackShape& shape,
                      const Matrices& matrices) {
  const double chosen = shape.experts > 0 ? matrices.experts * shape.top_k / shape.experts : 0;
  return job.method.cuda_graphs && shape.repeated_rows == 0 &&
         cuda_graphs_suit_layout(layout.pipeline, layout.tensor, layout.context, layout.expert, layout.shard,
                                 shape.gather_chunks > 0) &&
         shape.rows <= cuda_graph_max_rows(shape.blocks, matrices.dense + matrices.experts / layout.expert,
                                           matrices.dense + chosen);
}

double update_seconds(const Job& job, const RankParameters& parameters, const Fp8Cache& fp8_cache,
                      bool is_offloaded) {
  // The time model counts one more pass over the master weights' own bits than AdamW must make.
  const double bytes = job.optimizer.update_traffic + job.optimizer.master;
  // Unless AdamW writes both FP8 copies as it goes, a separate kernel reads the weight again.
  const double copy_bytes = is_offloaded || job.model.text.is_mxfp8 ? 4 : 2;
  return (parameters.trained * bytes + fp8_cache.trained_copied * copy_bytes) / job.cluster.memory_bandwidth;
}

}  // namespace tigon
