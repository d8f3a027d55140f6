// The main loop of the grouped GEMMs for sm_80 and later. One persistent block on each SM takes tiles of
// 128 x 256 through four cp.async stages, and each of its eight warps accumulates 64 x 64. Smaller tiles
// would be bound by L2's bandwidth, and smaller warp tiles by that of shared memory.
//
// An epilogue has
//   Shared                          the shared memory that it needs
//   prefetch(tile)                  called a few stages before the tile ends
//   run(shared, warp_tile, sums)    called by every warp, also one that lies outside the result
#pragma once

#include "kernels/gemm/sm80/producers.cuh"

namespace tigon::sm80 {

constexpr int kStages = 4;
constexpr int kWarpsAcross = kTileN / kWarpTile;
constexpr int kABytes = kTileM * kTileK * kElementBytes;
constexpr int kStageBytes = (kTileM + kTileN) * kTileK * kElementBytes;
constexpr int kSharedBytes = kPortableCapabilities.shared_bytes;

// Indexed by 16 rows, by 8 columns, and then as mma lays them out.
using Sums = float[kAtoms][2 * kAtoms][4];

// Shows the compiler that all lanes have the same value, so that it can use uniform registers and branches.
inline __device__ int uniform(int value) { return __reduce_max_sync(kAllLanes, value); }

struct WarpTile {
  Tile tile;
  unsigned thread = fresh_thread();

  // Warps go to the four schedulers in turn. The warps of one row, and those of one column, are all on
  // different ones, so a tile that is only partly inside the result takes less time.
  static __device__ int down(unsigned thread) { return thread / kWarpSize / kWarpsAcross; }
  static __device__ int across(unsigned thread) { return (thread / kWarpSize + down(thread)) % kWarpsAcross; }

  __device__ int m() const { return tile.m + down(thread) * kWarpTile; }
  __device__ int n() const { return tile.n + across(thread) * kWarpTile; }
  __device__ bool is_inside(const Problem& problem) const {
    return __all_sync(kAllLanes, m() < tile.m_end && n() < problem.n);
  }

  // An epilogue's thread has eight rows. In each, it has a vector of 8 columns in both halves of the
  // warp's 64.
  __device__ int thread_row(int row) const { return row * 8 + thread % kWarpSize / 4; }
  __device__ int thread_col(int half) const { return half * kWarpTile / 2 + thread % 4 * kVector; }
};

template <class T, class Producer, class Epilogue>
class Pipeline {
  using Scratch = typename Epilogue::Shared;
  static constexpr int kListed = (kSharedBytes - kStages * kStageBytes - sizeof(Scratch)) / sizeof(Tile) - 1;
  static_assert(kListed < kThreads);

  struct Shared {
    char stages[kStages][kStageBytes];
    Tile tiles[kListed + 1];
    Scratch scratch;
  };
  static_assert(sizeof(Shared) <= kSharedBytes);

  // A warp's operands for 16 of K.
  struct Fragments {
    uint32_t a[kAtoms][4];
    uint32_t b[kAtoms][4];
  };

 public:
  // Threads look up a tile each and list them, so that the main loop never stops to search the groups.
  static __device__ __forceinline__ void run(const Problem& problem, const Epilogue& epilogue) {
    extern __shared__ __align__(128) char memory[];
    Shared& shared = *reinterpret_cast<Shared*>(memory);
    for (int first = 0, count = kListed; count == kListed; first += kListed) {
      Tile tile;
      const bool found =
          threadIdx.x < kListed && TileWalk<kTileM, kTileN>(problem).next(tile, first + threadIdx.x + 1);
      if (threadIdx.x <= kListed)
        shared.tiles[threadIdx.x] = found ? tile : Tile{.m = problem.m, .n = problem.n};
      count = __syncthreads_count(found);
      if (count > 0) Pipeline(problem, epilogue, shared, count).run_tiles();
    }
  }

 private:
  __device__ __forceinline__ Pipeline(const Problem& problem, const Epilogue& epilogue, Shared& shared,
                                      int count)
      : problem_(problem),
        epilogue_(epilogue),
        shared_(shared),
        tiles_{shared.tiles, count},
        producer_(tiles_) {}

  __device__ __forceinline__ void run_tiles() {
    producer_.look_ahead(problem_, tiles_);
#pragma unroll 1
    for (int stage = 0; stage < kStages - 1; ++stage) {
      open_segment();
      rotate_stages();
      copy_stage();
    }
#pragma unroll 1
    for (int index = 0; index < tiles_.count; ++index) {
      const Tile& tile = shared_.tiles[index];
      const int steps = uniform(Producer::stages_of(problem_, tile));
      Sums sums = {};
      if (WarpTile{tile}.is_inside(problem_)) {
        multiply(sums, steps, Producer::ends_early(tile));
      } else {
#pragma unroll 1
        for (int step = 0; step < steps; ++step) {
          open_segment();
          begin_step();
          copy_stage();
        }
      }
      epilogue_.run(shared_.scratch, WarpTile{tile}, sums);
      __syncwarp();
    }
    wait_for_copies<0>();
    __syncthreads();
  }

  // Each slice of a stage is loaded into registers during the MMAs of the slice before it. So a step begins
  // with MMAs that are left from the last one, which hide the wait for its first fragments.
  __device__ __forceinline__ void multiply(Sums& sums, int steps, bool ends_early) {
    static_assert(kTileK == 2 * kAtom);
    Fragments fragments[2];
    const auto step = [&](bool is_first) {
      begin_step();
#pragma unroll
      for (int slice = 0; slice < 2; ++slice) {
#pragma unroll
        for (int atom = 0; atom < kAtoms; ++atom) {
          if (atom < kAtoms / 2) {
            load(fragments[slice], 2 * atom, slice);
            load(fragments[slice], 2 * atom + 1, slice);
          }
          if (slice == 1 || !is_first) multiply_row(sums, fragments[1 - slice], atom);
          // Fragment loads would queue behind the copies, so those come last.
          if (slice == 1 && atom > 0) {
            copy(2 * atom - 2);
            copy(2 * atom - 1);
          }
        }
      }
      end_copies();
    };
    open_segment();
    step(true);
    --stages_left_;
    // The inner loop has no branch, so that MMAs can hide all of its other instructions.
#pragma unroll 1
    for (int left = steps - 1; left > 0;) {
      open_segment();
      const int count = uniform(smaller(left, stages_left_));
      left -= count;
      stages_left_ -= count;
#pragma unroll Producer::kUnroll
      for (int i = 0; i < count; ++i) step(false);
    }
    if (__all_sync(kAllLanes, ends_early)) return;
#pragma unroll
    for (int atom = 0; atom < kAtoms; ++atom) multiply_row(sums, fragments[1], atom);
  }

  __device__ __forceinline__ void load(Fragments& fragments, int atom, int slice) const {
    reader_a_.load(fragments.a[atom], reading_, atom, slice);
    reader_b_.load(fragments.b[atom], reading_ + kABytes, atom, slice);
  }

  // Rows run in alternate directions, so that each MMA reuses an operand of the one before it.
  static __device__ __forceinline__ void multiply_row(Sums& sums, const Fragments& fragments, int i) {
#pragma unroll
    for (int place = 0; place < 2 * kAtoms; ++place) {
      const int j = i % 2 == 0 ? place : 2 * kAtoms - 1 - place;
      const uint32_t* b = fragments.b[j / 2] + j % 2 * 2;
      mma<T>(sums[i][j], fragments.a[i], b[0], b[1]);
    }
  }

  // After the barrier, the next stage has arrived, and every warp has read the one that it will overwrite.
  __device__ __forceinline__ void begin_step() {
    rotate_stages();
    wait_for_copies<kStages - 2>();
    // Warps outside the result arrive from a loop of their own, which __syncthreads does not allow.
    __barrier_sync(0);
  }

  __device__ __forceinline__ void rotate_stages() {
    const uint32_t first = shared_address(shared_.stages);
    writing_ = reading_;
    reading_ = reading_ == first + (kStages - 1) * kStageBytes ? first : reading_ + kStageBytes;
  }

  // Moves the producer on, if it has finished its segment. Within one branch the compiler would read the
  // index into spare registers and wait for it at once, to copy it.
  __device__ __forceinline__ void open_segment() {
    const bool opens = stages_left_ == 0;
    if (opens)
      stages_left_ = producer_.open(problem_, tiles_, [&](const Tile& tile) { epilogue_.prefetch(tile); });
    if (__any_sync(kAllLanes, opens)) producer_.look_ahead(problem_, tiles_);
  }

  static constexpr int kPassesA = Producer::LoaderA::kPasses;
  static constexpr int kPasses = kPassesA + Producer::LoaderB::kPasses;
  static_assert(kPasses == 2 * (kAtoms - 1));

  __device__ __forceinline__ void copy(int pass) const {
    pass < kPassesA ? producer_.a.copy(writing_, pass)
                    : producer_.b.copy(writing_ + kABytes, pass - kPassesA);
  }

  __device__ __forceinline__ void end_copies() {
    commit_copies();
    producer_.a.advance();
    producer_.b.advance();
  }

  __device__ __forceinline__ void copy_stage() {
#pragma unroll
    for (int pass = 0; pass < kPasses; ++pass) copy(pass);
    end_copies();
    --stages_left_;
  }

  const Problem& problem_;
  const Epilogue& epilogue_;
  Shared& shared_;
  const TileList tiles_;
  Producer producer_;
  const FragmentReader<kTileM, Producer::kAKLast, true> reader_a_{WarpTile::down(threadIdx.x) * kWarpTile};
  const FragmentReader<kTileN, Producer::kBKLast, false> reader_b_{WarpTile::across(threadIdx.x) * kWarpTile};
  uint32_t reading_ = shared_address(shared_.stages);
  uint32_t writing_ = 0;
  int stages_left_ = 0;  // of the producer's segment
};

inline Grid pipeline_grid(const Gpu& gpu) { return {dim3(gpu.multiprocessors), kThreads, kSharedBytes}; }

}  // namespace tigon::sm80
