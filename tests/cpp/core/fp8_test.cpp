#include "core/fp8.h"

#include "support.h"

namespace tigon {
namespace {

template <Fp8 kFormat>
void expect_rounding_to_nearest_even(uint32_t largest_byte, float largest) {
  EXPECT_EQ(decode(largest_byte, kFormat), largest);
  EXPECT_EQ(encode<kFormat>(INFINITY), largest_byte);
  for (uint32_t byte = 0; byte < largest_byte; ++byte) {
    const float middle = (decode(byte, kFormat) + decode(byte + 1, kFormat)) / 2;
    ASSERT_EQ(encode<kFormat>(decode(byte, kFormat)), byte);
    ASSERT_EQ(encode<kFormat>(std::nextafter(middle, 0.0F)), byte);
    ASSERT_EQ(encode<kFormat>(middle), byte + byte % 2);
    ASSERT_EQ(encode<kFormat>(-middle), 0x80U + byte + byte % 2);
    ASSERT_EQ(encode<kFormat>(std::nextafter(middle, INFINITY)), byte + 1);
  }
}

TEST(Fp8, RoundsToNearestWithTiesToEvenAndSaturates) {
  expect_rounding_to_nearest_even<Fp8::e4m3>(0x7e, 448.0F);
  expect_rounding_to_nearest_even<Fp8::e5m2>(0x7b, 57344.0F);
}

TEST(Fp8, AScaleIsTheSmallestPowerOfTwoThatFitsTheAmax) {
  EXPECT_EQ(scale_of(448.0F), 1.0F);
  EXPECT_EQ(scale_of(std::nextafter(448.0F, INFINITY)), 2.0F);
  EXPECT_EQ(scale_of(224.0F), 0.5F);
  EXPECT_EQ(scale_of(57344.0F, Fp8::e5m2), 1.0F);
  EXPECT_EQ(scale_of(0.0F), 0x1p-100F);
  EXPECT_EQ(scale_of(0x1.fep127F), 0x1p120F);
  EXPECT_TRUE(std::isnan(scale_of(magnitude_for_amax(-NAN))));
  EXPECT_TRUE(std::isnan(scale_of(magnitude_for_amax(-INFINITY))));
}

}  // namespace
}  // namespace tigon
