#include "batch/pixels.h"

#include <numeric>

#include "kernels/pixels/pixels.h"
#include "support.h"

namespace tigon {
namespace {

using Pixels = std::vector<Pixel>;
using testing::Each;
using testing::ElementsAre;

Pixels resized(const Image& from, int64_t width, int64_t height, Rounding rounding = Rounding::pillow) {
  Pixels result(width * height, -1);
  resize(from, result.data(), width, height, rounding);
  return result;
}

TEST(Upright, FollowsEachExifOrientation) {
  const Pixels stored{1, 2, 3, 4, 5, 6};
  const std::vector<Pixels> expected{{1, 2, 3, 4, 5, 6}, {3, 2, 1, 6, 5, 4}, {6, 5, 4, 3, 2, 1},
                                     {4, 5, 6, 1, 2, 3}, {1, 4, 2, 5, 3, 6}, {4, 1, 5, 2, 6, 3},
                                     {6, 3, 5, 2, 4, 1}, {3, 6, 2, 5, 1, 4}};
  for (int orientation = 1; orientation <= 8; ++orientation) {
    const Image view = upright({stored.data(), 3, 2}, orientation);
    EXPECT_EQ(view.width, orientation < 5 ? 3 : 2);
    EXPECT_EQ(resized(view, view.width, view.height), expected[orientation - 1]) << orientation;
  }
  EXPECT_THAT([&] { upright({stored.data(), 3, 2}, 9); }, rejects("1 to 8"));
}

TEST(Resize, KeepsAFlatColourAtEverySizeAndDropsTheFourthByte) {
  for (const Rounding rounding : {Rounding::pillow, Rounding::torch}) {
    for (const int64_t side : {1, 7, 8, 9, 97, 200}) {
      const Pixels flat(side * 13, 0x7f10ff80);
      EXPECT_THAT(resized({flat.data(), side, 13}, 17, 201, rounding), Each(0x10ff80));
      EXPECT_THAT(resized({flat.data(), 13, side}, 1, 3, rounding), Each(0x10ff80));
    }
  }
}

TEST(Resize, ClipsTheOvershootAtAnEdge) {
  const Pixels edge{0, 0, 255, 255};
  // Beside the edge the weights are -9, 111, 29 and -3 in 128, so a pixel is 26 / 128 of the far side.
  EXPECT_THAT(resized({edge.data(), 4, 1}, 8, 1), ElementsAre(0, 0, 0, 52, 203, 255, 255, 255));
  EXPECT_EQ(resized({edge.data(), 1, 4}, 1, 8), resized({edge.data(), 4, 1}, 8, 1));
}

TEST(CutPatches, OrdersBlocksThenPatchesThenChannelsThenFrames) {
  Pixels first(8);
  Pixels second(8);
  std::iota(first.begin(), first.end(), 0x281400);
  std::iota(second.begin(), second.end(), 0x321e0a);
  const std::vector<Image> frames{{first.data(), 4, 2}, {second.data(), 4, 2}};
  std::vector<uint8_t> patches(48);
  cut_patches(frames, 1, 2, patches.data());
  std::vector<uint8_t> expected;
  for (const uint8_t red : {0, 1, 4, 5, 2, 3, 6, 7})
    expected.insert(expected.end(), {red, static_cast<uint8_t>(red + 10), 20, 30, 40, 50});
  EXPECT_EQ(patches, expected);
}

TEST(NormalizePixels, RepeatsAStillImagesFrame) {
  const std::vector<uint8_t> bytes{0, 4, 10, 20, 255, 5};
  const TestMatrix out(1, 12);
  run(NormalizePixels{.bytes = bytes.data(),
                      .still = true,
                      .frames = 2,
                      .area = 2,
                      .red = {2, 2},
                      .green = {0, 10},
                      .blue = {5, 125},
                      .out = out},
      Cpu{});
  EXPECT_THAT(out.values(), ElementsAre(-1, 1, -1, 1, 1, 2, 1, 2, 2, 0, 2, 0));
}

}  // namespace
}  // namespace tigon
