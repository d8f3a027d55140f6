// The forward pass, after FlashAttention-3 (arXiv 2407.08608). One warp feeds keys and values. Each warpgroup
// has 64 queries, and they take turns at the tensor cores: one's softmax runs under the others' products, and
// under its own product with the previous block's values.
#include "core/access.h"
#include "core/kernel_table.h"
#include "kernels/attention/sm90/attention.h"
#include "kernels/attention/sm90/schedule.cuh"
#include "kernels/attention/sm90/tiles.cuh"

namespace tigon {
namespace {

using namespace sm90;

struct Arguments {
  CUtensorMap q;
  CUtensorMap k;
  CUtensorMap v;
  Attention op;
  Schedule schedule;
  int heads_per_key;
};

template <int kWidth>
struct Forward {
  // Narrow heads are bound by the softmax, and a third warpgroup hides more of it.
  static constexpr int kGroups = kWidth == 64 ? 3 : 2;
  static constexpr int kQueries = 64 * kGroups;
  static constexpr int kKeys = kWidth == 256 ? 64 : 128;
  static constexpr int kStages = 2;
  static constexpr int kWarps = 4 * kGroups;
  static constexpr int kThreads = (kGroups + 1) * kWarpgroup;

  struct Shared {
    Tile<kQueries, kWidth> q;
    Tile<kKeys, kWidth> k[kStages];
    Tile<kKeys, kWidth> v[kStages];
    char outgoing[kWarps][kWarpRows * kBoxRowBytes];
    Ticket ticket;  // arrives with q
    TransferBarrier q_full;
    Barrier q_empty;
    Ring<kStages> keys;
    Ring<kStages> values;
  };

  const Arguments& arguments;
  Shared& shared;

  __device__ void produce() const {
    PipelineState<kStages> k_cursor;
    PipelineState<kStages> v_cursor;
    for (uint32_t phase = 1;; phase ^= 1) {
      const Ticket ticket = arguments.schedule.draw();
      const RowBlock& block = ticket.block;
      const int key_head = ticket.head / arguments.heads_per_key;
      if (WarpTeam::lane() == 0) {
        const int last = block.last_key_block(arguments.op.causal, kQueries, kKeys);
        if (block.length > 0) shared.keys.send(shared.k, k_cursor, arguments.k, block.start + last, key_head);
        shared.q_empty.wait(phase);
        shared.ticket = ticket;
        shared.q_full.arrive_and_expect_tx(block.length > 0 ? sizeof(shared.q) : 0);
        if (block.length > 0)
          shared.q.load(arguments.q, shared.q_full, block.start + block.first_query(kQueries), ticket.head);
        for (int key = last; block.length > 0 && key >= 0; key -= kKeys) {
          if (key > 0) shared.keys.send(shared.k, k_cursor, arguments.k, block.start + key - kKeys, key_head);
          shared.values.send(shared.v, v_cursor, arguments.v, block.start + key, key_head);
        }
      }
      __syncwarp();
      if (block.length == 0) return;
    }
  }

  // The running softmax of a thread's two rows.
  struct Softmax {
    float to_log2;
    float max[2] = {-1e30F, -1e30F};  // Finite, because a block may hide all its keys from a row.
    float sum[2] = {};                // this thread's share
    float decay[2];

    __device__ __forceinline__ void update(float (&scores)[kKeys / 2]) {
      float shift[2];
#pragma unroll
      for (int row = 0; row < 2; ++row) {
        float top = max[row];
#pragma unroll
        for (int i = 0; i < kKeys / 2; i += 4)
          top = fmaxf(top, fmaxf(scores[i + 2 * row], scores[i + 2 * row + 1]));
        top = fmaxf(top, __shfl_xor_sync(kAllLanes, top, 1));
        top = fmaxf(top, __shfl_xor_sync(kAllLanes, top, 2));
        decay[row] = power_of_two((max[row] - top) * to_log2);
        max[row] = top;
        shift[row] = top * to_log2;
        sum[row] *= decay[row];
      }
#pragma unroll
      for (int i = 0; i < kKeys / 2; ++i) {
        scores[i] = power_of_two(scores[i] * to_log2 - shift[i / 2 % 2]);
        sum[i / 2 % 2] += scores[i];
      }
    }
  };

  static __device__ void await_turn(int group) { cutlass::arch::NamedBarrier::sync(2 * kWarpgroup, group); }
  static __device__ void pass_turn(int group) {
    cutlass::arch::NamedBarrier::arrive(2 * kWarpgroup, group + 1 == kGroups ? 0 : group + 1);
  }

  __device__ __forceinline__ void consume() const {
    const Attention& op = arguments.op;
    const int warp = __shfl_sync(kAllLanes, threadIdx.x / kWarpSize - 4, 0);
    const int group = warp / 4;
    PipelineState<kStages> k_cursor;
    PipelineState<kStages> v_cursor;
    if (group == kGroups - 1) pass_turn(group);
    for (uint32_t phase = 0;; phase ^= 1) {
      shared.q_full.wait(phase);
      const Ticket ticket = shared.ticket;
      const RowBlock& block = ticket.block;
      if (block.length == 0) break;
      const int query = block.first_query(kQueries) + warp * kWarpRows;
      float out[kWidth / 2] = {};
      float scores[kKeys / 2];
      uint32_t weights[kKeys / 4];
      Softmax softmax{op.scale * kLog2E};

      const auto start_scores = [&] {
        shared.keys.full[k_cursor.stage].wait(k_cursor.phase);
        await_turn(group);
        start_product<kWidth>(scores, shared.q.along_rows(64 * group), shared.k[k_cursor.stage].along_rows());
      };
      const auto take_scores = [&](int key) {
        release(shared.keys.empty[k_cursor.stage]);
        k_cursor.advance();
        hide_keys(scores, op.causal, query, key, block.length);
        softmax.update(scores);
      };
      const auto start_values = [&] {
        shared.values.full[v_cursor.stage].wait(v_cursor.phase);
        start_adding(out, weights, shared.v[v_cursor.stage].down_rows());
      };
      const auto finish_values = [&] {
        finish<0>(out);
        release(shared.values.empty[v_cursor.stage]);
        v_cursor.advance();
      };

      int key = block.last_key_block(arguments.op.causal, kQueries, kKeys);
      start_scores();
      pass_turn(group);
      finish<0>(scores);
      take_scores(key);
      sm90::narrow(scores, weights);
#pragma unroll 1
      for (key -= kKeys; key >= 0; key -= kKeys) {
        start_scores();
        start_values();
        pass_turn(group);
        finish<1>(scores);
        take_scores(key);
        fence_registers(scores);
        // This has long arrived. The branch in it stops ptxas from waiting for the product before the
        // softmax.
        shared.values.full[v_cursor.stage].wait(v_cursor.phase);
        finish_values();
        sm90::narrow(scores, weights);
#pragma unroll
        for (int i = 0; i < kWidth / 2; ++i) out[i] *= softmax.decay[i / 2 % 2];
      }
      shared.q_empty.arrive();
      start_values();

      float inverse[2];
#pragma unroll
      for (int row = 0; row < 2; ++row) {
        const float sum = WarpTeam::sum(softmax.sum[row], 4);
        inverse[row] = __frcp_rn(sum);
        if (const int own = query + row_of(2 * row); own < block.length && column_of(0) == 0) {
          op.lse[ticket.head * op.q.rows + block.start + own] = softmax.max[row] * op.scale + __logf(sum);
        }
      }
      finish_values();
#pragma unroll
      for (int i = 0; i < kWidth / 2; ++i) out[i] *= inverse[i / 2 % 2];
      store_strip(
          out, shared.outgoing[warp],
          op.out.block(block.start + query, ticket.head * op.head_size, block.length - query, op.head_size));
    }
    if (group == 0) await_turn(group);
  }
};

template <int kWidth>
__global__ void __launch_bounds__(Forward<kWidth>::kThreads, 1)
    attention_forward(const __grid_constant__ Arguments arguments) {
  using F = Forward<kWidth>;
  extern __shared__ __align__(1024) char memory[];
  auto& shared = *reinterpret_cast<typename F::Shared*>(memory);
  if (threadIdx.x == 0) {
    shared.q_full.init(1);
    shared.q_empty.init(F::kWarps * kWarpSize);  // Every thread reads the ticket.
    shared.keys.init(F::kWarps);
    shared.values.init(F::kWarps);
    cutlass::arch::fence_barrier_init();
  }
  __syncthreads();
  wait_for_previous_kernel();
  if (threadIdx.x < kWarpgroup) {
    cutlass::arch::warpgroup_reg_dealloc<F::kGroups == 3 ? 32 : 40>();
    if (threadIdx.x < kWarpSize) F{arguments, shared}.produce();
  } else {
    cutlass::arch::warpgroup_reg_alloc<F::kGroups == 3 ? 160 : 232>();
    F{arguments, shared}.consume();
  }
}

}  // namespace

bool suits_sm90(const Attention& op, const Gpu& gpu) {
  return runs_sm90(Operator::attention, gpu) && op.q.dtype == DType::bf16 && op.q.rows > 0 &&
         op.head_size % 8 == 0 && op.scale > 0.0F && all_aligned({op.q, op.k, op.v}, 8);
}

int64_t scratch_size(const Sm90Attention& op) {
  return with_width(op.attention.head_size,
                    [&](auto width) { return Schedule::words(op.attention, Forward<width>::kQueries); });
}

void run(const Sm90Attention& hopper, const Gpu& gpu) {
  const Attention& op = hopper.attention;
  with_width(op.head_size, [&](auto width) {
    using F = Forward<width>;
    const Arguments arguments{
        .q = head_map(op.q, op.head_size, F::kQueries),
        .k = head_map(op.k, op.head_size, F::kKeys),
        .v = head_map(op.v, op.head_size, F::kKeys),
        .op = op,
        .schedule = Schedule(op, F::kQueries, static_cast<int>(op.heads()), hopper.scratch, gpu),
        .heads_per_key = static_cast<int>(op.heads() / op.key_heads())};
    launch(gpu, attention_forward<width>,
           {.blocks = dim3(gpu.multiprocessors),
            .threads = F::kThreads,
            .shared_bytes = sizeof(typename F::Shared),
            .starts_early = true},
           arguments);
  });
}

}  // namespace tigon
