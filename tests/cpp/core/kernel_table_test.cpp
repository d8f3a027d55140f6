#include "core/kernel_table.h"

#include "support.h"

namespace tigon {
namespace {

using enum Kernels;
using testing::ElementsAre;

std::vector<Kernels> choices_for(const Capabilities& capabilities) {
  std::vector<Kernels> choices;
  for (const Operator op : {Operator::attention, Operator::dense_gemm, Operator::grouped_gemm,
                            Operator::fp8_gemm, Operator::mxfp8_gemm, Operator::delta_rule})
    choices.push_back(kernels_for(op, Gpu{.capabilities = capabilities}));
  return choices;
}

std::vector<Kernels> choices_for(int architecture, int shared_kib) {
  return choices_for(capabilities_of(architecture, shared_kib * 1024));
}

TEST(KernelTable, GivesHopperItsOwnKernels) {
  EXPECT_THAT(choices_for(90, 227), ElementsAre(sm90, sm90, sm90, sm90, emulated, sm90));
}

TEST(KernelTable, GivesAmpereWhatTheForcedPortablePathRuns) {
  EXPECT_THAT(choices_for(kPortableCapabilities), ElementsAre(sm80, torch, sm80, emulated, emulated, sm80));
  EXPECT_EQ(choices_for(80, 163), choices_for(kPortableCapabilities));
  EXPECT_EQ(choices_for(86, 99), choices_for(kPortableCapabilities));
}

TEST(KernelTable, MixesPortableKernelsWithTorchsFp8OnRtxCards) {
  EXPECT_THAT(choices_for(89, 99), ElementsAre(sm80, torch, sm80, torch, emulated, sm80));
  EXPECT_THAT(choices_for(120, 99), ElementsAre(sm80, torch, sm80, torch, torch, sm80));
}

TEST(KernelTable, GivesDatacentreBlackwellTheLibraryPath) {
  EXPECT_THAT(choices_for(100, 227), ElementsAre(cudnn, torch, torch, torch, torch, sm80));
  EXPECT_EQ(choices_for(103, 227), choices_for(100, 227));
}

TEST(KernelTable, LetsHopperRunTheLibraryPathExceptMxfp8) {
  EXPECT_THAT(choices_for(library_only(capabilities_of(90, 227 * 1024))),
              ElementsAre(cudnn, torch, torch, torch, emulated, sm80));
}

TEST(KernelTable, HasScaledGroupedGemmsOnlyWhereTheyExist) {
  for (const int architecture : {89, 90, 100, 103, 120}) {
    const Gpu gpu{.capabilities = capabilities_of(architecture, 227 * 1024)};
    EXPECT_EQ(kernels_for(Operator::fp8_grouped_gemm, gpu), architecture == 90 ? sm90 : emulated);
    EXPECT_EQ(kernels_for(Operator::mxfp8_grouped_gemm, gpu), architecture / 10 == 10 ? torch : emulated);
  }
}

TEST(KernelTable, SkipsKernelsThatNeedMoreSharedMemory) {
  EXPECT_THAT(choices_for(90, 163), testing::Not(testing::Contains(sm90)));
}

}  // namespace
}  // namespace tigon
