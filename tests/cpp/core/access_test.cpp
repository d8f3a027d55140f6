#include "core/access.h"

#include "support.h"

namespace tigon {
namespace {

std::string access_for(std::initializer_list<Matrix> operands) {
  std::string name;
  with_access(operands, [&]<class A>(A /*access*/) {
    name = std::is_same_v<A, TunedAccess> ? "tuned" : A::width == 8 ? "aligned" : "ragged";
  });
  return name;
}

TEST(Matrix, ABlockKeepsItsParentsStride) {
  const TestMatrix matrix(Rows{{1, 2, 3}, {4, 5, 6}, {7, 8, 9}}, DType::f16, 2);
  const Matrix block = matrix->block(1, 1, 2, 2);
  EXPECT_EQ(element(block, 0, 0), 5);
  EXPECT_EQ(element(block, 1, 1), 9);
}

TEST(Matrix, AStrideOfZeroRepeatsARow) {
  const TestMatrix row(Rows{{1, 2}});
  EXPECT_EQ(element({row->data, DType::f32, 9, 2, 0}, 8, 1), 2);
}

TEST(WithAccess, TakesTheFastestThatSuitsEveryOperand) {
  const TestMatrix bf16(2, 16, DType::bf16);
  EXPECT_EQ(access_for({bf16, Matrix{}}), "tuned");
  EXPECT_EQ(access_for({bf16, bf16->block(1, 8, 1, 8)}), "tuned");
  EXPECT_EQ(access_for({bf16, TestMatrix(2, 16)}), "aligned");
  EXPECT_EQ(access_for({bf16, bf16->block(0, 0, 2, 12)}), "ragged");
  EXPECT_EQ(access_for({bf16, bf16->block(0, 4, 2, 8)}), "ragged");
  EXPECT_EQ(access_for({bf16, TestMatrix(2, 16, DType::bf16, 4)}), "ragged");
}

TEST(Access, PacksAgreeWithSingleElements) {
  for (const DType dtype : {DType::f32, DType::bf16, DType::f16}) {
    SCOPED_TRACE(name_of(dtype));
    const TestMatrix matrix(2, 16, dtype);
    const Floats<8> pack{{0.1F, -0.2F, 0.3F, 4, 5, 6, 7, 1000.3F}};
    AlignedAccess::store(matrix, 1, 8, pack);
    const Floats<8> loaded = AlignedAccess::load(matrix, 1, 8);
    for (int i = 0; i < 8; ++i) {
      EXPECT_EQ(element(matrix, 1, 8 + i), round_to(dtype, pack[i]));
      EXPECT_EQ(loaded[i], round_to(dtype, pack[i]));
    }
    EXPECT_TRUE(std::isnan(element(matrix, 1, 7)));
  }
}

}  // namespace
}  // namespace tigon
