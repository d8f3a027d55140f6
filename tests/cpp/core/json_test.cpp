#include "core/json.h"

#include "support.h"

namespace tigon {
namespace {

enum class Colour { red, green };
constexpr Names<2> names_of(Colour) { return {"red", "green"}; }

struct Point {
  int64_t x = 0;
  double weight = 0;

  TIGON_FIELDS(x, weight)
};

struct Path {
  std::vector<Point> points;
  Colour colour = Colour::red;
  bool is_closed = false;

  TIGON_FIELDS(points, colour, is_closed)
};

TEST(Json, MatchesFieldsByNameInAnyOrder) {
  const auto path = from_json<Path>(
      R"({"is_closed": true, "points": [{"weight": 0.1, "x": 9007199254740993}, {"x": 0, "weight": 2}], )"
      R"("colour": "green"})",
      "path");
  EXPECT_EQ(to_json(path), R"({"points":[{"x":9007199254740993,"weight":1e-01},{"x":0,"weight":2e+00}],)"
                           R"("colour":"green","is_closed":true})");
  EXPECT_FALSE(from_json<std::optional<Point>>("null", "point"));
}

TEST(Json, NamesWhatIsWrong) {
  for (const auto& [text, message] : std::vector<std::pair<std::string, std::string>>{
           {R"({"points": [{"x": 1}]})", "points lacks the field weight"},
           {R"({"color": "red"})", "path has no field color"},
           {R"({"colour": "red", "colour": "red"})", "path needs one value for colour"},
           {R"({"colour": "blue"})", "colour cannot be blue"},
           {R"({"is_closed": 1})", "is_closed must be true or false"},
           {R"({"points": [{"x": 1.5}]})", "x must be an integer"},
           {R"({"points": [{"weight": -1}]})", "weight must be a number that is not negative"},
           {R"({"points": [], "colour)", "path needs a name in quotes"},
           {R"({"points": [], "colour": "red", "is_closed": false} 1)", "path is followed by other text"},
           {"", "path must start with {"}}) {
    const auto read = [json = text] { return from_json<Path>(json, "path"); };
    EXPECT_THAT(read, testing::ThrowsMessage<std::invalid_argument>(testing::HasSubstr(message)));
  }
}

}  // namespace
}  // namespace tigon
