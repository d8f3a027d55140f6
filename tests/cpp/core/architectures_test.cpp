#include "core/architectures.h"

#include <gtest/gtest.h>

#include <array>

namespace tigon {
namespace {

TEST(Architectures, MachineCodeRunsOnLaterMinorVersionsOnly) {
  constexpr std::array kBuilt{86, 100, 120};
  for (const int gpu : {86, 89, 100, 103, 120, 121}) EXPECT_TRUE(has_code_for(gpu, kBuilt)) << gpu;
  for (const int gpu : {80, 90, 110}) EXPECT_FALSE(has_code_for(gpu, kBuilt)) << gpu;
}

TEST(Architectures, PtxRunsOnEveryLaterGpu) {
  constexpr std::array kBuilt{89};
  for (const int gpu : {90, 100, 130}) EXPECT_TRUE(has_code_for(gpu, kBuilt)) << gpu;
  EXPECT_FALSE(has_code_for(86, kBuilt));
}

}  // namespace
}  // namespace tigon
