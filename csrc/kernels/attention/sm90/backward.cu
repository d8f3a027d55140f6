// The backward pass for heads up to 128 wide. Each warpgroup has 64 of the 128 keys. grad_q needs both their
// shares of the scores' gradient, so it is made one step late: the warpgroups can then drift apart, and one's
// softmax runs under the other's products.
#include "kernels/attention/sm90/backward.cuh"

#include "core/access.h"

namespace tigon {
namespace {

using namespace sm90;

template <int kWidth>
struct Backward {
  static constexpr int kStages = kWidth == 64 ? 2 : 3;
  using Inputs = BackwardInputs<kWidth, kStages>;
  using Step = typename Inputs::Step;
  static constexpr int kKeys = Inputs::kKeys;
  static constexpr int kQueries = Inputs::kQueries;
  // Each warpgroup makes 64 x 64 of grad_q: half its rows, or half its columns.
  static constexpr bool kHalvesRows = kQueries == 128;

  struct Shared {
    typename Inputs::Tiles tiles;
    Tile<kKeys, kQueries> grad_scores[2];
    Outgoing<2> outgoing[kBackwardWarps];
    typename Inputs::Control control;
    Barrier scores_full[2];
    Barrier scores_empty[2];

    __device__ void init() {
      control.init();
      for (int i = 0; i < 2; ++i) {
        scores_full[i].init(kBackwardWarps);
        scores_empty[i].init(kBackwardWarps);
      }
    }
  };

  static __device__ void produce(const BackwardArguments& arguments, Shared& shared) {
    Inputs::produce(arguments, shared.tiles, shared.control);
  }

  static __device__ __forceinline__ void consume(const BackwardArguments& arguments, Shared& shared) {
    const Attention& op = arguments.op.forward;
    auto& tiles = shared.tiles;
    auto& control = shared.control;
    const int warp = __shfl_sync(kAllLanes, threadIdx.x / kWarpSize - 4, 0);
    const int group = warp / 4;
    PipelineState<kStages> cursor;
    PipelineState<2> written;
    PipelineState<2> read;
    for (uint32_t phase = 0;; phase ^= 1) {
      control.keys_full.wait(phase);
      const Ticket ticket = control.ticket;
      const RowBlock& block = ticket.block;
      if (block.length == 0) return;
      const int key = block.index * kKeys + warp * kWarpRows;
      float grad_k[kWidth / 2] = {};
      float grad_v[kWidth / 2] = {};

      const auto start_grad_q = [&](float(&grad_q)[32]) {
        shared.scores_full[read.stage].wait(read.phase);
        start_product<kKeys>(grad_q, shared.grad_scores[read.stage].down_rows(kHalvesRows ? group : 0),
                             tiles.k.down_rows(kHalvesRows ? 0 : group));
      };
      const auto add_grad_q = [&](const float(&grad_q)[32], Step step) {
        release(shared.scores_empty[read.stage]);
        read.advance();
        const int token = block.start + step.query + (kHalvesRows ? warp : warp % 4) * kWarpRows;
        Inputs::in_turn(arguments, block, step, warp, [&] {
          shared.outgoing[warp].add(grad_q, arguments.grad_q, kHalvesRows ? 0 : 64 * group, token, step.head,
                                    op.head_size);
        });
      };
      const auto run_step = [&](Step step, auto has_previous, Step previous) {
        float scores[kQueries / 2];
        float gradient[kQueries / 2];
        control.full[cursor.stage].wait(cursor.phase);
        start_product<kWidth>(scores, tiles.k.along_rows(64 * group), tiles.q[cursor.stage].along_rows());
        start_product<kWidth>(gradient, tiles.v.along_rows(64 * group),
                              tiles.grad_out[cursor.stage].along_rows());
        finish<1>(scores);
        Inputs::exponentiate(scores, op, control.shifts[cursor.stage], key, step.query, block.length);
        fence_registers(scores);
        finish<0>(gradient);
        Inputs::differentiate(gradient, scores, control.deltas[cursor.stage]);
        uint32_t probabilities[kQueries / 4];
        uint32_t grad_scores[kQueries / 4];
        sm90::narrow(scores, probabilities);
        sm90::narrow(gradient, grad_scores);
        fence_registers(probabilities);
        fence_registers(grad_scores);

        shared.scores_empty[written.stage].wait(written.phase ^ 1);
#pragma unroll
        for (int col = 0; col < kQueries; col += 16) {
          char* box = shared.grad_scores[written.stage].boxes[col / kBoxCols];
          store_piece(box + warp * kWarpRows * kBoxRowBytes, col % kBoxCols, grad_scores + col / 4);
        }
        float grad_q[32];
        if constexpr (has_previous) start_grad_q(grad_q);
        start_adding(grad_v, probabilities, tiles.grad_out[cursor.stage].down_rows());
        start_adding(grad_k, grad_scores, tiles.q[cursor.stage].down_rows());

        cute::tma_store_fence();
        __syncwarp();
        release(shared.scores_full[written.stage]);
        written.advance();
        if constexpr (has_previous) {
          finish<2>(grad_q);
          add_grad_q(grad_q, previous);
        }
        finish<0>(grad_v);
        fence_registers(grad_k);
        release(control.empty[cursor.stage]);
        cursor.advance();
      };

      typename Inputs::Walk walk(arguments, ticket);
      Step previous = walk.step;
      run_step(walk.step, cute::false_type{}, previous);
#pragma unroll 1
      for (; walk.advance(); previous = walk.step) run_step(walk.step, cute::true_type{}, previous);
      float grad_q[32];
      start_grad_q(grad_q);
      finish<0>(grad_q);
      control.keys_empty.arrive();
      add_grad_q(grad_q, previous);

      const float unscale = 1.0F / op.scale;
#pragma unroll
      for (float& sum : grad_v) sum *= unscale;
      shared.outgoing[warp].deliver(grad_k, arguments, arguments.grad_k, arguments.op.grad_k, ticket, key);
      shared.outgoing[warp].deliver(grad_v, arguments, arguments.grad_v, arguments.op.grad_v, ticket, key);
    }
  }
};

template <int kWidth>
__global__ void __launch_bounds__(kBackwardThreads, 1)
    attention_backward(const __grid_constant__ BackwardArguments arguments) {
  run_backward<Backward<kWidth>>(arguments);
}

constexpr int kLanesPerHead = 8;

// Makes the deltas, and clears the gradients that blocks add to.
__global__ void __launch_bounds__(kLoopThreads)
    prepare_backward(Sm90AttentionBackward op, float* deltas, int heads) {
  wait_for_previous_kernel();
  const Attention& forward = op.forward;
  const int64_t index = global_thread() / kLanesPerHead;
  const int64_t token = index / heads;
  const int head = static_cast<int>(index % heads);
  const int lane = threadIdx.x % kLanesPerHead;
  const int size = token < forward.q.rows ? static_cast<int>(forward.head_size) : 0;
  float sum = 0.0F;
  for (int col = head * size + lane * 8; col < (head + 1) * size; col += kLanesPerHead * 8) {
    const auto out = TunedAccess::load(forward.out, token, col);
    const auto grad = TunedAccess::load(op.grad_out, token, col);
#pragma unroll
    for (int i = 0; i < 8; ++i) sum += out[i] * grad[i];
  }
  for (int col = head * size + lane * 4; col < (head + 1) * size; col += kLanesPerHead * 4) {
    if (op.grad_q.dtype == DType::f32) Access<float, 4>::store(op.grad_q, token, col, {});
    if (op.splits == 1 || col >= op.grad_k.cols) continue;
    Access<float, 4>::store(op.grad_k, token, col, {});
    Access<float, 4>::store(op.grad_v, token, col, {});
  }
  sum = WarpTeam::sum(sum, kLanesPerHead);
  if (size > 0 && lane == 0) deltas[head * forward.q.rows + token] = sum;
}

int keys_for(const Attention& op) {
  return with_width(op.head_size, [](int width) { return backward_keys(width); });
}
int queries_for(const Attention& op) {
  return with_width(op.head_size, [](int width) { return backward_queries(width); });
}

int64_t turn_count(const Sm90AttentionBackward& op) {
  const Attention& forward = op.forward;
  const int64_t blocks =
      Schedule::most_blocks(forward, keys_for(forward)) * keys_for(forward) / queries_for(forward);
  return op.deterministic && adds_up_grad_q(forward) ? blocks * forward.heads() * kBackwardWarps : 0;
}

}  // namespace

int balanced_splits(const Attention& op, int64_t max_seqlen, const Gpu& gpu) {
  // Steps in all are at least those of the longest sample and of the others at their mean length.
  const auto steps = [&](double blocks) { return op.causal ? blocks * (blocks + 1) / 2 : blocks * blocks; };
  const double most = static_cast<double>(ceil_div(max_seqlen, keys_for(op)));
  const double others = static_cast<double>(larger<int64_t>(op.samples - 1, 1));
  const double mean = static_cast<double>(op.q.rows - max_seqlen) / others / keys_for(op);
  const double share =
      static_cast<double>(op.heads()) * (steps(most) + others * steps(mean)) / gpu.multiprocessors;
  const int group = static_cast<int>(op.heads() / op.key_heads());
  int splits = 1;
  while (splits < group && (group % splits != 0 || most * group / splits > 1.05 * share)) ++splits;
  return splits;
}

int64_t scratch_size(const Sm90AttentionBackward& op) {
  return Schedule::words(op.forward, keys_for(op.forward)) + op.forward.heads() * op.forward.q.rows +
         turn_count(op);
}

void run(const Sm90AttentionBackward& op, const Gpu& gpu) {
  const Attention& forward = op.forward;
  const int heads = static_cast<int>(forward.heads());
  const int tickets_per_block = static_cast<int>(forward.key_heads()) * op.splits;
  const int64_t size = forward.head_size;
  auto* deltas = reinterpret_cast<float*>(op.scratch + Schedule::words(forward, keys_for(forward)));
  auto* turns = reinterpret_cast<int32_t*>(deltas + heads * forward.q.rows);
  if (turn_count(op) > 0) check(cudaMemsetAsync(turns, 0, turn_count(op) * sizeof(int32_t), stream_of(gpu)));
  launch(gpu, prepare_backward,
         {.blocks = dim3(ceil_div(forward.q.rows * heads * kLanesPerHead, kLoopThreads)),
          .threads = kLoopThreads,
          .starts_early = true},
         op, deltas, heads);
  const BackwardArguments arguments{
      .q = head_map(forward.q, size, queries_for(forward)),
      .k = head_map(forward.k, size, keys_for(forward)),
      .v = head_map(forward.v, size, keys_for(forward)),
      .grad_out = head_map(op.grad_out, size, queries_for(forward)),
      .grad_q = head_map(op.grad_q, size, kWarpRows),
      .grad_k = head_map(op.grad_k, size, kWarpRows),
      .grad_v = head_map(op.grad_v, size, kWarpRows),
      .op = op,
      .schedule = Schedule(forward, keys_for(forward), tickets_per_block, op.scratch, gpu),
      .deltas = deltas,
      .turns = turns,
      .heads = heads,
      .heads_per_split = heads / tickets_per_block,
      .log2_scale = std::log2(forward.scale)};
  with_width(size, [&](auto width) {
    if constexpr (width > 128) {
      run_wide_backward(arguments, gpu);
      run_wide_grad_q(arguments, gpu);
    } else {
      launch(gpu, attention_backward<width>, backward_grid<Backward<width>>(gpu), arguments);
    }
  });
}

}  // namespace tigon
