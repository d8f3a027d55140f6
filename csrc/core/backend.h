// The backends that a kernel runs on. Every kernel is a pair of overloads, `run(op, Cpu)` and `run(op, Gpu)`.
// Neither allocates device memory or synchronizes with the GPU. The same inputs on the same device give the
// same bits, unless the kernel's contract says otherwise.
#pragma once

#include <atomic>
#include <cstdint>

namespace tigon {

struct Cpu {
  using Task = void (*)(int64_t begin, int64_t end, void* context);
  // Splits [0, count) over threads in ranges of at least `grain`. If it is null, work runs on the calling
  // thread.
  void (*parallel_for)(int64_t count, int64_t grain, Task task, void* context) = nullptr;
};

// The features that kernels may use beyond sm_80. core/kernel_table.h chooses kernels from these.
struct Capabilities {
  int shared_bytes = 0;   // the most shared memory that one block may request
  bool fp8 = false;       // FP8 tensor cores
  bool mxfp8 = false;     // tensor cores that apply MXFP8's block scales
  bool library = false;   // torch ships grouped GEMMs and cuDNN attention that are tuned for this GPU
  bool clusters = false;  // thread block clusters, and programmatic dependent launch
  bool sm90a = false;     // wgmma, and the rest of what sm90/ is compiled for
};

// Every supported GPU has these capabilities.
constexpr Capabilities kPortableCapabilities{.shared_bytes = 99 * 1024};

struct Gpu {
  void* stream;
  int multiprocessors;  // those that a kernel can count on, which leaves out the SM margin
  int architecture;     // the compute capability, as in 86 for sm_86
  Capabilities capabilities;
  // The SMs that a collective may hold while a kernel runs. A persistent kernel with fixed shares of work
  // must leave them out. One that schedules its work dynamically uses them whenever they are free.
  int sm_margin = 0;

  int all_multiprocessors() const { return multiprocessors + sm_margin; }
};

// The SM margin of every GPU that this process opens.
inline std::atomic<int>& sm_margin_setting() {
  static std::atomic<int> margin = 0;
  return margin;
}

// Makes the device current and describes it. TIGON_KERNELS can take capabilities away.
Gpu open_gpu(int index, void* stream);

}  // namespace tigon

#define TIGON_KERNEL(Op)                  \
  void run(const Op& op, const Cpu& cpu); \
  void run(const Op& op, const Gpu& gpu)
