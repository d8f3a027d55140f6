#include "batch/packing.h"

#include "support.h"

namespace tigon {
namespace {

using testing::ElementsAre;
using testing::IsEmpty;
using List = std::vector<int64_t>;

TEST(FindSamples, EachRowIsASample) {
  const Samples samples = find_samples({.rows = 2, .width = 3});
  EXPECT_THAT(samples.source, ElementsAre(0, 1, 2, 3, 4, 5));
  EXPECT_THAT(samples.lengths, ElementsAre(3, 3));
}

TEST(FindSamples, DropsPaddingOnEitherSideAndWithin) {
  const Samples samples = find_samples({4, 3, List{0, 1, 1, 0, 0, 0, 1, 0, 1, 1, 0, 0}});
  EXPECT_THAT(samples.source, ElementsAre(1, 2, 6, 8, 9));
  EXPECT_THAT(samples.lengths, ElementsAre(2, 2, 1));
}

TEST(FindSamples, ANewMaskValueStartsASample) {
  EXPECT_THAT(find_samples({1, 7, List{1, 1, 2, 3, 3, 3, 0}}).lengths, ElementsAre(2, 1, 3));
}

TEST(FindSamples, PositionsThatRestartOrFallStartASample) {
  EXPECT_THAT(find_samples({1, 8, {}, List{0, 1, 2, 0, 0, 1, 9, 5}}).lengths, ElementsAre(3, 1, 3, 1));
}

TEST(FindSamples, AnImageAtTheStartStaysWithinItsSample) {
  const List positions{0, 0, 0, 0, 2, 0,  // time
                       0, 0, 1, 1, 2, 0,  // height
                       0, 1, 0, 1, 2, 0};
  EXPECT_THAT(find_samples({1, 6, {}, positions}).lengths, ElementsAre(5, 1));
}

TEST(FindSamples, CuSeqlensCountRealTokens) {
  EXPECT_THAT(find_samples({1, 6, List{0, 1, 1, 1, 1, 1}, {}, List{0, 2, 2, 5}}).lengths, ElementsAre(2, 3));
}

TEST(FindSamples, PaddingAloneGivesNoSamples) {
  EXPECT_THAT(find_samples({1, 2, List{0, 0}}).lengths, IsEmpty());
}

TEST(FindSamples, RejectsInconsistentInput) {
  EXPECT_THAT([] { find_samples({0, 5}); }, rejects("0 x 5"));
  EXPECT_THAT([] { find_samples({65536, 32768}); }, rejects("65536 x 32768"));
  EXPECT_THAT([] { find_samples({1, 3, List{1, 1}}); }, rejects("attention_mask has 2"));
  EXPECT_THAT([] { find_samples({1, 3, {}, List{0, 1, 2, 3}}); }, rejects("position_ids has 4"));
  EXPECT_THAT([] { find_samples({1, 3, {}, {}, List{0, 3, 2}}); }, rejects("must not decrease"));
}

TEST(Invert, MarksPositionsThatNoEntryNames) {
  EXPECT_THAT(invert({3, -1, 0}, 4), ElementsAre(2, -1, -1, 0));
}

TEST(ShiftLabels, NoLabelCrossesABoundary) {
  EXPECT_THAT(shift_labels(List{1, 2, 3, 4, 5, 6}, List{3, 1, 2}),
              ElementsAre(2, 3, kIgnoredLabel, kIgnoredLabel, 6, kIgnoredLabel));
}

TEST(ShiftLabels, RejectsLengthsThatDoNotCoverTheLabels) {
  EXPECT_THAT([] { shift_labels(List{1, 2, 3}, List{2, 2}); }, rejects("hold 4 tokens, but 3"));
  EXPECT_THAT([] { shift_labels(List{1, 2, 3}, List{3, 0}); }, rejects("no tokens"));
}

TEST(SelectTargets, KeepsLabelledRowsInOrder) {
  const Targets targets = select_targets(List{kIgnoredLabel, 9, 0, kIgnoredLabel, 4}, 10);
  EXPECT_THAT(targets.rows, ElementsAre(1, 2, 4));
  EXPECT_THAT(targets.tokens, ElementsAre(9, 0, 4));
}

TEST(SelectTargets, RejectsLabelsOutsideTheVocabulary) {
  EXPECT_THAT([] { select_targets(List{10}, 10); }, rejects("Label 10 "));
  EXPECT_THAT([] { select_targets(List{-1}, 10); }, rejects("Label -1 "));
  EXPECT_THAT([] { select_targets(List{(int64_t{1} << 32) + 1}, 10); }, rejects("Label 4294967297 "));
}

}  // namespace
}  // namespace tigon
