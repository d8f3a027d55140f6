// Where a kernel runs. Every kernel is `run(op, Cpu)` and `run(op, Gpu)`, and neither allocates device memory
// or waits for the GPU. The same inputs on the same device give the same bits, unless a contract says
// otherwise.
#pragma once

#include <cstdint>

namespace tigon {

struct Cpu {
  using Task = void (*)(int64_t begin, int64_t end, void* context);
  // Splits [0, count) over threads in pieces of at least `grain`. Null runs on the calling thread.
  void (*parallel_for)(int64_t count, int64_t grain, Task task, void* context) = nullptr;
};

struct Gpu {
  void* stream;
  int multiprocessors;
  int shared_bytes;  // the most that one block may ask for
  bool hopper;       // sm_90a kernels may run
};

// Makes the device current and describes it. TIGON_KERNELS=portable turns `hopper` off, and
// offers only the shared memory that every supported GPU has.
Gpu open_gpu(int index, void* stream);

}  // namespace tigon

#define TIGON_KERNEL(Op)                  \
  void run(const Op& op, const Cpu& cpu); \
  void run(const Op& op, const Gpu& gpu)
