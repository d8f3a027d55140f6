// Hopper's decode GEMM, for bf16 weights and up to 128 tokens. The weights are wgmma's A operand, and the
// tokens its N dimension. It fuses no norm, because every block would repeat that, which costs more than a
// launch.
//
// Two blocks fit on an SM. So the next launch starts beside this one, and prefetches its weights into L2
// while this one finishes and the memory would be idle.
#include <bit>
#include <climits>
#include <cute/arch/copy_sm90_tma.hpp>
#include <tuple>

#include "core/kernel_table.h"
#include "kernels/decode_gemm/sm90/epilogue.cuh"

namespace tigon {
namespace {

using namespace sm90;
using namespace sm90::decode;

constexpr int kThreads = kConsumerThreads + kWarpSize;
constexpr int kMinStages = 3;
constexpr int kMaxStages = 6;
constexpr int kMaxSplits = 8;
constexpr int kVector = 8;

// What follows the stages in shared memory.
struct Control {
  TransactionBarrier full[kMaxStages];
  Barrier empty[kMaxStages];
  TransactionBarrier sums_arrived;
};

// One thread's position in the circular buffer of stages.
class StageRing {
 public:
  __device__ StageRing(const Arguments& arguments, char* memory) : arguments_(arguments), memory_(memory) {}

  __device__ Control& control() const {
    return *reinterpret_cast<Control*>(memory_ + arguments_.stages * arguments_.stage_bytes());
  }
  __device__ char* tokens() const { return memory_ + index_ * arguments_.stage_bytes(); }
  __device__ char* strip(int index) const {
    return tokens() + arguments_.token_bytes() + index * kStripBytes;
  }
  __device__ TransactionBarrier& full() const { return control().full[index_]; }
  __device__ Barrier& empty() const { return control().empty[index_]; }
  __device__ void wait_until_full() const { full().wait(phase_); }
  __device__ void wait_until_empty() const { empty().wait(phase_ ^ 1); }

  __device__ void advance() {
    if (++index_ < arguments_.stages) return;
    index_ = 0;
    phase_ ^= 1;
  }

 private:
  const Arguments& arguments_;
  char* memory_;
  int index_ = 0;
  uint32_t phase_ = 0;
};

// With adapters, the launch before this one computes their activations, and it has waited for x already.
__device__ void wait_for_tokens(const Arguments& arguments) {
  if (arguments.lora_stages == 0) wait_for_dependencies();
}

__device__ __forceinline__ void produce(const Arguments& arguments, StageRing ring) {
  constexpr auto kReadOnce = static_cast<uint64_t>(cute::TMA::CacheHintSm90::EVICT_FIRST);
  const SplitRange range(arguments);
  const Strip strips[kStrips] = {arguments.strip(0), arguments.strip(1)};
  const auto for_each_strip = [&](const auto& body) {
#pragma unroll
    for (int i = 0; i < kStrips; ++i) {
      const SegmentOperands& segment = arguments.segments[strips[i].segment];
      if (strips[i].first_row < segment.rows) body(i, segment, strips[i].first_row);
    }
  };
  uint32_t bytes = arguments.token_bytes();
  cute::prefetch_tma_descriptor(&arguments.x);
  if (range.lora_stages > 0) cute::prefetch_tma_descriptor(&arguments.lora_activations);
  for_each_strip([&](int, const SegmentOperands& segment, int row) {
    bytes += segment.box_bytes;
    cute::prefetch_tma_descriptor(&segment.weight);
    if (range.lora_stages > 0) cute::SM90_TMA_LOAD_3D::PREFETCH::copy(&segment.lora_b, 0, row, 0);
  });
  // The previous kernel may be writing the weights, so until it has ended they may go no further than L2.
#pragma unroll 1
  for (int stage = 0; stage < min(arguments.prefetch_stages, range.weight_stages); ++stage) {
    for_each_strip([&](int, const SegmentOperands& segment, int row) {
      cute::SM90_TMA_LOAD_3D::PREFETCH::copy(&segment.weight, range.column(stage), row, 0);
    });
  }
  wait_for_tokens(arguments);
  // The next launch starts as the last stages are loaded, so that its prefetches fill the gap between the
  // two.
  const int trigger_stage = arguments.is_lora_a ? 0 : max(0, range.weight_stages - kMinStages);
#pragma unroll 1
  for (int stage = 0; stage < range.stages(); ++stage, ring.advance()) {
    if (stage == trigger_stage) launch_dependents();
    if (stage == range.weight_stages) wait_for_dependencies();
    const bool is_lora = stage >= range.weight_stages;
    const int col = is_lora ? (stage - range.weight_stages) * kStageCols : range.column(stage);
    ring.wait_until_empty();
    ring.full().arrive_and_expect_tx(bytes);
    for_each_strip([&](int i, const SegmentOperands& segment, int row) {
      cute::SM90_TMA_LOAD_3D::copy(is_lora ? &segment.lora_b : &segment.weight,
                                   reinterpret_cast<uint64_t*>(&ring.full()), kReadOnce, ring.strip(i),
                                   is_lora ? col - segment.first_rank : col, row, 0);
    });
    load_box(is_lora ? arguments.lora_activations : arguments.x, ring.full(), ring.tokens(), col, 0, 0);
  }
}

template <int kTokens>
using MmaFor =
    std::tuple_element_t<kTokens / 32,
                         std::tuple<gmma::MMA_64x16x16_F32BF16BF16_SS<gmma::Major::K, gmma::Major::K>,
                                    gmma::MMA_64x32x16_F32BF16BF16_SS<gmma::Major::K, gmma::Major::K>,
                                    gmma::MMA_64x64x16_F32BF16BF16_SS<gmma::Major::K, gmma::Major::K>,
                                    gmma::MMA_64x96x16_F32BF16BF16_SS<gmma::Major::K, gmma::Major::K>,
                                    gmma::MMA_64x128x16_F32BF16BF16_SS<gmma::Major::K, gmma::Major::K>>>;

template <int kTokens>
__device__ __forceinline__ void consume(const Arguments& arguments, StageRing ring,
                                        const Epilogue& epilogue) {
  const int stages = SplitRange(arguments).stages();
  const int strip = __shfl_sync(kAllLanes, threadIdx.x / kWarpgroup, 0);
  float acc[kTokens / 2];
  wait_for_tokens(arguments);
  epilogue.prefetch_residual();
#pragma unroll 1
  for (int stage = 0; stage < stages; ++stage, ring.advance()) {
    const uint64_t weights = smem_descriptor(ring.strip(strip));
    const uint64_t tokens = smem_descriptor(ring.tokens());
    ring.wait_until_full();
    fence_registers(acc);
    cute::warpgroup_arrive();
#pragma unroll
    for (int step = 0; step < kStageCols / kWgmmaK; ++step)
      issue_wgmma<MmaFor<kTokens>>(weights + 2 * step, tokens + 2 * step, stage + step > 0, acc);
    cute::warpgroup_commit_batch();
    cute::warpgroup_wait<0>();
    fence_registers(acc);
    if (WarpTeam::lane() == 0) ring.empty().arrive();
  }
  epilogue.wait_for_memory();
  epilogue.send_sums(acc);
  epilogue.finish();
}

template <int kTokens>
__global__ void __launch_bounds__(kThreads, 2) sm90_decode_gemm(const __grid_constant__ Arguments arguments) {
  extern __shared__ __align__(1024) char memory[];
  const StageRing ring(arguments, memory);
  Control& control = ring.control();
  const Epilogue epilogue(arguments, memory, control.sums_arrived);
  if (threadIdx.x == 0) {
    for (auto& barrier : control.full) barrier.init(1);
    for (auto& barrier : control.empty) barrier.init(kConsumerThreads / kWarpSize);
    control.sums_arrived.init(1);
    control.sums_arrived.arrive_and_expect_tx(epilogue.expected_bytes());
    cutlass::arch::fence_barrier_init();
  }
  __syncthreads();
  if (threadIdx.x < kConsumerThreads) return consume<kTokens>(arguments, ring, epilogue);
  if (cute::elect_one_sync()) produce(arguments, ring);
  __syncwarp();
  if (arguments.splits() > 1) epilogue.wait_for_memory();  // A cluster's barrier counts every warp.
}

auto kernel_for(int64_t tokens) {
  if (tokens <= 16) return sm90_decode_gemm<16>;
  if (tokens <= 32) return sm90_decode_gemm<32>;
  if (tokens <= 64) return sm90_decode_gemm<64>;
  return tokens <= 96 ? sm90_decode_gemm<96> : sm90_decode_gemm<128>;
}

int64_t tiles_of(const DecodeGemm& op) {
  int64_t strips = 0;
  for (const DecodeSegment& segment : op.segments) strips += ceil_div(segment.weight.rows, kStripRows);
  return ceil_div(strips, kStrips);
}

int64_t total_rank(const DecodeGemm& op) {
  int64_t rank = 0;
  for (const DecodeSegment& segment : op.segments) rank += segment.lora_a.rows;
  return rank;
}

Matrix lora_activations(const DecodeGemm& op) {
  const int64_t rank = total_rank(op);
  return {op.workspace, DType::bf16, op.x.rows, rank, rank};
}

// Returns the GEMM by the adapters' A, in which each factor is a segment's weight.
DecodeGemm lora_a_gemm(const DecodeGemm& op) {
  DecodeGemm result{.x = op.x, .out = lora_activations(op)};
  for (const DecodeSegment& segment : op.segments) {
    if (segment.lora_a.present())
      result.segments[result.segment_count++] = {.weight = segment.lora_a, .lora_scale = segment.lora_scale};
  }
  return result;
}

void describe_segments(const DecodeGemm& op, Arguments& arguments) {
  for (int i = 0, strip = 0, column = 0, rank = 0; i < op.segment_count; ++i) {
    const DecodeSegment& segment = op.segments[i];
    const int rows = static_cast<int>(segment.weight.rows);
    const int box_rows = smaller(rows, kStripRows);
    const CUtensorMap weight = tensor_map(segment.weight, 1, box_rows);
    // A segment with no adapter loads its zeros from columns before its weight's first.
    const bool has_adapter = segment.lora_b.present();
    arguments.segments[i] = {.weight = weight,
                             .lora_b = has_adapter ? tensor_map(segment.lora_b, 1, box_rows) : weight,
                             .bias = segment.bias,
                             .scale = arguments.is_lora_a ? segment.lora_scale : 1.0F,
                             .rows = rows,
                             .box_bytes = box_rows * kBoxRowBytes,
                             .first_strip = strip,
                             .first_column = column,
                             .first_rank = has_adapter ? rank : arguments.lora_stages * kStageCols};
    strip += static_cast<int>(ceil_div(rows, kStripRows));
    column += rows;
    rank += static_cast<int>(segment.lora_a.rows);
  }
}

// A block streams weights slowly, so a launch should have more blocks than SMs. But each split adds traffic
// between SMs.
unsigned splits_for(const DecodeGemm& op, const Gpu& gpu) {
  const int64_t most = smaller(3 * gpu.multiprocessors / 2 / tiles_of(op), op.x.cols / kStageCols);
  return std::bit_floor(static_cast<unsigned>(std::clamp<int64_t>(most, 1, kMaxSplits)));
}

// Returns how many stages a block prefetches before the previous kernel has ended.
int prefetch_stages(const DecodeGemm& op, bool is_lora_a, int64_t blocks) {
  constexpr int64_t kPrefetchBytes = 4 << 20;
  // The launch beside the one for LoRA's A saturates the memory, and would delay each of its loads.
  if (is_lora_a) return INT_MAX;
  return total_rank(op) > 0 ? 0 : static_cast<int>(kPrefetchBytes / (blocks * kStrips * kStripBytes));
}

void launch_gemm(const DecodeGemm& op, bool is_lora_a, const Gpu& gpu) {
  // With more, the attention kernel that follows would inherit a split of the SM's memory with too little L1.
  constexpr int kSharedBytes = 82 * 1024;
  const unsigned splits = splits_for(op, gpu);
  const int64_t blocks = tiles_of(op) * splits;
  const int token_rows = static_cast<int>(round_up(op.x.rows, 8));
  Arguments arguments{.x = tensor_map(op.x, 1, token_rows),
                      .residual = op.residual,
                      .out = op.out,
                      .segment_count = op.segment_count,
                      .swiglu = op.swiglu,
                      .is_lora_a = is_lora_a,
                      .depth = static_cast<int>(op.x.cols),
                      .lora_stages = static_cast<int>(ceil_div(total_rank(op), kStageCols)),
                      .log2_splits = std::countr_zero(splits),
                      .token_rows = token_rows,
                      .prefetch_stages = prefetch_stages(op, is_lora_a, blocks)};
  arguments.stages =
      std::clamp<int>((kSharedBytes - sizeof(Control)) / arguments.stage_bytes(), kMinStages, kMaxStages);
  if (arguments.lora_stages > 0) arguments.lora_activations = tensor_map(lora_activations(op), 1, token_rows);
  describe_segments(op, arguments);
  launch(gpu, kernel_for(op.x.rows),
         {.blocks = dim3(blocks),
          .threads = kThreads,
          .shared_bytes = arguments.stages * arguments.stage_bytes() + int64_t{sizeof(Control)},
          .cluster = splits,
          .programmatic_launch = true},
         arguments);
}

}  // namespace

bool supports_sm90(const DecodeGemm& op, const Gpu& gpu) {
  // A second wave of blocks would leave the memory idle at its end.
  return runs_sm90(Operator::dense_gemm, gpu) && op.x.rows <= kMaxSm90DecodeRows &&
         tiles_of(op) <= 2 * gpu.multiprocessors && all_bf16({op.residual}) &&
         all_aligned({op.residual}, kVector) &&
         std::ranges::all_of(op.segments, [](const DecodeSegment& segment) {
           return segment.bits == 16 && segment.weight.rows % kVector == 0;
         });
}

int64_t sm90_workspace_size(const DecodeGemm& op) {
  return op.x.rows * total_rank(op) * sizeof(BFloat16) / sizeof(float);
}

void run_sm90(const DecodeGemm& op, const Gpu& gpu) {
  if (total_rank(op) > 0) launch_gemm(lora_a_gemm(op), /*is_lora_a=*/true, gpu);
  launch_gemm(op, /*is_lora_a=*/false, gpu);
}

}  // namespace tigon
