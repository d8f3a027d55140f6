// Each block processes one chunk. The tensors' descriptions are passed as kernel arguments, so nothing is
// copied to the device first.
#include "core/launch.cuh"
#include "kernels/adamw/fp8_copy.h"

namespace tigon {
namespace {

constexpr int kThreads = 256;
constexpr int kFinishThreads = 1024;

template <class Item>
struct Batch {
  // A kernel's arguments must fit in 4 KiB.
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
    gradient_sum_of_squares(const __grid_constant__ Batch<Matrix> batch, float* chunk_sums) {
  const int item = batch.item_of_block();
  const float partial = chunk_sum_of_squares<float>(batch.items[item], blockIdx.x - batch.first_block[item],
                                                    threadIdx.x, kThreads);
  const float sum = BlockTeam<kThreads>::sum(partial);
  if (threadIdx.x == 0) chunk_sums[blockIdx.x] = sum;
}

__global__ void __launch_bounds__(kFinishThreads)
    finish_gradient_norm(const float* chunk_sums, int64_t count, float* norm) {
  double partial = 0;
  for (int64_t i = threadIdx.x; i < count; i += kFinishThreads) partial += chunk_sums[i];
  const float sum = BlockTeam<kFinishThreads>::sum(static_cast<float>(partial));
  if (threadIdx.x == 0) *norm = sqrtf(sum);
}

__global__ void __launch_bounds__(kThreads)
    adamw(const __grid_constant__ Batch<AdamwTensor> batch, AdamwSettings settings) {
  if (!has_finite_norm(settings)) return;
  const int item = batch.item_of_block();
  AdamwUpdate(batch.items[item], settings)
      .update_chunk(blockIdx.x - batch.first_block[item], threadIdx.x, kThreads);
}

__global__ void __launch_bounds__(kFragmentsPerChunk)
    adamw_with_fp8_copies(const __grid_constant__ Batch<AdamwFp8Tensor> batch, AdamwSettings settings) {
  __shared__ Fp8FragmentRow staged_rows[kFp8TileRows * kFragmentsPerChunk];
  const int item = batch.item_of_block();
  const int64_t fragment = int64_t{blockIdx.x - batch.first_block[item]} * kFragmentsPerChunk + threadIdx.x;
  if (fragment < batch.items[item].size / kFp8FragmentElements)
    update_fragment(batch.items[item], settings, fragment, staged_rows + threadIdx.x, kFragmentsPerChunk);
}

template <class Item>
__global__ void adamw_increment_steps(const __grid_constant__ Batch<Item> batch, AdamwSettings settings) {
  if (has_finite_norm(settings)) ++*batch.items[threadIdx.x].step;
}

}  // namespace

void run(const GradientNorm& op, const Gpu& gpu) {
  int64_t count = 0;
  for_each_batch(op.gradients, [&](const Batch<Matrix>& batch, unsigned blocks) {
    launch(gpu, gradient_sum_of_squares, {blocks, kThreads}, batch, op.scratch + count);
    count += blocks;
  });
  launch(gpu, finish_gradient_norm, {1, kFinishThreads}, op.scratch, count, op.norm);
}

void run(const AdamwStep& op, const Gpu& gpu) {
  static_assert(kThreads == kFragmentsPerChunk);
  const auto update = [&]<class Item>(std::span<const Item> tensors, auto kernel) {
    for_each_batch(tensors, [&](const Batch<Item>& batch, unsigned blocks) {
      launch(gpu, kernel, {blocks, kThreads}, batch, op.settings);
      launch(gpu, adamw_increment_steps<Item>, {1, dim3(batch.count)}, batch, op.settings);
    });
  };
  update(op.tensors, adamw);
  update(op.with_fp8_copy, adamw_with_fp8_copies);
}

}  // namespace tigon
