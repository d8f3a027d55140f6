// Emulates a GPU thread block on the CPU, with one fiber for each thread. It implements the `Simt` of
// kernels/delta/tiles.h. Fragments are laid out as in the PTX ISA's sections on mma.m16n8k16, ldmatrix and
// stmatrix.
//
// The emulator picks the worst schedule that the hardware allows. A warp runs alone until its next barrier,
// and an asynchronous copy corrupts its destination at once but completes only at its wait. A missing barrier
// or wait therefore changes a result.
#pragma once

#include <ucontext.h>

#include <array>
#include <deque>
#include <functional>
#include <stdexcept>
#include <tuple>
#include <vector>

#include "core/dtype.h"

namespace tigon {

class EmulatedBlock {
 public:
  static constexpr int kLanes = 32;

  // Throws if the threads disagree about a barrier or a warp-level instruction, or pass an unaligned address.
  static void run(int threads, bool last_warp_first, const std::function<void()>& body) {
    EmulatedBlock block(threads, last_warp_first, body);
    active = &block;
    swapcontext(&block.caller_, &block.self().context);
    active = nullptr;
    if (block.fault_ != nullptr) throw std::logic_error(block.fault_);
  }

  static int thread() { return active->thread_; }
  static void sync() { active->issue(Instruction::barrier, {}); }

  static float shuffle(float value, int lane) {
    float result = 0.0F;
    active->issue(Instruction::shuffle, {.in = &value, .other = &lane, .out = &result});
    return result;
  }

  template <bool kTransposed>
  static void ldmatrix(uint32_t* to, const BFloat16* row) {
    active->issue(kTransposed ? Instruction::load_transposed : Instruction::load,
                  {.in = aligned(row), .out = to});
  }

  template <bool kTransposed>
  static void stmatrix(const uint32_t* from, BFloat16* row) {
    active->issue(kTransposed ? Instruction::store_transposed : Instruction::store,
                  {.in = from, .out = aligned(row)});
  }

  static void mma(float* acc, const uint32_t* a, const uint32_t* b) {
    active->issue(Instruction::mma, {.in = a, .other = b, .out = acc});
  }

  static void cp_async(void* to, const void* from, bool valid) {
    memset(aligned(to), 0xff, kCopyBytes);
    active->self().groups.back().push_back({to, valid ? aligned(from) : nullptr});
  }
  // The read lets the sanitizers catch an address that is out of bounds.
  static void prefetch(const void* address) {
    std::ignore = char{*static_cast<const volatile char*>(address)};
  }
  static void cp_async_commit() { active->self().groups.emplace_back(); }

  template <int kPending>
  static void cp_async_wait() {
    for (auto& groups = active->self().groups; groups.size() > kPending + 1; groups.pop_front()) {
      for (const auto& [to, from] : groups.front())
        from != nullptr ? memcpy(to, from, kCopyBytes) : memset(to, 0, kCopyBytes);
    }
  }

 private:
  static constexpr size_t kCopyBytes = 16;
  using Stack = std::array<char, size_t{128} * 1024>;

  enum class Instruction { barrier, end, shuffle, load, load_transposed, store, store_transposed, mma };
  struct Operands {
    const void* in;
    const void* other;
    void* out;
  };
  struct Fiber {
    ucontext_t context{};
    Instruction instruction{};
    Operands operands{};
    // cp.async groups; the last is not committed
    std::deque<std::vector<std::pair<void*, const void*>>> groups{1};
  };

  EmulatedBlock(int threads, bool last_warp_first, const std::function<void()>& body)
      : fibers_(threads),
        body_(body),
        warp_step_(last_warp_first ? -kLanes : kLanes),
        thread_(first_thread()) {
    static std::deque<Stack> stacks;
    stacks.resize(larger(stacks.size(), fibers_.size()));
    for (int i = 0; i < threads; ++i) {
      ucontext_t& context = fibers_[i].context;
      getcontext(&context);
      context.uc_stack.ss_sp = stacks[i].data();
      context.uc_stack.ss_size = stacks[i].size();
      makecontext(&context, start, 0);
    }
  }

  static void start() {
    active->body_();
    active->issue(Instruction::end, {});
  }

  template <class T>
  static T* aligned(T* address) {
    if (reinterpret_cast<uintptr_t>(address) % kCopyBytes != 0) active->stop("an address is not aligned");
    return address;
  }

  Fiber& self() { return fibers_[thread_]; }
  int first_thread() const { return warp_step_ > 0 ? 0 : static_cast<int>(fibers_.size()) - kLanes; }

  void stop(const char* fault) {
    fault_ = fault;
    setcontext(&caller_);
  }

  // Each lane yields to the next. The last lane executes the instruction for the warp, or at a barrier yields
  // to the next warp.
  void issue(Instruction instruction, const Operands& operands) {
    Fiber& fiber = self();
    fiber.instruction = instruction;
    fiber.operands = operands;
    const int first = thread_ / kLanes * kLanes;
    if (instruction != fibers_[first].instruction) stop("the lanes of a warp diverge");
    if (thread_ < first + kLanes - 1) {
      ++thread_;
    } else if (instruction != Instruction::barrier && instruction != Instruction::end) {
      execute(instruction, &fibers_[first]);
      thread_ = first;
    } else {
      if (instruction != fibers_[first_thread()].instruction)
        stop("a warp ends while another waits at a barrier");
      thread_ = first + warp_step_;
      if (thread_ < 0 || thread_ >= std::ssize(fibers_)) {
        if (instruction == Instruction::end) stop(nullptr);
        thread_ = first_thread();
      }
    }
    swapcontext(&fiber.context, &self().context);
  }

  static void execute(Instruction instruction, const Fiber* warp) {
    if (instruction == Instruction::mma) return execute_mma(warp);
    if (instruction != Instruction::shuffle) return execute_matrix_copy(instruction, warp);
    for (int lane = 0; lane < kLanes; ++lane) {
      const int source = *static_cast<const int*>(warp[lane].operands.other) % kLanes;
      *static_cast<float*>(warp[lane].operands.out) = *static_cast<const float*>(warp[source].operands.in);
    }
  }

  // Lane 8m + r gives the address of row r of matrix m. Register m of lane 4r + c / 2 holds that matrix's
  // element (r, c), or (c, r) if transposed.
  static void execute_matrix_copy(Instruction instruction, const Fiber* warp) {
    const bool loads = instruction == Instruction::load || instruction == Instruction::load_transposed;
    const bool transposed =
        instruction == Instruction::load_transposed || instruction == Instruction::store_transposed;
    for (int matrix = 0; matrix < 4; ++matrix) {
      for (int element = 0; element < 64; ++element) {
        const int held = transposed ? element % 8 * 8 + element / 8 : element;
        const std::pair in_memory{8 * matrix + element / 8, element % 8};
        const std::pair in_registers{held / 2, 2 * matrix + held % 2};
        const auto [from_lane, from] = loads ? in_memory : in_registers;
        const auto [to_lane, to] = loads ? in_registers : in_memory;
        static_cast<BFloat16*>(warp[to_lane].operands.out)[to] =
            static_cast<const BFloat16*>(warp[from_lane].operands.in)[from];
      }
    }
  }

  static void execute_mma(const Fiber* warp) {
    float a[16][16];
    float b[16][8];
    for (int lane = 0; lane < kLanes; ++lane) {
      const auto* lane_a = static_cast<const BFloat16*>(warp[lane].operands.in);
      const auto* lane_b = static_cast<const BFloat16*>(warp[lane].operands.other);
      for (int i = 0; i < 8; ++i)
        a[lane / 4 + i / 2 % 2 * 8][lane % 4 * 2 + i % 2 + i / 4 * 8] = widen(lane_a[i]);
      for (int i = 0; i < 4; ++i) b[lane % 4 * 2 + i % 2 + i / 2 * 8][lane / 4] = widen(lane_b[i]);
    }
    for (int lane = 0; lane < kLanes; ++lane) {
      auto* acc = static_cast<float*>(warp[lane].operands.out);
      for (int k = 0; k < 16; ++k) {
        for (int i = 0; i < 4; ++i) acc[i] += a[lane / 4 + i / 2 * 8][k] * b[k][lane % 4 * 2 + i % 2];
      }
    }
  }

  static inline EmulatedBlock* active = nullptr;

  std::vector<Fiber> fibers_;
  const std::function<void()>& body_;
  int warp_step_;
  int thread_;
  ucontext_t caller_{};
  const char* fault_ = nullptr;
};

template <bool kIsPortable>
struct EmulatedSimt : EmulatedBlock {
  static constexpr bool kPortable = kIsPortable;
};

// A backend for `for_each_row` that gives each row a warp, as core/launch.cuh does.
struct EmulatedWarps {
  using Sum = float;
  static constexpr int size = EmulatedBlock::kLanes;
  static int lane() { return EmulatedBlock::thread(); }
  static float sum(float value) {
    for (int step = size / 2; step > 0; step /= 2) value += EmulatedBlock::shuffle(value, lane() ^ step);
    return value;
  }
};

template <class Body>
void for_each_row(EmulatedWarps team, int64_t rows, int64_t /*cols*/, const Body& body) {
  EmulatedBlock::run(EmulatedWarps::size, false, [&] {
    for (int64_t row = rows - 1; row >= 0; --row) body(team, row);
  });
}

// Launches a kernel that has kThreads, SharedStorage and blocks(). Shared memory starts out as NaN.
struct EmulatedLaunch {
  bool last_warp_first;

  template <class Kernel>
  void operator()(const Kernel& kernel) const {
    std::vector<typename Kernel::SharedStorage> shared(1);
    for (int block = 0; block < kernel.blocks(); ++block) {
      memset(static_cast<void*>(shared.data()), 0xff, sizeof(shared[0]));
      EmulatedBlock::run(Kernel::kThreads, last_warp_first, [&] { kernel(shared[0], block); });
    }
  }
};

}  // namespace tigon
