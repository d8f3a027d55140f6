#include "batch/media.h"

#include <algorithm>
#include <climits>

#include "core/error.h"

namespace tigon {
namespace {

// Hands out one kind's frames in order.
class Frames {
 public:
  Frames(const MediaKind& kind, Numbers tokens, int64_t merge, int64_t first_feature)
      : kind_(kind), next_feature_(first_feature), end_feature_(first_feature) {
    for (const MediaGrid& grid : kind.grids) {
      frames_.insert(frames_.end(), grid.frames, {1, grid.height / merge, grid.width / merge});
      end_feature_ += grid.frames * frames_.back().height * frames_.back().width;
    }
    const int64_t found = std::ranges::count(tokens, kind.token);
    require(frames_.empty() || found == end_feature_ - first_feature, "The input has ", found, " ", kind.name,
            " tokens (id ", kind.token, "), but ", kind.name, "_grid_thw calls for ",
            end_feature_ - first_feature,
            ". Build both with one processor, and do not truncate inside media.");
  }

  bool has_token(int64_t token) const { return !frames_.empty() && token == kind_.token; }
  int64_t end_feature() const { return end_feature_; }
  int32_t take_feature() { return static_cast<int32_t>(next_feature_++); }

  // `rest` is what remains of the sample.
  const MediaGrid& take_frame(Numbers rest) {
    const MediaGrid& frame = frames_[next_frame_++];
    const int64_t run =
        std::ranges::find_if(rest, [&](int64_t token) { return token != kind_.token; }) - rest.begin();
    require(run >= frame.height * frame.width, "A run of ", run, " ", kind_.name,
            " tokens is too short for its ", frame.height, " x ", frame.width,
            " frame. Give the grids in the order of their tokens.");
    return frame;
  }

 private:
  const MediaKind& kind_;
  std::vector<MediaGrid> frames_;
  size_t next_frame_ = 0;
  int64_t next_feature_;
  int64_t end_feature_;
};

// The two table entries that linear interpolation blends along one axis, and the weight of the higher one.
struct Taps {
  int64_t low;
  int64_t high;
  float fraction;
};

Taps taps_for(int64_t index, int64_t count, int64_t side) {
  const int64_t gaps = std::max<int64_t>(count - 1, 1);
  const int64_t scaled = index * (side - 1);
  return {scaled / gaps, std::min(scaled / gaps + 1, side - 1),
          static_cast<float>(scaled % gaps) / static_cast<float>(gaps)};
}

}  // namespace

std::vector<MediaGrid> read_grids(Numbers triples, int64_t merge) {
  constexpr int64_t kMaxSide = 1 << 20;
  require(triples.size() % 3 == 0 && merge > 0,
          "A grid_thw must have three columns: frames, height and width");
  std::vector<MediaGrid> grids;
  int64_t patches = 0;
  for (size_t i = 0; i < triples.size(); i += 3) {
    const MediaGrid grid{triples[i], triples[i + 1], triples[i + 2]};
    const auto [smallest, largest] = std::minmax({grid.frames, grid.height, grid.width});
    require(smallest > 0 && largest <= kMaxSide && grid.height % merge == 0 && grid.width % merge == 0,
            "The grid ", grid.frames, " x ", grid.height, " x ", grid.width,
            " is invalid: it needs a frame, and sides that are positive multiples of ", merge);
    patches += grid.frames * grid.height * grid.width;
    require(patches <= INT_MAX, "The grids hold over ", INT_MAX, " patches");
    grids.push_back(grid);
  }
  return grids;
}

MediaLayout place_media(Numbers tokens, Numbers lengths, const MediaKind& images, const MediaKind& videos,
                        int64_t merge) {
  const int64_t total = std::ssize(tokens);
  check_lengths(lengths, total);
  Frames image_frames(images, tokens, merge, 0);
  Frames video_frames(videos, tokens, merge, image_frames.end_feature());
  MediaLayout layout{Indices(3 * total), Indices(total, -1), video_frames.end_feature()};

  int64_t token = 0;
  const auto emit = [&](int64_t position, int64_t row, int64_t column) {
    layout.positions[token] = static_cast<int32_t>(position);
    layout.positions[total + token] = static_cast<int32_t>(position + row);
    layout.positions[2 * total + token] = static_cast<int32_t>(position + column);
    ++token;
  };
  for (const int64_t length : lengths) {
    int64_t position = 0;
    for (const int64_t end = token + length; token < end;) {
      Frames& frames = image_frames.has_token(tokens[token]) ? image_frames : video_frames;
      if (!frames.has_token(tokens[token])) {
        emit(position++, 0, 0);
        continue;
      }
      const MediaGrid& frame = frames.take_frame(tokens.subspan(token, end - token));
      for (int64_t i = 0; i < frame.height * frame.width; ++i) {
        layout.feature_of_token[token] = frames.take_feature();
        emit(position, i / frame.width, i % frame.width);
      }
      position += std::max(frame.height, frame.width);
    }
  }
  return layout;
}

PatchLayout place_patches(const std::vector<MediaGrid>& grids, int64_t merge, int64_t side) {
  PatchLayout layout;
  Indices columns;
  for (const MediaGrid& grid : grids) {
    const int64_t area = grid.height * grid.width;
    layout.frame_lengths.insert(layout.frame_lengths.end(), grid.frames, static_cast<int32_t>(area));
    for (int64_t patch = 0; patch < grid.frames * area; ++patch) {
      const int64_t block = patch % area / (merge * merge);
      const int64_t row = block / (grid.width / merge) * merge + patch / merge % merge;
      const int64_t column = block % (grid.width / merge) * merge + patch % merge;
      layout.positions.push_back(static_cast<int32_t>(row));
      columns.push_back(static_cast<int32_t>(column));
      const Taps down = taps_for(row, grid.height, side);
      const Taps across = taps_for(column, grid.width, side);
      for (const bool lower : {false, true}) {
        for (const bool right : {false, true}) {
          layout.taps.push_back(static_cast<int32_t>((lower ? down.high : down.low) * side +
                                                     (right ? across.high : across.low)));
          layout.weights.push_back((lower ? down.fraction : 1 - down.fraction) *
                                   (right ? across.fraction : 1 - across.fraction));
        }
      }
    }
  }
  layout.positions.insert(layout.positions.end(), columns.begin(), columns.end());
  return layout;
}

}  // namespace tigon
