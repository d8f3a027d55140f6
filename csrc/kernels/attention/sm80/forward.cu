// The forward pass, after FlashAttention-2 (arXiv 2307.08691). With mma.sync, every operand passes through
// ldmatrix, and shared memory's bandwidth is as scarce as the tensor cores. Each warp therefore keeps 32
// queries in registers, and only K and V stream through shared memory.
//
// Under GQA, the warps of a thread block take the same queries of different heads. They then share their keys
// and values, and under a causal mask they all end at the same key.
#include <numeric>

#include "kernels/attention/sm80/attention.h"
#include "kernels/attention/sm80/tiles.cuh"

namespace tigon {
namespace {

using namespace sm80;

struct ForwardParams {
  Attention op;
  TileScheduler scheduler;
  int block_heads;  // the query heads of one thread block
  int block_m;      // its queries in each of them
  int gqa_group;
};

// The running softmax of a thread's rows, in base 2.
template <int kM>
struct OnlineSoftmax {
  // A row's shift follows its maximum only when that has grown by more than this, which is rare after the
  // first keys. Most steps then need no shuffles and no rescaling, as in FlashAttention-4.
  static constexpr float kSlack = 2.0F;

  float scale_log2;
  float shift[kM][2];
  float sum[kM][2] = {};  // this thread's part

  __device__ explicit OnlineSoftmax(float scale) : scale_log2(scale * kLog2E) {
    for_each_fragment(shift, [&](int m, int row) { shift[m][row] = -INFINITY; });
  }

  // Turns scores into unnormalised probabilities. On the first call, every row must have a finite score.
  template <int kN, int kD>
  __device__ __forceinline__ void update(Accumulator (&scores)[kM][kN], Accumulator (&out)[kM][kD]) {
    float top[kM][2];
    bool has_grown = false;
    for_each_fragment(top, [&](int m, int row) {
      float max = scores[m][0][2 * row];
#pragma unroll
      for (int i = 1; i < 4 * kN; ++i) max = fmaxf(max, scores[m][i / 4][Accumulator::index(row, i % 4)]);
      top[m][row] = max * scale_log2;
      has_grown |= top[m][row] > shift[m][row] + kSlack;
    });
    if (__any_sync(kAllLanes, has_grown)) {
      for_each_fragment(top, [&](int m, int row) {
        float max = fmaxf(top[m][row], shift[m][row]);
        max = fmaxf(max, __shfl_xor_sync(kAllLanes, max, 1));
        max = fmaxf(max, __shfl_xor_sync(kAllLanes, max, 2));
        const float decay = exp2_approx(shift[m][row] - max);
        shift[m][row] = max;
        sum[m][row] *= decay;
        scale_row(out[m], row, decay);
      });
    }
    for_each_fragment(scores, [&](int m, int n) {
#pragma unroll
      for (int i = 0; i < 8; ++i) {
        scores[m][n][i] = exp2_approx(scores[m][n][i] * scale_log2 - shift[m][i / 2 % 2]);
        sum[m][i / 2 % 2] += scores[m][n][i];
      }
    });
  }

  // Normalises the output, and writes the log-sum-exp of the warp's first `rows` rows.
  template <int kD>
  __device__ __forceinline__ void finish(Accumulator (&out)[kM][kD], float* lse, int rows) const {
    for_each_fragment(sum, [&](int m, int row) {
      const float total = WarpTeam::sum(sum[m][row], 4);
      scale_row(out[m], row, __fdividef(1.0F, total));
      const int query = m * kFragment + Accumulator::row(2 * row);
      if (query < rows && Accumulator::col(0) == 0) lse[query] = (shift[m][row] + __log2f(total)) / kLog2E;
    });
  }

  template <int kD>
  static __device__ __forceinline__ void scale_row(Accumulator (&out)[kD], int row, float factor) {
#pragma unroll
    for (int i = 0; i < 4 * kD; ++i) out[i / 4][Accumulator::index(row, i % 4)] *= factor;
  }
};

constexpr int kWarps = 4;
constexpr int kThreads = kWarps * kWarpSize;
constexpr int kWarpM = 32;

template <int kHeadDim>
struct Forward {
  static constexpr int kBlockN = kHeadDim == 128 ? 32 : 64;
  // Sizes in fragments: a warp's queries, a step's keys, and the head dimension.
  static constexpr int kM = kWarpM / kFragment;
  static constexpr int kN = kBlockN / kFragment;
  static constexpr int kD = kHeadDim / kFragment;
  using Row = TileRow<kHeadDim>;
  using Rows = HeadRows<BFloat16>;

  using Queries = ResidentOperand<kM, kD, (kHeadDim == 128 ? 3 : 0), kWarps>;

  struct Stage {
    Row k[kBlockN];
    Row v[kBlockN];
  };

  struct Shared {
    union {
      Stage stages[2];
      Row staging[kWarps][kWarpM];  // for Q before the mainloop, and for the output after it
    };
    [[no_unique_address]] typename Queries::Parking parked_q;
  };
  // Two thread blocks fit in the 100 KiB of an RTX card's SM, so one's softmax overlaps with the other's
  // GEMMs.
  static_assert(sizeof(Shared) <= 49 * 1024);

  // Hides the keys that a query does not see. `query` and `key` are the first of the scores.
  static __device__ __forceinline__ void mask(Accumulator (&scores)[kM][kN], bool causal, int query, int key,
                                              int seqlen) {
    if (key + kBlockN <= (causal ? query : seqlen)) return;
    for_each_fragment(scores, [&](int m, int n) {
#pragma unroll
      for (int i = 0; i < 8; ++i) {
        const int end = causal ? query + m * kFragment + Accumulator::row(i) + 1 : seqlen;
        if (n * kFragment + Accumulator::col(i) >= end - key) scores[m][n][i] = -INFINITY;
      }
    });
  }

  static __device__ __forceinline__ void run(const ForwardParams& params, Shared& shared) {
    const Attention& op = params.op;
    const WorkTile work = params.scheduler.work_at(blockIdx.x);
    const RowBlock& block = work.block;
    if (block.seqlen == 0) return;
    const int head_dim = static_cast<int>(op.head_dim);
    const int warp = warp_index();
    const int head = work.head * params.block_heads + warp % params.block_heads;
    const int kv_head = work.head * params.block_heads / params.gqa_group;
    const int query = block.first_query(params.block_m) + warp / params.block_heads * kWarpM;
    const int last_key = block.last_key_block(op.causal, params.block_m, kBlockN);
    const int warp_end = query >= block.seqlen ? 0 : (op.causal ? query + kWarpM : block.seqlen);

    load_tile<kWarpM, kWarpSize>(shared.staging[warp], Rows::of_queries(op.q, block, query, head, head_dim));
    commit_copies();
    wait_for_copies<0>();
    __syncwarp();
    const Queries q(shared.staging[warp], shared.parked_q, warp);
    __syncthreads();

    const auto load_stage = [&](int key) {
      auto& stage = shared.stages[key / kBlockN % 2];
      load_tile<kBlockN, kThreads>(stage.k, Rows::of_keys(op.k, block, key, kv_head, head_dim));
      load_tile<kBlockN, kThreads>(stage.v, Rows::of_keys(op.v, block, key, kv_head, head_dim));
      commit_copies();
    };
    load_stage(0);
    Accumulator out[kM][kD] = {};
    OnlineSoftmax<kM> softmax(op.scale);
#pragma unroll 1
    for (int key = 0; key <= last_key; key += kBlockN) {
      wait_for_copies<0>();
      __syncthreads();
      if (key < last_key) load_stage(key + kBlockN);
      if (key >= warp_end) continue;
      const auto& stage = shared.stages[key / kBlockN % 2];
      Accumulator scores[kM][kN] = {};
      warp_gemm<kD>(scores, q, in_tile<Operand::b, Reduces::columns>(stage.k));
      mask(scores, op.causal, query, key, block.seqlen);
      softmax.update(scores, out);
      warp_gemm<kN>(
          out, [&](int m, int n) { return scores[m][n].rounded(); },
          in_tile<Operand::b, Reduces::rows>(stage.v));
    }

    softmax.finish(out, op.lse + head * op.q.rows + block.query_start + query, block.seqlen - query);
    __syncthreads();
    store_tile(out, shared.staging[warp], Rows::of_queries(op.out, block, query, head, head_dim));
  }
};

template <int kHeadDim>
__global__ void __launch_bounds__(kThreads, 2)
    attention_forward_sm80(const __grid_constant__ ForwardParams params) {
  extern __shared__ __align__(16) char memory[];
  Forward<kHeadDim>::run(params, *reinterpret_cast<typename Forward<kHeadDim>::Shared*>(memory));
}

int block_heads(const Attention& op) {
  return std::gcd(static_cast<int>(op.heads() / op.kv_heads()), kWarps);
}
int block_m(const Attention& op) { return kWarps / block_heads(op) * kWarpM; }

}  // namespace

int64_t scratch_size(const Sm80Attention& op) {
  return TileScheduler::scratch_words(op.attention, block_m(op.attention));
}

void run(const Sm80Attention& sm80_op, const Gpu& gpu) {
  const Attention& op = sm80_op.attention;
  const int tiles_per_block = static_cast<int>(op.heads()) / block_heads(op);
  const ForwardParams params{
      .op = op,
      .scheduler = TileScheduler(op, block_m(op), tiles_per_block, sm80_op.scratch, gpu),
      .block_heads = block_heads(op),
      .block_m = block_m(op),
      .gqa_group = static_cast<int>(op.heads() / op.kv_heads())};
  with_sm80_head_dim(op.head_dim, [&](auto padded_dim) {
    launch(gpu, attention_forward_sm80<padded_dim>,
           {.blocks = dim3(TileScheduler::max_blocks(op, params.block_m) * tiles_per_block),
            .threads = kThreads,
            .shared_bytes = sizeof(typename Forward<padded_dim>::Shared)},
           params);
  });
}

}  // namespace tigon
