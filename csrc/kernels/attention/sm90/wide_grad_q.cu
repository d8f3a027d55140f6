// grad_q for heads wider than 128, in a pass of its own. Adding it up in global memory, as narrower heads do,
// would cost twice their traffic for each product, which is slower than making the scores again.
#include "kernels/attention/sm90/backward.cuh"

namespace tigon::sm90 {
namespace {

constexpr int kWidth = 256;
constexpr int kQueries = 128;
constexpr int kKeys = backward_keys(kWidth);

struct Arguments {
  CUtensorMap q;
  CUtensorMap k;
  CUtensorMap v;
  CUtensorMap grad_out;
  Attention op;
  Matrix grad_q;
  Schedule schedule;
  const float* deltas;
  int heads_per_key;
};

struct WideGradQ {
  struct Shared {
    Tile<kQueries, kWidth> q;
    Tile<kQueries, kWidth> grad_out;
    Tile<kKeys, kWidth> k[2];
    Tile<kKeys, kWidth> v[1];  // There is no room for two, so values are used first and released early.
    Ticket ticket;
    Ring<1> queries;
    Ring<2> keys;
    Ring<1> values;

    __device__ void init() {
      queries.init(kBackwardWarps * kWarpSize);  // Every thread reads the ticket.
      keys.init(kBackwardWarps);
      values.init(kBackwardWarps);
    }
  };

  static __device__ int last_key_block(const Attention& op, const RowBlock& block) {
    return block.last_key_block(op.causal, kQueries, kKeys);
  }

  static __device__ void produce(const Arguments& arguments, Shared& shared) {
    PipelineState<2> k_cursor;
    PipelineState<1> v_cursor;
    for (uint32_t phase = 1;; phase ^= 1) {
      const Ticket ticket = arguments.schedule.draw();
      const RowBlock& block = ticket.block;
      const int key_head = ticket.head / arguments.heads_per_key;
      if (WarpTeam::lane() == 0) {
        TransferBarrier& full = shared.queries.full[0];
        shared.queries.empty[0].wait(phase);
        shared.ticket = ticket;
        full.arrive_and_expect_tx(block.length > 0 ? 2 * sizeof(shared.q) : 0);
        if (block.length > 0) {
          shared.q.load(arguments.q, full, block.start + block.first_query(kQueries), ticket.head);
          shared.grad_out.load(arguments.grad_out, full, block.start + block.first_query(kQueries),
                               ticket.head);
          for (int key = last_key_block(arguments.op, block); key >= 0; key -= kKeys) {
            shared.keys.send(shared.k, k_cursor, arguments.k, block.start + key, key_head);
            shared.values.send(shared.v, v_cursor, arguments.v, block.start + key, key_head);
          }
        }
      }
      __syncwarp();
      if (block.length == 0) return;
    }
  }

  static __device__ __forceinline__ void consume(const Arguments& arguments, Shared& shared) {
    const Attention& op = arguments.op;
    const int warp = __shfl_sync(kAllLanes, threadIdx.x / kWarpSize - 4, 0);
    const float to_log2 = op.scale * kLog2E;
    PipelineState<2> k_cursor;
    PipelineState<1> v_cursor;
    for (uint32_t phase = 0;; phase ^= 1) {
      shared.queries.full[0].wait(phase);
      const Ticket ticket = shared.ticket;
      const RowBlock& block = ticket.block;
      if (block.length == 0) return;
      const int query = block.first_query(kQueries) + warp * kWarpRows;
      float shift[2];
      float delta[2];
#pragma unroll
      for (int row = 0; row < 2; ++row) {
        const int64_t index =
            ticket.head * op.q.rows + block.start + smaller(query + row_of(2 * row), block.length - 1);
        shift[row] = op.lse[index] * kLog2E;
        delta[row] = arguments.deltas[index];
      }
      float sums[kWidth / 2] = {};
      int key = last_key_block(op, block);
#pragma unroll 1
      do {
        float gradient[kKeys / 2];
        float scores[kKeys / 2];
        shared.values.full[0].wait(v_cursor.phase);
        start_product<kWidth>(gradient, shared.grad_out.along_rows(warp / 4 * 64), shared.v[0].along_rows());
        shared.keys.full[k_cursor.stage].wait(k_cursor.phase);
        start_product<kWidth>(scores, shared.q.along_rows(warp / 4 * 64),
                              shared.k[k_cursor.stage].along_rows());
        finish<1>(gradient);
        release(shared.values.empty[0]);
        v_cursor.advance();
        finish<0>(scores);
        hide_keys(scores, op.causal, query, key, block.length);
#pragma unroll
        for (int i = 0; i < kKeys / 2; ++i) {
          scores[i] = power_of_two(scores[i] * to_log2 - shift[i / 2 % 2]) * (gradient[i] - delta[i / 2 % 2]);
        }
        uint32_t rounded[kKeys / 4];
        narrow(scores, rounded);
        start_adding(sums, rounded, shared.k[k_cursor.stage].down_rows());
        finish<0>(sums);
        release(shared.keys.empty[k_cursor.stage]);
        k_cursor.advance();
      } while ((key -= kKeys) >= 0);

#pragma unroll
      for (float& sum : sums) sum *= op.scale;
      // Only this warp's products read these rows of q, so they can be its way out.
      store_strip(sums, shared.q.boxes[0] + warp * kWarpRows * kBoxRowBytes,
                  arguments.grad_q.block(block.start + query, ticket.head * op.head_size,
                                         block.length - query, op.head_size));
      cute::tma_store_fence();
      shared.queries.empty[0].arrive();
    }
  }
};

__global__ void __launch_bounds__(kBackwardThreads, 1)
    wide_attention_grad_q(const __grid_constant__ Arguments arguments) {
  run_backward<WideGradQ>(arguments);
}

}  // namespace

void run_wide_grad_q(const BackwardArguments& backward, const Gpu& gpu) {
  const Attention& op = backward.op.forward;
  const Arguments arguments{.q = head_map(op.q, op.head_size, kQueries),
                            .k = backward.k,
                            .v = backward.v,
                            .grad_out = head_map(backward.op.grad_out, op.head_size, kQueries),
                            .op = op,
                            .grad_q = backward.op.grad_q,
                            .schedule = Schedule(op, kQueries, backward.heads, backward.op.scratch, gpu),
                            .deltas = backward.deltas,
                            .heads_per_key = static_cast<int>(op.heads() / op.key_heads())};
  launch(gpu, wide_attention_grad_q, backward_grid<WideGradQ>(gpu), arguments);
}

}  // namespace tigon::sm90
