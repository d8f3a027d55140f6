// What the backward kernels share. A block keeps one block of keys and values, with their gradients in
// registers, and one warp streams past it the queries that see those keys, from the last down, for each query
// head that it serves. Everything is transposed: scores are [keys, queries].
//
// The softmax's scale is folded into the probabilities, so grad_q and grad_k need none and grad_v is divided
// by it.
#pragma once

#include "kernels/attention/sm90/attention.h"
#include "kernels/attention/sm90/schedule.cuh"
#include "kernels/attention/sm90/tiles.cuh"

namespace tigon::sm90 {

constexpr int kBackwardWarps = 8;
constexpr int kBackwardThreads = 3 * kWarpgroup;

constexpr int backward_keys(int width) { return width > 128 ? 64 : 128; }
constexpr int backward_queries(int width) { return width == 64 ? 128 : 64; }

struct BackwardArguments {
  CUtensorMap q;
  CUtensorMap k;
  CUtensorMap v;
  CUtensorMap grad_out;
  CUtensorMap grad_q;  // fp32, as are the next two, which only splits use
  CUtensorMap grad_k;
  CUtensorMap grad_v;
  Sm90AttentionBackward op;
  Schedule schedule;
  const float* deltas;  // [H, T]: each row's sum of out x grad_out
  int32_t* turns;       // [block of queries][H][warp]: how many blocks of keys have added to it
  int heads;
  int heads_per_split;
  float log2_scale;
};

void run_wide_backward(const BackwardArguments& arguments, const Gpu& gpu);
void run_wide_grad_q(const BackwardArguments& arguments, const Gpu& gpu);

template <int kWidth, int kStages>
struct BackwardInputs {
  static constexpr int kKeys = backward_keys(kWidth);
  static constexpr int kQueries = backward_queries(kWidth);

  struct Tiles {
    Tile<kKeys, kWidth> k;
    Tile<kKeys, kWidth> v;
    Tile<kQueries, kWidth> q[kStages];
    Tile<kQueries, kWidth> grad_out[kStages];
  };

  struct Control {
    float shifts[kStages][kQueries];  // Infinite past the sample's end, which makes those rows' shares zero.
    float deltas[kStages][kQueries];
    Ticket ticket;  // arrives with the keys
    TransferBarrier keys_full;
    Barrier keys_empty;
    TransferBarrier full[kStages];
    Barrier empty[kStages];

    __device__ void init() {
      keys_full.init(1);
      keys_empty.init(kBackwardWarps * kWarpSize);  // Every thread reads the ticket.
      for (int stage = 0; stage < kStages; ++stage) {
        full[stage].init(1 + kWarpSize);
        empty[stage].init(kBackwardWarps);
      }
    }
  };

  // One block of queries of one head.
  struct Step {
    int query;
    int head;
  };

  // The steps of one ticket.
  struct Walk {
    Step step;
    int first_head;
    int end_head;
    int lowest;

    __device__ Walk(const BackwardArguments& arguments, const Ticket& ticket)
        : first_head(ticket.head * arguments.heads_per_split),
          end_head(first_head + arguments.heads_per_split),
          lowest(arguments.op.forward.causal ? ticket.block.index * kKeys : 0) {
      step = {(ticket.block.length - 1) / kQueries * kQueries, first_head};
    }

    __device__ bool advance() {
      if (++step.head < end_head) return true;
      step = {step.query - kQueries, first_head};
      return step.query >= lowest;
    }
  };

  static __device__ void produce(const BackwardArguments& arguments, Tiles& tiles, Control& control) {
    const Attention& op = arguments.op.forward;
    const int lane = WarpTeam::lane();
    PipelineState<kStages> cursor;
    for (uint32_t phase = 1;; phase ^= 1) {
      const Ticket ticket = arguments.schedule.draw();
      const RowBlock& block = ticket.block;
      const auto send = [&](Step step) {
        float shifts[kQueries / kWarpSize];
        float deltas[kQueries / kWarpSize];
#pragma unroll
        for (int i = 0; i < kQueries / kWarpSize; ++i) {
          const int query = step.query + i * kWarpSize + lane;
          const int64_t index = step.head * op.q.rows + block.start + query;
          shifts[i] = query < block.length ? op.lse[index] : INFINITY;
          deltas[i] = query < block.length ? arguments.deltas[index] : 0.0F;
        }
        TransferBarrier& full = control.full[cursor.stage];
        control.empty[cursor.stage].wait(cursor.phase ^ 1);
        if (lane == 0) {
          full.arrive_and_expect_tx(2 * sizeof(tiles.q[0]));
          tiles.q[cursor.stage].load(arguments.q, full, block.start + step.query, step.head);
          tiles.grad_out[cursor.stage].load(arguments.grad_out, full, block.start + step.query, step.head);
        }
#pragma unroll
        for (int i = 0; i < kQueries / kWarpSize; ++i) {
          control.shifts[cursor.stage][i * kWarpSize + lane] = shifts[i] * kLog2E - arguments.log2_scale;
          control.deltas[cursor.stage][i * kWarpSize + lane] = deltas[i];
        }
        full.arrive();
        cursor.advance();
      };
      Walk walk(arguments, ticket);
      if (block.length > 0) send(walk.step);
      control.keys_empty.wait(phase);
      if (lane == 0) {
        control.ticket = ticket;
        control.keys_full.arrive_and_expect_tx(block.length > 0 ? 2 * sizeof(tiles.k) : 0);
        if (block.length > 0) {
          const int token = block.start + block.index * kKeys;
          tiles.k.load(arguments.k, control.keys_full, token, ticket.head / arguments.op.splits);
          tiles.v.load(arguments.v, control.keys_full, token, ticket.head / arguments.op.splits);
        }
      }
      if (block.length == 0) return;
      while (walk.advance()) send(walk.step);
    }
  }

  // Scores to probabilities, times the scale. `key` is the first of this warp's strip.
  static __device__ __forceinline__ void exponentiate(float (&scores)[kQueries / 2], const Attention& op,
                                                      const float* shifts, int key, int query, int length) {
    if (key + kWarpRows > (op.causal ? query : length)) {
      int first_seeing[2];
#pragma unroll
      for (int row = 0; row < 2; ++row) {
        const int own = key + row_of(2 * row);
        first_seeing[row] = op.causal ? own - query - column_of(0) : (own < length ? 0 : kQueries);
      }
#pragma unroll
      for (int i = 0; i < kQueries / 2; ++i) {
        scores[i] = i / 4 * 8 + i % 2 < first_seeing[i / 2 % 2] ? -INFINITY : scores[i];
      }
    }
    const float to_log2 = op.scale * kLog2E;
#pragma unroll
    for (int i = 0; i < kQueries / 2; i += 4) {
      const float2 shift = *reinterpret_cast<const float2*>(shifts + column_of(i));
#pragma unroll
      for (int j = 0; j < 4; ++j)
        scores[i + j] = power_of_two(scores[i + j] * to_log2 - (j % 2 == 0 ? shift.x : shift.y));
    }
  }

  // The probabilities' gradient to the scores'.
  static __device__ __forceinline__ void differentiate(float (&gradient)[kQueries / 2],
                                                       const float (&probabilities)[kQueries / 2],
                                                       const float* deltas) {
#pragma unroll
    for (int i = 0; i < kQueries / 2; i += 4) {
      const float2 delta = *reinterpret_cast<const float2*>(deltas + column_of(i));
#pragma unroll
      for (int j = 0; j < 4; ++j)
        gradient[i + j] = probabilities[i + j] * (gradient[i + j] - (j % 2 == 0 ? delta.x : delta.y));
    }
  }

  // Calls add(), which adds this warp's share of a step's grad_q; in order of the keys, if that is asked for.
  // Tickets are drawn in that order too, so the block whose turn it is has always started.
  template <class Add>
  static __device__ __forceinline__ void in_turn(const BackwardArguments& arguments, const RowBlock& block,
                                                 Step step, int warp, const Add& add) {
    const auto turn = [&] {
      const int64_t queries = int64_t{block.first} * (kKeys / kQueries) + step.query / kQueries;
      return arguments.turns + (queries * arguments.heads + step.head) * kBackwardWarps + warp;
    };
    if (arguments.op.deterministic) {
      // The vote shows the compiler that the warp stays together, so descriptors stay in uniform registers.
      int now;
      do {
        asm volatile("ld.acquire.gpu.global.s32 %0, [%1];" : "=r"(now) : "l"(turn()) : "memory");
      } while (__any_sync(kAllLanes, now != block.index));
    }
    add();
    if (arguments.op.deterministic) {
      asm volatile("cp.async.bulk.wait_group 0; fence.proxy.async.global;" ::: "memory");
      __syncwarp();
      if (WarpTeam::lane() == 0)
        asm volatile("st.release.gpu.global.s32 [%0], %1;" ::"l"(turn()), "r"(block.index + 1) : "memory");
    }
  }
};

// A warp's way out: boxes of 16 rows of 32 floats.
template <int kBoxes>
struct Outgoing {
  static constexpr int kCols = kBoxRowBytes / sizeof(float);
  char boxes[kBoxes][kWarpRows * kBoxRowBytes];

  __device__ void await() {
    cute::tma_store_wait<0>();
    __syncwarp();
  }

  // Adds a strip to fp32 memory, up to the head's size. Rows past the sample's end add zeros to the next
  // one's.
  template <int kCount>
  __device__ __forceinline__ void add(const float (&sums)[kCount], const CUtensorMap& map, int col, int token,
                                      int head, int head_size) {
    const int lane = WarpTeam::lane();
    // Odd rows write their two halves in the other order, so that no two rows meet in a bank.
    const bool swaps = lane / 4 % 2 != 0;
    const int place = lane / 4 * kBoxRowBytes + ((lane % 4 * 8 + (swaps ? 64 : 0)) ^ (lane / 4 * 16));
    const auto pair = [&](int i) { return i < kCount ? float2{sums[i], sums[i + 1]} : float2{}; };
#pragma unroll
    for (int first = 0; first < 2 * kCount; first += kBoxes * kCols) {
      await();
#pragma unroll
      for (int offset = 0; offset < kBoxes * kCols / 2; offset += 2) {
        const int i = first / 2 + offset;
        if (i / 16 * 16 >= kCount) continue;
        char* box = boxes[offset / 16] + i / 2 % 2 * 8 * kBoxRowBytes;
        *reinterpret_cast<float2*>(box + (place ^ (i / 4 % 4 * 32))) = swaps ? pair(i ^ 8) : pair(i);
      }
      cute::tma_store_fence();
      __syncwarp();
      if (cute::elect_one_sync()) {
#pragma unroll
        for (int box = 0; box < kBoxes; ++box) {
          const int offset = first + box * kCols;
          if (offset < 2 * kCount && col + offset < head_size)
            cute::SM90_TMA_REDUCE_ADD_3D::copy(&map, boxes[box], col + offset, token, head);
        }
      }
      cute::tma_store_arrive();
    }
  }

  // Delivers a strip of grad_k or grad_v.
  template <int kCount>
  __device__ __forceinline__ void deliver(const float (&sums)[kCount], const BackwardArguments& arguments,
                                          const CUtensorMap& map, const Matrix& out, const Ticket& ticket,
                                          int key) {
    const int size = static_cast<int>(arguments.op.forward.head_size);
    const int token = ticket.block.start + key;
    if (arguments.op.splits > 1) return add(sums, map, 0, token, ticket.head / arguments.op.splits, size);
    await();
    store_strip(sums, boxes[0], out.block(token, ticket.head * size, ticket.block.length - key, size));
  }
};

// A kernel's body.
template <class Kernel, class Arguments>
__device__ __forceinline__ void run_backward(const Arguments& arguments) {
  extern __shared__ __align__(1024) char memory[];
  auto& shared = *reinterpret_cast<typename Kernel::Shared*>(memory);
  if (threadIdx.x == 0) {
    shared.init();
    cutlass::arch::fence_barrier_init();
  }
  __syncthreads();
  wait_for_previous_kernel();
  if (threadIdx.x < kWarpgroup) {
    cutlass::arch::warpgroup_reg_dealloc<24>();
    if (threadIdx.x < kWarpSize) Kernel::produce(arguments, shared);
  } else {
    cutlass::arch::warpgroup_reg_alloc<240>();
    Kernel::consume(arguments, shared);
    cute::tma_store_wait<0>();
  }
}

template <class Kernel>
Grid backward_grid(const Gpu& gpu) {
  return {.blocks = dim3(gpu.multiprocessors),
          .threads = kBackwardThreads,
          .shared_bytes = sizeof(typename Kernel::Shared),
          .starts_early = true};
}

}  // namespace tigon::sm90
