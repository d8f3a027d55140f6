// Describes LoRA's reductions as skinny GEMMs, splits them over the GPU, and lays out their workspace.
#include <vector>

#include "kernels/lora/sm80/skinny_gemm.cuh"

namespace tigon {
namespace {

using namespace lora;

constexpr int kMaxTileN = 64;
constexpr int kMaxRankOfBoth = 16;
constexpr int kMaxSplits = 32;

// A GEMM, and where its reduced results go.
struct Problem {
  SkinnyGemm gemm;
  float scale = 1.0F;
  LoraOutput out;
  float dgrad_scale = 1.0F;
  Matrix dgrad_out;
};

template <Form kForm, int kTileN>
void launch_tiles(const SkinnyGemms& all, dim3 blocks, const Gpu& gpu) {
  const Grid grid{.blocks = blocks,
                  .threads = kSkinnyThreads,
                  .shared_bytes = kStages * sizeof(typename SkinnyBlock<kForm, kTileN>::Stage),
                  .programmatic_launch = true};
  launch(gpu, lora_skinny_gemm<kForm, kTileN>, grid, all);
}

int tile_n_for(int64_t rank) { return rank <= 16 ? 16 : rank <= 32 ? 32 : kMaxTileN; }

int64_t largest_rank(LoraAdapters adapters) {
  return std::ranges::max(adapters, {}, &LoraAdapter::rank).rank();
}

// Runs the GEMMs of one op. Unless it `launches`, it only measures their workspace.
class SplitK {
 public:
  SplitK(const Gpu& gpu, float* workspace, bool launches)
      : gpu_(gpu), workspace_(workspace), launches_(launches) {}

  // `describe` gives each adapter's Problem.
  template <Form kForm, class Describe>
  void multiply(LoraAdapters adapters, const Describe& describe) {
    std::vector<Problem> problems;
    for (const LoraAdapter& adapter : adapters) {
      Problem problem = describe(adapter);
      const Matrix& x = problem.gemm.x;
      const bool sums_rows = kForm == Form::wgrad || kForm == Form::both;
      problem.gemm.m = static_cast<int>(sums_rows ? x.cols : x.rows);
      problem.gemm.n = static_cast<int>(adapter.rank());
      problem.gemm.k = static_cast<int>(sums_rows ? x.rows : x.cols);
      problems.push_back(problem);
    }
    const int tile_n = tile_n_for(largest_rank(adapters));
    SkinnyGemms all{.n_tiles = static_cast<int>(ceil_div(largest_rank(adapters), tile_n)),
                    .k_per_split = fastest_k_per_split(problems, kForm, tile_n)};
    // The split ignores which results are wanted, so that their bits do not depend on it.
    std::erase_if(problems, [](const Problem& each) {
      return !each.out.matrix.present() && !each.dgrad_out.present();
    });
    dim3 blocks(0, 0);
    for (const Problem& problem : problems) {
      SkinnyGemm& gemm = all.gemms[all.count++] = problem.gemm;
      const int64_t m_tiles = ceil_div(gemm.m, tile_m(kForm));
      const int64_t splits = ceil_div(gemm.k, all.k_per_split);
      gemm.partials = reserve(splits, problem.scale, problem.out);
      gemm.dgrad_partials = reserve(m_tiles, problem.dgrad_scale, {problem.dgrad_out});
      blocks.x = larger<unsigned>(blocks.x, m_tiles * all.n_tiles * problems.size());
      blocks.y = larger<unsigned>(blocks.y, splits);
    }
    if (!launches_) return;
    if constexpr (kForm != Form::both) {
      if (tile_n == kMaxTileN) return launch_tiles<kForm, kMaxTileN>(all, blocks, gpu_);
      if (tile_n == 32) return launch_tiles<kForm, 32>(all, blocks, gpu_);
    }
    launch_tiles<kForm, 16>(all, blocks, gpu_);
  }

  // Returns the workspace's size.
  int64_t reduce(std::span<const ScaledSum> copies) {
    sums_.insert(sums_.end(), copies.begin(), copies.end());
    if (launches_) run(ScaledSums{sums_}, gpu_);
    return used_;
  }

 private:
  // Minimises the time of the busiest SM, counted in pipeline stages. An SM needs two blocks to hide their
  // latency, and each block also pays for filling its pipeline and for its partial sums.
  int fastest_k_per_split(const std::vector<Problem>& problems, Form form, int tile_n) const {
    int64_t most_steps = 1;
    for (const Problem& problem : problems)
      most_steps = larger(most_steps, ceil_div(problem.gemm.k, tile_k(form)));
    const int64_t overhead = 1 + tile_n / 16;
    std::pair<int64_t, int64_t> best{INT64_MAX, 0};
    for (int splits = 1; splits <= kMaxSplits; ++splits) {
      const int64_t steps = ceil_div(most_steps, splits);
      int64_t blocks = 0;
      for (const Problem& problem : problems) {
        const SkinnyGemm& gemm = problem.gemm;
        blocks += ceil_div(gemm.m, tile_m(form)) * ceil_div(gemm.n, tile_n) *
                  ceil_div(gemm.k, steps * tile_k(form));
      }
      const int64_t time = larger<int64_t>(2, ceil_div(blocks, gpu_.multiprocessors)) * (steps + overhead);
      if (time < best.first) best = {time, steps};
    }
    return static_cast<int>(best.second * tile_k(form));
  }

  float* reserve(int64_t count, float scale, const LoraOutput& out) {
    const Matrix& matrix = out.matrix;
    if (!matrix.present()) return nullptr;
    float* partials = launches_ ? workspace_ + used_ : nullptr;
    used_ += count * matrix.rows * matrix.cols;
    sums_.push_back({{partials, DType::f32, matrix.rows, matrix.cols, matrix.cols}, count, scale, out});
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

int64_t schedule(const LoraDown& op, SplitK split_k) {
  split_k.multiply<Form::forward>(op.adapters, [&](const LoraAdapter& adapter) {
    return Problem{.gemm = {op.x, adapter.a, adapter.dropout, adapter.seed},
                   .scale = adapter.scale,
                   .out = {part_if_present(adapter, op.h)}};
  });
  return split_k.reduce(op.copies);
}

int64_t schedule(const LoraUpBackward& op, SplitK split_k) {
  const auto grad_b = [&](const LoraAdapter& adapter) {
    return Problem{.gemm = {adapter.part_of_y(op.grad_y), part_if_present(adapter, op.h)},
                   .out = op.computes_grad_b ? adapter.grad_b : LoraOutput{}};
  };
  if (largest_rank(op.adapters) <= kMaxRankOfBoth) {
    split_k.multiply<Form::both>(op.adapters, [&](const LoraAdapter& adapter) {
      Problem problem = grad_b(adapter);
      problem.gemm.dgrad_factor = adapter.b;
      problem.dgrad_scale = adapter.scale;
      problem.dgrad_out = part_if_present(adapter, op.grad_h);
      return problem;
    });
  } else {
    split_k.multiply<Form::dgrad>(op.adapters, [&](const LoraAdapter& adapter) {
      return Problem{.gemm = {adapter.part_of_y(op.grad_y), adapter.b},
                     .scale = adapter.scale,
                     .out = {part_if_present(adapter, op.grad_h)}};
    });
    split_k.multiply<Form::wgrad>(op.adapters, grad_b);
  }
  return split_k.reduce(op.copies);
}

int64_t schedule(const LoraDownWgrad& op, SplitK split_k) {
  split_k.multiply<Form::wgrad>(op.adapters, [&](const LoraAdapter& adapter) {
    return Problem{.gemm = {.x = op.x,
                            .factor = part_if_present(adapter, op.grad_h),
                            .dropout = adapter.dropout,
                            .seed = adapter.seed,
                            .transposes = true},
                   .out = adapter.grad_a};
  });
  return split_k.reduce({});
}

}  // namespace

int64_t workspace_size(const LoraDown& op, const Gpu& gpu) { return schedule(op, {gpu, nullptr, false}); }
int64_t workspace_size(const LoraUpBackward& op, const Gpu& gpu) {
  return schedule(op, {gpu, nullptr, false});
}
int64_t workspace_size(const LoraDownWgrad& op, const Gpu& gpu) {
  return schedule(op, {gpu, nullptr, false});
}

void run(const LoraDown& op, const Gpu& gpu) { schedule(op, {gpu, op.workspace, true}); }
void run(const LoraUpBackward& op, const Gpu& gpu) { schedule(op, {gpu, op.workspace, true}); }
void run(const LoraDownWgrad& op, const Gpu& gpu) { schedule(op, {gpu, op.workspace, true}); }

}  // namespace tigon
