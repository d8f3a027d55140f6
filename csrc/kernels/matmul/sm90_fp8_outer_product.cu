// Weights' gradients from FP8 slabs. A pair of blocks takes 256 x 256 of the result, and shares the input.
#include "kernels/matmul/fp8.h"
#include "kernels/matmul/sm90_gradient_stores.cuh"
#include "kernels/matmul/sm90_slabs.cuh"

namespace tigon {
namespace {

using namespace sm90;

constexpr int kLongestSteps = kLongestFp8Sum / (kStepSlabs * kSlabRows);
static_assert(kLongestSteps % kStageSteps == 0);

struct Place {
  int group;
  int m;
  int n;
};

struct Arguments {
  Results results;
  CUtensorMap gradients[kMaxFp8Terms];
  Fp8OuterTerm terms[kMaxFp8Terms];
  const int32_t* by_size;
  int term_count;
  int groups;
  int gradient_cols;
  int first_col;
  int height;
  int down;
  int across;

  // Tiles that run together span the shorter side, so that the longer operand is read once.
  __device__ __forceinline__ bool find(int round, Place& tile) const {
    const int index = (round * gridDim.x + blockIdx.x) / kPairBlocks;
    const int rank = index / (down * across);
    if (rank >= groups) return false;
    const int place = index % (down * across);
    const int pair = down < across ? place % down : place / across;
    tile = {by_size != nullptr ? __ldg(by_size + rank) : rank,
            (pair * kPairBlocks + static_cast<int>(blockIdx.x) % kPairBlocks) * kTileM,
            (down < across ? place / down : place % across) * kTileN};
    return true;
  }

  // The slab at which a group starts.
  __device__ int slab_of(int term, int group) const {
    const Fp8OuterTerm& own = terms[term];
    if (own.offsets != nullptr) return __ldg(own.offsets + group) / kSlabRows;
    return group * static_cast<int>(ceil_div(own.rows, kSlabRows));
  }
};

struct OuterStep {
  static __device__ __forceinline__ void run(const Stage& stage, int strip, int step, bool adds,
                                             float (&sums)[kSums]) {
    issue<gmma::MMA_64x256x32_F32E5M2E4M3_SS_TN<>>(SlabTile<kTileM>::slice(stage.a[0], strip * kBox, step),
                                                   SlabTile<kTileN>::slice(stage.b[0], 0, step), adds, sums);
  }
};

__device__ __forceinline__ void send(const Arguments& arguments, Producer<false>& producer, Place tile,
                                     int term) {
  const int begin = arguments.slab_of(term, tile.group);
  const int end = arguments.slab_of(term, tile.group + 1);
  const int width = arguments.results.width;
  const auto a = SlabTile<kTileM>::of(arguments.terms[term].gradient, arguments.gradient_cols,
                                      arguments.first_col + tile.m, arguments.height - tile.m, end);
  const auto b = SlabTile<kTileN>::of(arguments.terms[term].input, width, tile.n, width - tile.n, end);
  const bool has_rows = a.run_bytes > 0;
  int slab = begin;
#pragma unroll 1
  for (; slab + kStageSlabs <= end; slab += kStageSlabs) {
    producer.send(kStageSlabs * b.run_bytes + (has_rows ? sizeof(Stage::a) : 0),
                  [&](Stage& stage, TransferBarrier& barrier) {
                    b.load<true>(stage.b[0], barrier, slab, kStageSlabs);
                    if (has_rows)
                      load_box(arguments.gradients[term], barrier, stage.a[0],
                               2 * (arguments.first_col + tile.m), slab, 0);
                  });
  }
  if (slab >= end) return;
  const int count = (end - slab + 1) / kStepSlabs * kStepSlabs;
  producer.send(count * (a.run_bytes + b.run_bytes), [&](Stage& stage, TransferBarrier& barrier) {
    b.load<true>(stage.b[0], barrier, slab, count);
    a.load<false>(stage.a[0], barrier, slab, count);
  });
}

// What is left of a tile's terms. Lane i knows term i, so that all are looked up at once.
class Remainder {
 public:
  __device__ Remainder(const Arguments& arguments, int group) {
    const int term = WarpTeam::lane();
    if (term >= arguments.term_count) return;
    steps_ = (arguments.slab_of(term, group + 1) - arguments.slab_of(term, group) + 1) / kStepSlabs;
    peak_ = __ldg(arguments.terms[term].folded_peak);
  }

  // The next stretch's steps, or 0 at the end.
  __device__ int steps() const { return min(kLongestSteps, __shfl_sync(kAllLanes, steps_, term())); }
  __device__ float scale() const { return scale_of(__shfl_sync(kAllLanes, peak_, term()), Fp8::e5m2); }
  __device__ void advance() {
    if (WarpTeam::lane() == term()) steps_ -= min(kLongestSteps, steps_);
  }

 private:
  __device__ int term() const { return max(0, __ffs(__ballot_sync(kAllLanes, steps_ > 0)) - 1); }

  int steps_ = 0;
  float peak_ = 0.0F;
};

// Sums as many stretches as fit in one, and scales them.
template <class Epilogue>
__device__ __forceinline__ void sum_stretches(Remainder& left, Consumer& consumer, Epilogue& epilogue,
                                              float (&sums)[kSums]) {
  constexpr float kSafeRatio = 0x1p40F;
  bool goes_on = true;
#pragma unroll 1
  for (int done = 0; goes_on;) {
    const int steps = left.steps();
    const float scale = left.scale();
    left.advance();
    consumer.multiply<OuterStep, false>(steps, done > 0, sums, epilogue);
    // Nothing is in flight, but without this ptxas cannot tell, and serialises the products.
    cute::warpgroup_wait<0>();
    pin(sums);
    done += steps;
    const int next = left.steps();
    const float ratio = quotient(scale, left.scale());
    goes_on = __all_sync(kAllLanes, next > 0 && done + next <= kLongestSteps && ratio < kSafeRatio);
    const float factor = goes_on ? ratio : scale;
#pragma unroll
    for (float& sum : sums) sum *= factor;
  }
}

template <class Epilogue>
__device__ __forceinline__ void consume(const Arguments& arguments, Consumer& consumer, Epilogue epilogue) {
  Place next{};
  bool more = arguments.find(0, next);
  Remainder coming(arguments, next.group);
  for (int round = 1; more; ++round) {
    const Place tile = next;
    Remainder left = coming;
    more = arguments.find(round, next);
    coming = Remainder(arguments, next.group);
    const int row = tile.m + consumer.first_row();
    if (__all_sync(kAllLanes, row / kBox * kBox >= arguments.height ||
                                  (left.steps() == 0 && arguments.results.accumulates))) {
      for (; left.steps() > 0; left.advance()) consumer.skip((left.steps() + kStageSteps - 1) / kStageSteps);
      continue;
    }
#pragma unroll 1
    for (bool adds = false; !adds || left.steps() > 0; adds = true) {
      float sums[kSums];
      sum_stretches(left, consumer, epilogue, sums);
      // The copy engine keeps no order, so what this adds to must have landed.
      if (adds && WarpTeam::lane() == 0) asm volatile("cp.async.bulk.wait_group 0;" ::: "memory");
      __syncwarp();
      consumer.hold(epilogue, sums, {tile.n, row, tile.group, adds});
    }
  }
  consumer.finish(epilogue);
}

template <class Epilogue>
__global__ void __launch_bounds__(kProductThreads, 1)
    sm90_fp8_outer_product(const __grid_constant__ Arguments arguments) {
  run_pipeline<false>(
      [&](Producer<false> producer) {
        Place tile;
        for (int round = 0; arguments.find(round, tile); ++round) {
#pragma unroll 1
          for (int term = 0; term < arguments.term_count; ++term) send(arguments, producer, tile, term);
        }
      },
      [&](Consumer consumer)
          TIGON_INLINE_LAMBDA { consume(arguments, consumer, Epilogue{arguments.results}); });
}

}  // namespace

void run(const Fp8OuterProduct& op, const Gpu& gpu) {
  require(!op.terms.empty() && op.terms.size() <= kMaxFp8Terms, "product: a sum takes 1 to ", kMaxFp8Terms,
          " terms");
  const int64_t height = op.out.rows / op.groups.count;
  Arguments arguments{.results = {.out = tensor_map(op.out, op.groups.count, kWarpRows),
                                  .width = static_cast<int>(op.out.cols),
                                  .accumulates = op.accumulate},
                      .by_size = op.groups.by_size,
                      .term_count = static_cast<int>(op.terms.size()),
                      .groups = static_cast<int>(op.groups.count),
                      .gradient_cols = static_cast<int>(op.gradient_cols),
                      .first_col = static_cast<int>(op.first_col),
                      .height = static_cast<int>(height),
                      .down = static_cast<int>(ceil_div(height, kPairBlocks * kTileM)),
                      .across = static_cast<int>(ceil_div(op.out.cols, kTileN))};
  std::ranges::copy(op.terms, arguments.terms);
  std::ranges::transform(op.terms, arguments.gradients, [&](const Fp8OuterTerm& term) {
    return slab_map(term.gradient, ceil_div(term.rows, kSlabRows), op.gradient_cols, kStageSlabs);
  });
  launch(gpu, op.out.dtype == DType::f32 ? sm90_fp8_outer_product<StoreWide> : sm90_fp8_outer_product<Store>,
         pipeline_grid(gpu), arguments);
}

}  // namespace tigon
