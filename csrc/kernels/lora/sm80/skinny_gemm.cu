// Describes LoRA's reductions as skinny GEMMs, splits them over the GPU, and lays out their workspace.
#include <vector>

#include "kernels/lora/sm80/skinny_gemm.cuh"

namespace tigon {
namespace {

using namespace lora;

constexpr int kMaxTileN = 64;
constexpr int kMaxSplits = 32;

// A GEMM, and the sums that reduce its results. Several sums take consecutive rows of one result.
struct Problem {
  SkinnyGemm gemm;
  std::vector<ScaledSum> sums;
  std::vector<ScaledSum> dgrad_sums;
};

bool are_wanted(const std::vector<ScaledSum>& sums) { return !sums.empty() && sums[0].out.matrix.present(); }

// Runs the GEMMs of one op. Unless it `launches`, it only measures their workspace.
class SplitK {
 public:
  SplitK(const Gpu& gpu, float* workspace, bool launches)
      : gpu_(gpu), workspace_(workspace), launches_(launches) {}

  template <Form kForm>
  void multiply(std::vector<Problem> problems, bool overlaps = false) {
    int n = 0;
    for (Problem& problem : problems) {
      SkinnyGemm& gemm = problem.gemm;
      gemm.m = static_cast<int>(sums_rows(kForm) ? gemm.x.cols : gemm.x.rows);
      gemm.k = static_cast<int>(sums_rows(kForm) ? gemm.x.rows : gemm.x.cols);
      n = larger(n, gemm.n);
    }
    if constexpr (kForm == Form::both) {
      multiply<kForm, BothShape>(problems, overlaps);
    } else if (n <= 16) {
      multiply<kForm, SingleShape<16>>(problems, overlaps);
    } else if (n <= 32) {
      multiply<kForm, SingleShape<32>>(problems, overlaps);
    } else {
      multiply<kForm, SingleShape<kMaxTileN>>(problems, overlaps);
    }
  }

  // Returns the workspace's size.
  int64_t reduce(std::span<const ScaledSum> copies) {
    sums_.insert(sums_.end(), copies.begin(), copies.end());
    if (launches_) run(ScaledSums{sums_}, gpu_);
    return used_;
  }

 private:
  template <Form kForm, class Shape>
  void multiply(const std::vector<Problem>& problems, bool overlaps) {
    // The split ignores which results are wanted, so that their bits do not depend on it.
    SkinnyGemms all{.k_per_split = fastest_k_per_split<Shape>(problems), .overlaps = overlaps};
    int64_t row_parts = 0;
    for (const Problem& problem : problems) {
      if (!are_wanted(problem.sums) && !are_wanted(problem.dgrad_sums)) continue;
      SkinnyGemm& gemm = all.gemms[all.count++] = problem.gemm;
      const int64_t m_tiles = ceil_div(gemm.m, Shape::m);
      const int64_t splits = ceil_div(gemm.k, all.k_per_split);
      gemm.partials = reserve(splits, int64_t{gemm.m} * gemm.n, problem.sums);
      gemm.dgrad_partials = reserve(m_tiles, int64_t{gemm.k} * gemm.n, problem.dgrad_sums);
      gemm.first_block = all.blocks_across;
      all.blocks_across += (sums_rows(kForm) ? m_tiles : splits) * ceil_div(gemm.n, Shape::n);
      row_parts = larger(row_parts, sums_rows(kForm) ? splits : m_tiles);
    }
    if (!launches_) return;
    const Grid grid{.blocks = dim3(row_parts * all.blocks_across),
                    .threads = Shape::threads,
                    .shared_bytes = sizeof(typename SkinnyBlock<kForm, Shape>::Shared),
                    .programmatic_launch = true};
    launch(gpu_, lora_skinny_gemm<kForm, Shape>, grid, all);
  }

  // Minimises the time of the busiest SM, counted in pipeline stages. An SM needs two blocks to hide their
  // latency, and each block also pays for filling its pipeline and for its partial sums.
  template <class Shape>
  int fastest_k_per_split(const std::vector<Problem>& problems) const {
    int64_t most_steps = 1;
    for (const Problem& problem : problems)
      most_steps = larger(most_steps, ceil_div(problem.gemm.k, Shape::k));
    const int64_t overhead = 1 + Shape::n / 16;
    std::pair<int64_t, int64_t> best{INT64_MAX, 0};
    for (int splits = 1; splits <= kMaxSplits; ++splits) {
      const int64_t steps = ceil_div(most_steps, splits);
      int64_t blocks = 0;
      for (const Problem& problem : problems) {
        const SkinnyGemm& gemm = problem.gemm;
        blocks +=
            ceil_div(gemm.m, Shape::m) * ceil_div(gemm.n, Shape::n) * ceil_div(gemm.k, steps * Shape::k);
      }
      const int64_t time = larger<int64_t>(2, ceil_div(blocks, gpu_.multiprocessors)) * (steps + overhead);
      if (time < best.first) best = {time, steps};
    }
    return static_cast<int>(best.second * Shape::k);
  }

  // Returns the place of `count` partial results of `size` elements, or null if the sums are not wanted.
  float* reserve(int64_t count, int64_t size, const std::vector<ScaledSum>& sums) {
    if (!are_wanted(sums)) return nullptr;
    float* partials = launches_ ? workspace_ + used_ : nullptr;
    used_ += count * size;
    int64_t offset = 0;
    for (ScaledSum sum : sums) {
      const Matrix& out = sum.out.matrix;
      sum.first = {launches_ ? partials + offset : nullptr, DType::f32, out.rows, out.cols, out.cols};
      sum.count = count;
      sum.pitch = size;
      offset += out.rows * out.cols;
      sums_.push_back(sum);
    }
    return partials;
  }

  const Gpu& gpu_;
  float* workspace_;
  bool launches_;
  int64_t used_ = 0;
  std::vector<ScaledSum> sums_;
};

// An output of no rows has no address, so it would pass for present once it is offset.
Matrix part_if_present(const LoraAdapter& adapter, const Matrix& h) {
  return h.present() ? adapter.part_of_h(h) : Matrix{};
}

int rank_of(const LoraAdapter& adapter) { return static_cast<int>(adapter.rank()); }

template <class Describe>
std::vector<Problem> for_each(LoraAdapters adapters, const Describe& describe) {
  std::vector<Problem> problems;
  for (const LoraAdapter& adapter : adapters) problems.push_back(describe(adapter));
  return problems;
}

int64_t schedule(const LoraDown& op, SplitK split_k) {
  split_k.multiply<Form::forward>(for_each(op.adapters, [&](const LoraAdapter& adapter) {
    return Problem{{op.x, adapter.a, rank_of(adapter), adapter.dropout, adapter.seed},
                   {{.scale = adapter.scale, .out = {part_if_present(adapter, op.h)}}}};
  }));
  return split_k.reduce(op.copies);
}

int64_t schedule(const LoraUpBackward& op, SplitK split_k) {
  const auto grad_h = [&](const LoraAdapter& adapter) {
    return ScaledSum{.scale = adapter.scale,
                     .out = {part_if_present(adapter, op.grad_h)},
                     .moments = op.moments,
                     .times_rstd = part_if_present(adapter, op.grad_h_times_rstd)};
  };
  const auto grad_b = [&](const LoraAdapter& adapter) {
    return Problem{{adapter.part_of_y(op.grad_y), part_if_present(adapter, op.h), rank_of(adapter)},
                   {{.out = op.computes_grad_b ? adapter.grad_b : LoraOutput{}}}};
  };
  if (std::ranges::max(op.adapters, {}, &LoraAdapter::rank).rank() <= kLoraSlice) {
    split_k.multiply<Form::both>(for_each(op.adapters, [&](const LoraAdapter& adapter) {
      Problem problem = grad_b(adapter);
      problem.gemm.dgrad_factor = adapter.b;
      problem.dgrad_sums = {grad_h(adapter)};
      return problem;
    }));
  } else {
    split_k.multiply<Form::dgrad>(for_each(op.adapters, [&](const LoraAdapter& adapter) {
      return Problem{{adapter.part_of_y(op.grad_y), adapter.b, rank_of(adapter)}, {grad_h(adapter)}};
    }));
    split_k.multiply<Form::wgrad>(for_each(op.adapters, grad_b));
  }
  return split_k.reduce(op.copies);
}

// Neighbouring adapters without dropout multiply the same x, and so share a GEMM while their ranks fit a
// tile.
void append_problems(std::vector<Problem>& problems, const LoraDownWgrad& op) {
  bool can_join = false;
  for (const LoraAdapter& adapter : op.adapters) {
    const ScaledSum sum{
        .out = adapter.grad_a, .column_scales = op.norm_weight, .column_offset = op.norm_offset};
    can_join = can_join && sum.out.matrix.present();
    if (can_join && adapter.dropout == 0 && problems.back().gemm.n + adapter.rank() <= kMaxTileN) {
      SkinnyGemm& gemm = problems.back().gemm;
      gemm.factor.cols = gemm.n += rank_of(adapter);
      problems.back().sums.push_back(sum);
      continue;
    }
    problems.push_back({{.x = op.x,
                         .factor = part_if_present(adapter, op.grad_h),
                         .n = rank_of(adapter),
                         .dropout = adapter.dropout,
                         .seed = adapter.seed,
                         .transposes = true},
                        {sum}});
    can_join = adapter.dropout == 0 && sum.out.matrix.present();
  }
}

int64_t schedule(const LoraDownWgrads& op, SplitK split_k) {
  std::vector<Problem> problems;
  for (const LoraDownWgrad& projection : op.projections) append_problems(problems, projection);
  split_k.multiply<Form::wgrad>(std::move(problems), op.overlaps);
  return split_k.reduce({});
}

}  // namespace

int64_t workspace_size(const LoraDown& op, const Gpu& gpu) { return schedule(op, {gpu, nullptr, false}); }
int64_t workspace_size(const LoraUpBackward& op, const Gpu& gpu) {
  return schedule(op, {gpu, nullptr, false});
}
int64_t workspace_size(const LoraDownWgrads& op, const Gpu& gpu) {
  return schedule(op, {gpu, nullptr, false});
}

void run(const LoraDown& op, const Gpu& gpu) { schedule(op, {gpu, op.workspace, true}); }
void run(const LoraUpBackward& op, const Gpu& gpu) { schedule(op, {gpu, op.workspace, true}); }
void run(const LoraDownWgrads& op, const Gpu& gpu) { schedule(op, {gpu, op.workspace, true}); }

}  // namespace tigon
