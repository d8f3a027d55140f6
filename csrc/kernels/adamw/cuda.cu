// One block a chunk. The tensors travel in the kernel's arguments, so nothing is copied to the device first.
#include "core/launch.cuh"
#include "kernels/adamw/copied.h"

namespace tigon {
namespace {

constexpr int kThreads = 256;
constexpr int kFinishThreads = 1024;

template <class Item>
struct Batch {
  // Arguments must fit in 4 KiB.
  static constexpr int kCapacity = smaller<int>(44, 4048 / (sizeof(Item) + sizeof(unsigned)));
  Item items[kCapacity];
  unsigned first_block[kCapacity + 1];
  int count;

  __device__ int item_of_block() const {
    int index = 0;
    while (blockIdx.x >= first_block[index + 1]) ++index;
    return index;
  }
};

int64_t elements(const Matrix& gradient) { return gradient.cols; }
int64_t elements(const AdamwTensor& tensor) { return tensor.size; }

template <class Item, class Body>
void for_each_batch(std::span<const Item> items, const Body& body) {
  Batch<Item> batch{};
  for (const Item& item : items) {
    batch.items[batch.count] = item;
    batch.first_block[batch.count + 1] =
        batch.first_block[batch.count] + ceil_div(elements(item), kOptimizerChunk);
    if (++batch.count == Batch<Item>::kCapacity || &item == &items.back()) {
      body(batch, batch.first_block[batch.count]);
      batch.count = 0;
    }
  }
}

__global__ void __launch_bounds__(kThreads)
    sum_squares(const __grid_constant__ Batch<Matrix> batch, float* sums) {
  const int item = batch.item_of_block();
  const float share =
      chunk_squares<float>(batch.items[item], blockIdx.x - batch.first_block[item], threadIdx.x, kThreads);
  const float sum = BlockTeam<kThreads>::sum(share);
  if (threadIdx.x == 0) sums[blockIdx.x] = sum;
}

__global__ void __launch_bounds__(kFinishThreads) finish_norm(const float* sums, int64_t count, float* norm) {
  double share = 0;
  for (int64_t i = threadIdx.x; i < count; i += kFinishThreads) share += sums[i];
  const float sum = BlockTeam<kFinishThreads>::sum(static_cast<float>(share));
  if (threadIdx.x == 0) *norm = sqrtf(sum);
}

__global__ void __launch_bounds__(kThreads)
    adamw(const __grid_constant__ Batch<AdamwTensor> batch, AdamwSettings settings) {
  if (!is_usable(settings)) return;
  const int item = batch.item_of_block();
  AdamwUpdate(batch.items[item], settings).chunk(blockIdx.x - batch.first_block[item], threadIdx.x, kThreads);
}

__global__ void __launch_bounds__(kChunkPatches)
    adamw_with_copies(const __grid_constant__ Batch<CopiedTensor> batch, AdamwSettings settings) {
  __shared__ PatchRow held[kSlabRows * kChunkPatches];
  const int item = batch.item_of_block();
  const int64_t patch = int64_t{blockIdx.x - batch.first_block[item]} * kChunkPatches + threadIdx.x;
  if (patch < batch.items[item].size / kPatchElements)
    update_patch(batch.items[item], settings, patch, held + threadIdx.x, kChunkPatches);
}

template <class Item>
__global__ void advance_steps(const __grid_constant__ Batch<Item> batch, AdamwSettings settings) {
  if (is_usable(settings)) ++*batch.items[threadIdx.x].step;
}

}  // namespace

void run(const GradientNorm& op, const Gpu& gpu) {
  int64_t count = 0;
  for_each_batch(op.gradients, [&](const Batch<Matrix>& batch, unsigned blocks) {
    launch(gpu, sum_squares, {blocks, kThreads}, batch, op.scratch + count);
    count += blocks;
  });
  launch(gpu, finish_norm, {1, kFinishThreads}, op.scratch, count, op.norm);
}

void run(const AdamwStep& op, const Gpu& gpu) {
  static_assert(kThreads == kChunkPatches);
  const auto update = [&]<class Item>(std::span<const Item> tensors, auto kernel) {
    for_each_batch(tensors, [&](const Batch<Item>& batch, unsigned blocks) {
      launch(gpu, kernel, {blocks, kThreads}, batch, op.settings);
      launch(gpu, advance_steps<Item>, {1, dim3(batch.count)}, batch, op.settings);
    });
  };
  update(op.tensors, adamw);
  update(op.copied, adamw_with_copies);
}

}  // namespace tigon
