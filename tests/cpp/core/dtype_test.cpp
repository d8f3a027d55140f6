#include "core/dtype.h"

#include "support.h"

namespace tigon {
namespace {

template <class T>
class SixteenBitFormat : public testing::Test {
 protected:
  static constexpr uint16_t kInfinity = std::is_same_v<T, Half> ? 0x7c00 : 0x7f80;
  static constexpr uint16_t kSign = 0x8000;

  static float value_of(int bits) { return widen(T{static_cast<uint16_t>(bits)}); }
};
using SixteenBitFormats = testing::Types<BFloat16, Half>;
TYPED_TEST_SUITE(SixteenBitFormat, SixteenBitFormats);

TYPED_TEST(SixteenBitFormat, EveryValueSurvivesWideningAndNarrowing) {
  for (int bits = 0; bits <= 0xffff; ++bits) {
    const float value = TestFixture::value_of(bits);
    const bool is_nan = (bits & ~TestFixture::kSign) > TestFixture::kInfinity;
    ASSERT_EQ(std::isnan(value), is_nan) << bits;
    ASSERT_TRUE(is_nan ? std::isnan(widen(narrow<TypeParam>(value))) : narrow<TypeParam>(value).bits == bits)
        << bits;
  }
}

TYPED_TEST(SixteenBitFormat, RoundsToNearestWithTiesToEven) {
  for (int bits = 0; bits + 1 < TestFixture::kInfinity; ++bits) {
    const float low = TestFixture::value_of(bits);
    const float middle = low + (TestFixture::value_of(bits + 1) - low) / 2;
    ASSERT_EQ(narrow<TypeParam>(std::nextafter(middle, 0.0F)).bits, bits);
    ASSERT_EQ(narrow<TypeParam>(middle).bits, bits + bits % 2);
    ASSERT_EQ(narrow<TypeParam>(-middle).bits, TestFixture::kSign + bits + bits % 2);
    ASSERT_EQ(narrow<TypeParam>(std::nextafter(middle, INFINITY)).bits, bits + 1);
  }
}

TYPED_TEST(SixteenBitFormat, ANanWithOnlyLowBitsStaysNan) {
  EXPECT_TRUE(std::isnan(widen(narrow<TypeParam>(bit_cast<float>(0x7f800001U)))));
  EXPECT_TRUE(std::isnan(widen(narrow<TypeParam>(bit_cast<float>(0xffffffffU)))));
}

TEST(Formats, HoldTheStandardValues) {
  EXPECT_EQ(widen(BFloat16{0xc020}), -2.5F);
  EXPECT_EQ(widen(Half{0xc100}), -2.5F);
  EXPECT_EQ(widen(Half{0x0001}), 0x1p-24F);
  EXPECT_EQ(round_to(DType::f16, 65519.0F), 65504.0F);
  EXPECT_EQ(round_to(DType::f16, 65520.0F), INFINITY);
  EXPECT_EQ(round_to(DType::f32, 0.1F), 0.1F);
}

TEST(Formats, APairHasItsFirstValueInTheLowHalf) { EXPECT_EQ(narrow_pair(1.0F, -2.5F), 0xc0203f80U); }

TEST(Float32, AProductIsRoundedBeforeItIsAddedTo) {
  const volatile float input = 1 + 0x1p-13F;
  const float x = input;
  EXPECT_EQ(x * x - 1, 0x1p-12F);  // A fused multiply-add would keep another 2^-26.
}

}  // namespace
}  // namespace tigon
