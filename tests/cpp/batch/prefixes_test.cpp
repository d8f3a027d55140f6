#include "batch/prefixes.h"

#include <gmock/gmock.h>

namespace tigon {
namespace {

using testing::ElementsAre;
using Values = std::vector<int64_t>;

TEST(SharePrefixes, ASampleFollowsTheEarlierOneThatMatchesLongest) {
  const Values keys{1, 2, 3, /**/ 1, 4, 5, /**/ 1, 4, 6, /**/ 2, 3, /**/ 1, 2};
  const Values lengths{3, 3, 3, 2, 2};
  EXPECT_THAT(share_prefixes(keys, lengths, lengths), ElementsAre(0, 1, 2, 0, 3, 4, 0, 3, 5, 6, 7, 0, 1));
}

TEST(SharePrefixes, TokensPastTheLimitGetRowsOfTheirOwn) {
  const Values keys{1, 2, 3, /**/ 1, 2, 3, /**/ 1, 2, 3};
  EXPECT_THAT(share_prefixes(keys, Values{3, 3, 3}, Values{0, 1, 0}), ElementsAre(0, 1, 2, 0, 3, 4, 5, 6, 7));
}

TEST(SharePrefixes, ASampleDoesNotRunOnIntoTheNext) {
  const Values keys{1, /**/ 2, /**/ 1, 2};
  const Values lengths{1, 1, 2};
  EXPECT_THAT(share_prefixes(keys, lengths, lengths), ElementsAre(0, 1, 0, 2));
}

}  // namespace
}  // namespace tigon
