#include "core/kernel_table.h"

#include "support.h"

namespace tigon {
namespace {

std::vector<Kernels> choices_for(const Capabilities& capabilities) {
  std::vector<Kernels> choices;
  for (const Operator op : {Operator::attention, Operator::dense_gemm, Operator::grouped_gemm,
                            Operator::fp8_gemm, Operator::delta_rule})
    choices.push_back(kernels_for(op, Gpu{.capabilities = capabilities}));
  return choices;
}

auto is_portable() {
  return testing::ElementsAre(Kernels::torch, Kernels::torch, Kernels::sm80, Kernels::emulated,
                              Kernels::sm80);
}

TEST(KernelTable, GivesHopperItsOwnKernels) {
  EXPECT_THAT(choices_for(capabilities_of(90, 227 * 1024)), testing::Each(Kernels::sm90));
}

TEST(KernelTable, GivesEveryOtherGpuWhatTheForcedPortablePathRuns) {
  EXPECT_THAT(choices_for(kPortableCapabilities), is_portable());
  for (const auto& [architecture, kib] : {std::pair{80, 163}, {86, 99}, {89, 99}, {100, 227}, {120, 99}})
    EXPECT_THAT(choices_for(capabilities_of(architecture, kib * 1024)), is_portable()) << architecture;
}

TEST(KernelTable, PassesOverKernelsThatNeedMoreSharedMemory) {
  EXPECT_THAT(choices_for(capabilities_of(90, 163 * 1024)), is_portable());
}

}  // namespace
}  // namespace tigon
