// Code that the backward kernels share. A thread block holds one block of K and V, with dK and dV in
// registers. For each query head that it serves, a producer warp streams in the query blocks that see those
// keys. Everything is transposed, so scores are [keys, queries].
//
// The softmax scale is folded into the probabilities. dQ and dK then need no scaling, and dV is divided by
// the scale at the end.
//
// The kernels are bound by the bandwidth of shared memory, where wgmma takes precedence over ordinary loads.
// Each query's lse and delta are therefore not loaded, but subtracted by one more step of their GEMMs.
#pragma once

#include "kernels/attention/sm90/attention.h"
#include "kernels/attention/sm90/tiles.cuh"

namespace tigon::sm90 {

constexpr int kBackwardConsumerGroups = 2;
constexpr int kBackwardConsumerWarps = 4 * kBackwardConsumerGroups;
constexpr int kBackwardThreads = (kBackwardConsumerGroups + 1) * kWarpgroup;

constexpr int backward_block_m(int64_t head_dim) { return head_dim <= 64 ? 128 : 64; }

struct BackwardParams {
  TileMaps q;
  TileMaps k;
  TileMaps v;
  TileMaps grad_out;
  // The three gradients' descriptors are for fp32. Those of grad_k and grad_v are used only with splits.
  CUtensorMap grad_q;
  CUtensorMap grad_k;
  CUtensorMap grad_v;
  Sm90AttentionBackward op;
  BackwardPlan plan;
  float log_scale;
  float inv_scale;
};

void run_grad_kv_hdim256(const BackwardParams& params, const Gpu& gpu);
void run_grad_q_hdim256(const BackwardParams& params, const Gpu& gpu);

// Splits a float into three bf16 terms whose sum is exact, and pads them with a zero.
inline __device__ uint2 bf16_terms(float value) {
  const uint32_t high = __float_as_uint(value) & 0xffff0000U;
  value -= __uint_as_float(high);
  const uint32_t middle = __float_as_uint(value) & 0xffff0000U;
  value -= __uint_as_float(middle);
  return {high | middle >> 16, __float_as_uint(value) >> 16};
}

template <int kHeadDim>
struct BackwardMainloop {
  static constexpr int kStages = 2;
  static constexpr int kBlockN = backward_block_n(kHeadDim);
  static constexpr int kBlockM = backward_block_m(kHeadDim);

  struct Tiles {
    Tile<kBlockN, kHeadDim> k;
    Tile<kBlockN, kHeadDim> v;
    Tile<kBlockM, kHeadDim> q[kStages];
    Tile<kBlockM, kHeadDim> grad_out[kStages];
  };

  // What the GEMMs add to one query's column, as a row of an unswizzled wgmma operand.
  struct alignas(16) Biases {
    uint2 scores;      // (log(scale) - lse) / scale
    uint2 grad_probs;  // -delta
  };

  struct Control {
    Biases biases[kStages][kBlockM];
    WorkTile work;  // `kv_full` also publishes the work tile.
    TransactionBarrier kv_full;
    Barrier kv_empty;
    TransactionBarrier full[kStages];
    Barrier empty[kStages];

    // `warps` read each work tile, and all of their threads arrive at `kv_empty`.
    __device__ void init(int warps) {
      kv_full.init(1);
      kv_empty.init(warps * kWarpSize);
      for (int stage = 0; stage < kStages; ++stage) {
        full[stage].init(1 + kWarpSize);
        empty[stage].init(kBackwardConsumerWarps);
      }
    }
  };

  static __device__ StepIterator<kBlockM, kBlockN> steps_of(const BackwardParams& params,
                                                            const WorkTile& work) {
    // In deterministic mode a key block follows its predecessor, so all must go in the same direction.
    return {work, params.plan.heads_per_split, params.op.forward.causal,
            work.ascending && !params.op.deterministic};
  }

  static __device__ void produce(const BackwardParams& params, Tiles& tiles, Control& control) {
    const Attention& op = params.op.forward;
    const int lane = WarpTeam::lane();
    PipelineState<kStages> pipe;
    for (uint32_t phase = 1;; phase ^= 1) {
      const WorkTile work = params.plan.scheduler.next_work();
      const RowBlock& block = work.block;
      const auto load_step = [&](BackwardStep step) {
        float score_biases[kBlockM / kWarpSize];
        float deltas[kBlockM / kWarpSize];
#pragma unroll
        for (int i = 0; i < kBlockM / kWarpSize; ++i) {
          const int query = step.query + i * kWarpSize + lane;
          const int64_t index = step.head * op.q.rows + block.query_start + query;
          // Queries past the sequence's end get a probability of zero. Biases must be finite, because each
          // GEMM multiplies the other's by zero.
          score_biases[i] =
              query < block.seqlen ? (params.log_scale - op.lse[index]) * params.inv_scale : -1e37F;
          deltas[i] = query < block.seqlen ? params.plan.deltas[index] : 0.0F;
        }
        TransactionBarrier& full = control.full[pipe.stage];
        control.empty[pipe.stage].wait(pipe.phase ^ 1);
        if (lane == 0) {
          full.arrive_and_expect_tx(2 * tiles.q[0].kLoadBytes);
          tiles.q[pipe.stage].load(params.q, full, block.query_start + step.query, step.head);
          tiles.grad_out[pipe.stage].load(params.grad_out, full, block.query_start + step.query, step.head);
        }
#pragma unroll
        for (int i = 0; i < kBlockM / kWarpSize; ++i) {
          control.biases[pipe.stage][i * kWarpSize + lane] = {bf16_terms(score_biases[i]),
                                                              bf16_terms(-deltas[i])};
        }
        cute::tma_store_fence();
        full.arrive();
        pipe.advance();
      };
      auto steps = steps_of(params, work);
      if (block.seqlen > 0) load_step(steps.step);
      control.kv_empty.wait(phase);
      if (lane == 0) {
        control.work = work;
        control.kv_full.arrive_and_expect_tx(block.seqlen > 0 ? 2 * tiles.k.kLoadBytes : 0);
        if (block.seqlen > 0) {
          const int token = block.seq_start + block.index * kBlockN;
          tiles.k.load(params.k, control.kv_full, token, work.head / params.op.splits);
          tiles.v.load(params.v, control.kv_full, token, work.head / params.op.splits);
        }
      }
      if (block.seqlen == 0) return;
      while (steps.advance()) load_step(steps.step);
    }
  }

  // Issues S = K Q^T, or with kGradProbs dP = V dO^T, plus its biases, for the 64 keys from `first_key` on.
  template <bool kGradProbs>
  static __device__ __forceinline__ void issue_biased_gemm(float (&acc)[kBlockM / 2], const Tiles& tiles,
                                                           const Control& control, int stage, int first_key) {
    // Operand A has ones in the four columns that meet this GEMM's biases, and zeros elsewhere.
    const uint32_t ones = WarpTeam::lane() % 4 / 2 == kGradProbs ? 0x3f803f80U : 0U;
    uint32_t selector[4] = {ones, ones, 0, 0};
    fence_registers(selector);
    begin_gemm_ss<kHeadDim>(acc, (kGradProbs ? tiles.v : tiles.k).k_major(first_key),
                            (kGradProbs ? tiles.grad_out : tiles.q)[stage].k_major());
    // Operand B's rows hold only 8 of the 16 columns. A leading offset of zero repeats them for the rest.
    constexpr uint64_t kStrideOffset = uint64_t{8 * sizeof(Biases) / 16} << 32;
    const uint64_t biases =
        kStrideOffset | (cute::cast_smem_ptr_to_uint(control.biases[stage]) & 0x3ffff) / 16;
    wgmma_step<gmma::Major::K, gmma::Major::K>(acc, &selector[0], biases, true,
                                               std::make_index_sequence<kBlockM / 2>{});
    cute::warpgroup_commit_batch();
  }

  // Turns biased scores into probabilities times the softmax scale. `key` is the first of this warp's 16
  // keys.
  static __device__ __forceinline__ void recompute_softmax(float (&scores)[kBlockM / 2], const Attention& op,
                                                           int key, int query, int seqlen) {
    if (key + kWarpRows > (op.causal ? query : seqlen)) {
      int first_visible_query[2];
#pragma unroll
      for (int row = 0; row < 2; ++row) {
        const int own_key = key + acc_row(2 * row);
        first_visible_query[row] =
            op.causal ? own_key - query - acc_col(0) : (own_key < seqlen ? 0 : kBlockM);
      }
#pragma unroll
      for (int i = 0; i < kBlockM / 2; ++i) {
        scores[i] = i / 4 * 8 + i % 2 < first_visible_query[i / 2 % 2] ? -INFINITY : scores[i];
      }
    }
    const float scale_log2e = op.scale * kLog2E;
#pragma unroll
    for (float& score : scores) score = exp2_approx(score * scale_log2e);
  }

  // Turns dP - delta into dS = P * (dP - delta), in place.
  static __device__ __forceinline__ void softmax_backward(float (&grad)[kBlockM / 2],
                                                          const float (&probs)[kBlockM / 2]) {
#pragma unroll
    for (int i = 0; i < kBlockM / 2; ++i) grad[i] *= probs[i];
  }
};

// A warp's staging buffer for its output, as TMA boxes of 16 rows of 32 floats.
template <int kBoxes>
struct StagingBuffer {
  static constexpr int kCols = kBoxRowBytes / sizeof(float);
  char boxes[kBoxes][kWarpRows * kBoxRowBytes];

  // Fills the boxes with a warp's accumulators, from `first_col` on.
  template <int kCount>
  __device__ __forceinline__ void write(const float (&acc)[kCount], int first_col = 0) {
    const int lane = WarpTeam::lane();
    // Odd rows write their two halves in the opposite order, which avoids bank conflicts.
    const bool swaps = lane / 4 % 2 != 0;
    const int byte_offset = lane / 4 * kBoxRowBytes + ((lane % 4 * 8 + (swaps ? 64 : 0)) ^ (lane / 4 * 16));
    const auto pair = [&](int i) { return i < kCount ? float2{acc[i], acc[i + 1]} : float2{}; };
#pragma unroll
    for (int offset = 0; offset < kBoxes * kCols / 2; offset += 2) {
      const int i = first_col / 2 + offset;
      if (i / 16 * 16 >= kCount) continue;
      char* box = boxes[offset / 16] + i / 2 % 2 * 8 * kBoxRowBytes;
      *reinterpret_cast<float2*>(box + (byte_offset ^ (i / 4 % 4 * 32))) = swaps ? pair(i ^ 8) : pair(i);
    }
  }

  // Adds the boxes to fp32 global memory with a TMA reduction, up to column head_dim. Rows past the end of
  // the sequence add zeros to the next sequence's rows. One thread calls this.
  __device__ void reduce(const CUtensorMap& map, int col, int token, int head, int head_dim) const {
#pragma unroll
    for (int box = 0; box < kBoxes; ++box) {
      if (col + box * kCols < head_dim)
        cute::SM90_TMA_REDUCE_ADD_3D::copy(&map, boxes[box], col + box * kCols, token, head);
    }
  }

  // Writes a warp's rows of grad_k or grad_v. With splits they are accumulated, and otherwise stored.
  template <int kCount>
  __device__ __forceinline__ void store_grad_kv(const float (&acc)[kCount], const BackwardParams& params,
                                                const CUtensorMap& map, const Matrix& out,
                                                const WorkTile& work, int key) {
    const int head_dim = static_cast<int>(params.op.forward.head_dim);
    const int token = work.block.seq_start + key;
    if (params.op.splits == 1) {
      return store_warp_tile(acc, boxes[0],
                             out.block(token, work.head * head_dim, work.block.seqlen - key, head_dim));
    }
#pragma unroll
    for (int col = 0; col < 2 * kCount; col += kBoxes * kCols) {
      write(acc, col);
      cute::tma_store_fence();
      __syncwarp();
      if (cute::elect_one_sync()) reduce(map, col, token, work.head / params.op.splits, head_dim);
      cute::tma_store_arrive();
      cute::tma_store_wait<0>();
      __syncwarp();
    }
  }
};

// The body of each backward kernel. The first warpgroup holds the producers, and the other two are consumers.
template <class Kernel, class KernelParams>
__device__ __forceinline__ void backward_kernel_body(const KernelParams& params) {
  extern __shared__ __align__(1024) char smem[];
  auto& shared = *reinterpret_cast<typename Kernel::SharedStorage*>(smem);
  if (threadIdx.x == 0) {
    shared.init();
    cutlass::arch::fence_barrier_init();
  }
  __syncthreads();
  wait_for_previous_kernel();
  if (threadIdx.x < kWarpgroup) {
    cutlass::arch::warpgroup_reg_dealloc<24>();
    if (threadIdx.x < Kernel::kProducerWarps * kWarpSize) Kernel::produce(params, shared);
  } else {
    cutlass::arch::warpgroup_reg_alloc<240>();
    Kernel::consume(params, shared);
  }
}

template <class Kernel>
Grid backward_grid(const Gpu& gpu) {
  int64_t bytes = sizeof(typename Kernel::SharedStorage);
  // compute-sanitizer takes the biases' operand for twice its size, so the last stage's is followed by as
  // much again.
  if constexpr (requires { Kernel::SharedStorage::control; })
    bytes = round_up(bytes, sizeof(Kernel::SharedStorage::control.biases[0]));
  return {.blocks = dim3(gpu.all_multiprocessors()),
          .threads = kBackwardThreads,
          .shared_bytes = bytes,
          .programmatic_launch = true};
}

}  // namespace tigon::sm90
