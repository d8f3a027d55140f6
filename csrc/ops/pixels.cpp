// Images are cut into uint8 patches on the CPU, and normalised to floats on the device. An image is an int32
// tensor [height, width].
#include "batch/pixels.h"

#include "kernels/pixels/pixels.h"
#include "layers/call.h"

namespace tigon {
namespace {

// A call on the CPU. It keeps alive the tensors that its images point into.
class ImageCall : public Call {
 public:
  ImageCall(const char* name, const Tensor& first) : Call(name, first) {
    require(first.is_cpu(), "images are prepared on the CPU");
  }

  Image image(const Tensor& tensor) {
    require(tensor.dim() == 2 && tensor.numel() > 0, "an image must be [height, width], and not empty");
    held_.push_back(values<Pixel>(tensor, "an image"));
    return {held_.back().data, tensor.size(1), tensor.size(0)};
  }

 private:
  std::vector<Values<Pixel>> held_;
};

Tensor resize_image(const Tensor& stored, int64_t orientation, int64_t width, int64_t height, bool as_torch) {
  ImageCall call("resize_image", stored);
  call.require(width > 0 && height > 0, "cannot resize to ", width, " x ", height);
  const auto out = call.empty<Pixel>({height, width});
  resize(upright(call.image(stored), orientation), out.data, width, height,
         as_torch ? Rounding::torch : Rounding::pillow);
  return out.tensor();
}

Tensor cut_patches_op(const std::vector<Tensor>& frames_in, int64_t patch, int64_t merge) {
  require(!frames_in.empty(), "tigon.cut_patches: there are no frames");
  ImageCall call("cut_patches", frames_in[0]);
  const Image first = call.image(frames_in[0]);
  call.require(
      patch > 0 && merge > 0 && first.width % (patch * merge) == 0 && first.height % (patch * merge) == 0,
      first.width, " x ", first.height, " does not divide into blocks of ", patch * merge);
  std::vector<Image> frames;
  for (const Tensor& tensor : frames_in) {
    const Image& frame = frames.emplace_back(call.image(tensor));
    call.require(frame.width == first.width && frame.height == first.height, "the frames differ in size");
  }
  const int64_t area = patch * patch;
  Tensor out = call.empty({first.width * first.height / area, kChannels * std::ssize(frames) * area},
                          ScalarType::Byte);
  cut_patches(frames, patch, merge, static_cast<uint8_t*>(out.data_ptr()));
  return out;
}

Tensor normalize_pixels(const Tensor& bytes, const std::vector<double>& means,
                        const std::vector<double>& deviations, int64_t frames, int64_t patch,
                        ScalarType dtype) {
  const Call call("normalize_pixels", bytes);
  call.require(bytes.scalar_type() == ScalarType::Byte && bytes.dim() == 2 && bytes.is_contiguous(),
               "bytes must be a contiguous uint8 matrix");
  call.require(means.size() == kChannels && deviations.size() == kChannels,
               "means and deviations need one value for each of three channels");
  const int64_t still_width = kChannels * patch * patch;
  const bool still = bytes.size(1) == still_width;
  call.require(frames > 0 && patch > 0 && (still || bytes.size(1) == frames * still_width), "a patch has ",
               bytes.size(1), " bytes, but needs ", still_width, " or ", frames * still_width);
  const auto channel = [&](int index) {
    return NormalizePixels::Channel{static_cast<float>(means[index]), static_cast<float>(deviations[index])};
  };
  const Array out = call.empty(bytes.size(0), frames * still_width, call.dtype(dtype, "dtype"));
  call.launch(NormalizePixels{.bytes = static_cast<const uint8_t*>(bytes.data_ptr()),
                              .still = still,
                              .frames = static_cast<int>(frames),
                              .area = static_cast<int>(patch * patch),
                              .red = channel(0),
                              .green = channel(1),
                              .blue = channel(2),
                              .out = out});
  return call.result(out);
}

}  // namespace

STABLE_TORCH_LIBRARY_FRAGMENT(tigon, library) {
  define<resize_image>(
      library,
      "resize_image(Tensor stored, int orientation, int width, int height, bool as_torch) -> Tensor");
  define<cut_patches_op>(library, "cut_patches(Tensor[] frames, int patch, int merge) -> Tensor");
  define<normalize_pixels>(library,
                           "normalize_pixels(Tensor bytes, float[] means, float[] deviations, int frames, "
                           "int patch, ScalarType dtype) -> Tensor");
}

}  // namespace tigon
