#include "batch/media.h"

#include "support.h"

namespace tigon {
namespace {

using testing::Each;
using testing::ElementsAre;
using List = std::vector<int64_t>;
using Grids = std::vector<MediaGrid>;

constexpr int64_t kImage = 7;
constexpr int64_t kVideo = 8;

MediaLayout place(const List& tokens, const List& lengths, const Grids& images, const Grids& videos = {}) {
  return place_media(tokens, lengths, {"image", kImage, images}, {"video", kVideo, videos}, 2);
}

template <class T>
std::vector<T> part(const std::vector<T>& values, int64_t index, int64_t size) {
  return {values.begin() + index * size, values.begin() + (index + 1) * size};
}

TEST(ReadGrids, ReadsTriples) {
  EXPECT_THAT(read_grids(List{1, 2, 4, 3, 6, 2}, 2),
              ElementsAre(testing::FieldsAre(1, 2, 4), testing::FieldsAre(3, 6, 2)));
}

TEST(ReadGrids, RejectsGridsThatCannotBeMerged) {
  EXPECT_THAT([] { read_grids(List{1, 2}, 2); }, rejects("three columns"));
  EXPECT_THAT([] { read_grids(List{1, 3, 4}, 2); }, rejects("1 x 3 x 4"));
  EXPECT_THAT([] { read_grids(List{0, 2, 2}, 2); }, rejects("0 x 2 x 2"));
  EXPECT_THAT([] { read_grids(List{1, 65536, 65536}, 2); }, rejects("patches"));
}

TEST(PlaceMedia, AnImageMovesLaterTextOnByItsLongerSide) {
  const MediaLayout layout = place({1, kImage, kImage, kImage, kImage, kImage, kImage, 2}, {8}, {{1, 4, 6}});
  EXPECT_THAT(part(layout.positions, 0, 8), ElementsAre(0, 1, 1, 1, 1, 1, 1, 4));
  EXPECT_THAT(part(layout.positions, 1, 8), ElementsAre(0, 1, 1, 1, 2, 2, 2, 4));
  EXPECT_THAT(part(layout.positions, 2, 8), ElementsAre(0, 1, 2, 3, 1, 2, 3, 4));
  EXPECT_THAT(layout.feature_of_token, ElementsAre(-1, 0, 1, 2, 3, 4, 5, -1));
}

TEST(PlaceMedia, EachSampleCountsFromZero) {
  const MediaLayout layout = place({1, 2, 1, kImage, kImage, 2}, {2, 4}, {{1, 4, 2}});
  EXPECT_THAT(part(layout.positions, 1, 6), ElementsAre(0, 1, 0, 1, 2, 3));
}

TEST(PlaceMedia, FramesAreSeparateRunsAndTheirFeaturesFollowAllImages) {
  const MediaLayout layout =
      place({kVideo, kVideo, 1, kVideo, kVideo, 1, kImage}, {7}, {{1, 2, 2}}, {{2, 2, 4}});
  EXPECT_THAT(part(layout.positions, 0, 7), ElementsAre(0, 0, 2, 3, 3, 5, 6));
  EXPECT_THAT(part(layout.positions, 2, 7), ElementsAre(0, 1, 2, 3, 4, 5, 6));
  EXPECT_THAT(layout.feature_of_token, ElementsAre(1, 2, -1, 3, 4, -1, 0));
  EXPECT_EQ(layout.features, 5);
}

TEST(PlaceMedia, AMediaTokenWithoutGridsIsText) {
  const MediaLayout layout = place({kImage, kVideo}, {2}, {});
  EXPECT_THAT(layout.positions, ElementsAre(0, 1, 0, 1, 0, 1));
  EXPECT_THAT(layout.feature_of_token, Each(-1));
}

TEST(PlaceMedia, RejectsTokensThatDoNotMatchTheGrids) {
  const Grids pair{{1, 2, 4}};
  EXPECT_THAT([&] { place({kImage, 1}, {2}, pair); }, rejects("has 1 image tokens"));
  EXPECT_THAT([&] { place({kVideo, 1, kVideo}, {3}, {}, pair); }, rejects("A run of 1 video tokens"));
  EXPECT_THAT([&] { place({kImage, kImage}, {1, 1}, pair); }, rejects("A run of 1 image tokens"));
}

TEST(PlacePatches, PatchesComeInMergedBlocks) {
  const PatchLayout layout = place_patches({{1, 2, 4}}, 2, 3);
  EXPECT_THAT(part(layout.positions, 0, 8), ElementsAre(0, 0, 1, 1, 0, 0, 1, 1));
  EXPECT_THAT(part(layout.positions, 1, 8), ElementsAre(0, 1, 0, 1, 2, 3, 2, 3));
}

TEST(PlacePatches, EachFrameIsItsOwnSampleWithTheSamePositions) {
  const PatchLayout layout = place_patches({{2, 2, 2}, {1, 4, 2}}, 2, 3);
  EXPECT_THAT(layout.frame_lengths, ElementsAre(4, 4, 8));
  EXPECT_THAT(part(layout.positions, 0, 16), ElementsAre(0, 0, 1, 1, 0, 0, 1, 1, 0, 0, 1, 1, 2, 2, 3, 3));
}

// Bilinear interpolation is exact for a table that holds row * column + row.
TEST(PlacePatches, TapsInterpolateBetweenTheTablesCorners) {
  constexpr int kSide = 5;
  constexpr int kPatches = 4 * 6;
  const PatchLayout layout = place_patches({{1, 4, 6}}, 2, kSide);
  EXPECT_THAT(layout.taps, Each(testing::AllOf(testing::Ge(0), testing::Lt(kSide * kSide))));
  for (int patch = 0; patch < kPatches; ++patch) {
    float value = 0;
    for (int tap = 4 * patch; tap < 4 * patch + 4; ++tap) {
      const int row = layout.taps[tap] / kSide;
      value += layout.weights[tap] * (row * (layout.taps[tap] % kSide) + row);
    }
    const double row = layout.positions[patch] * (kSide - 1) / 3.0;
    const double column = layout.positions[kPatches + patch] * (kSide - 1) / 5.0;
    EXPECT_NEAR(value, row * column + row, 1e-5) << "patch " << patch;
  }
}

TEST(PlacePatches, ASinglePatchTakesTheFirstCorner) {
  const PatchLayout layout = place_patches({{1, 1, 1}}, 1, 4);
  EXPECT_EQ(layout.taps[0], 0);
  EXPECT_THAT(layout.weights, ElementsAre(1, 0, 0, 0));
}

}  // namespace
}  // namespace tigon
