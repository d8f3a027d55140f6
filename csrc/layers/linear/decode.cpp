#include "layers/linear/decode.h"

#include <algorithm>

#include "kernels/decode_gemm/decode_gemm.h"

namespace tigon {
namespace {

#ifdef TIGON_WITH_CUDA
// torch's GEMMs make better use of the memory, so the portable kernel wins only by the launches and passes
// that it saves. A quantised weight is worth reading a few times, since dequantising it moves several times
// its bytes.
bool is_faster(const DecodeGemm& op, const std::vector<Segment>& segments) {
  constexpr int64_t kMaxRowsWithoutAdapters = 4;
  constexpr int64_t kMaxQuantizedReads = 3;
  if (std::ranges::any_of(segments, [](const Segment& segment) { return segment.bits < 16; }))
    return op.x.rows <= kMaxQuantizedReads * kMaxDecodeRows;
  if (std::ranges::any_of(segments, [](const Segment& segment) { return segment.adapter.rank > 0; }))
    return op.x.rows <= kMaxDecodeRows;
  const bool fuses = segments.size() > 1 || op.norm_weight.present() || op.residual.present();
  return fuses && op.x.rows <= kMaxRowsWithoutAdapters;
}

Matrix row_range(const Matrix& matrix, int64_t first) {
  if (!matrix.present()) return {};
  return matrix.block(first, 0, smaller<int64_t>(kMaxDecodeRows, matrix.rows - first), matrix.cols);
}

// Hopper's kernel fuses no norm, so `norm` runs before it.
void run_on_sm90(const Call& call, DecodeGemm op, const Array& x, const Norm* norm) {
  const Array normalized = norm != nullptr ? call.empty(x.rows, x.cols, x.dtype) : x;
  if (norm != nullptr) norm->forward(x, {}, op.eps, {}, normalized);
  const auto workspace = call.empty<float>({sm90_workspace_size(op)});
  op.x = normalized;
  op.norm_weight = {};
  op.workspace = workspace.data;
  run_sm90(op, *call.gpu());
}

Array run_if_faster(const Call& call, const LinearParameters& parameters, DecodeGemm op, const Array& x,
                    const Norm* norm) {
  if (!parameters.recipe.empty() || op.x.rows > kMaxSm90DecodeRows) return {};
  SegmentList list = parameters.segments;
  list.dequantizes = false;
  std::vector<Segment> segments = list.read_concatenated(call, op.x.cols, DType::bf16);
  const auto has_dropout = [](const Segment& segment) { return segment.adapter.dropout > 0; };
  if (segments.size() > kMaxDecodeSegments || std::ranges::any_of(segments, has_dropout)) return {};
  int64_t width = 0;
  for (const Segment& segment : segments) {
    const Adapter& adapter = segment.adapter;
    op.segments[op.segment_count++] = {segment.weight, segment.bits, segment.bias,
                                       adapter.a,      adapter.b,    adapter.scale};
    width += segment.width;
  }
  const bool uses_sm90 = supports_sm90(op, *call.gpu());
  if (!uses_sm90 && !is_faster(op, segments)) return {};
  for (int i = 0; i < op.segment_count; ++i) {
    Adapter& adapter = segments[i].adapter;
    op.segments[i].lora_a = adapter.a = call.cast(adapter.a, DType::bf16);
    op.segments[i].lora_b = adapter.b = call.cast(adapter.b, DType::bf16);
  }
  if (!is_supported(op)) return {};
  call.require(!op.residual.present() || (op.residual.rows == op.x.rows && op.residual.cols == width),
               "residual is ", op.residual.rows, " x ", op.residual.cols, ", but needs ", op.x.rows,
               " rows of ", width, " elements");

  Array out = call.empty(op.x.rows, op.swiglu ? width / 2 : width,
                         op.residual.present() ? op.residual.dtype : DType::bf16);
  if (uses_sm90) {
    op.out = out;
    run_on_sm90(call, op, x, norm);
    return out;
  }
  for (int64_t first = 0; first < out.rows; first += kMaxDecodeRows) {
    DecodeGemm part = op;
    part.x = row_range(op.x, first);
    part.residual = row_range(op.residual, first);
    part.out = row_range(out, first);
    const auto workspace = call.empty<float>({workspace_size(part)});
    part.workspace = workspace.data;
    run(part, *call.gpu());
  }
  return out;
}
#else
Array run_if_faster(const Call&, const LinearParameters&, const DecodeGemm&, const Array&, const Norm*) {
  return {};
}
#endif

}  // namespace

Array decode_linear(const LayerCall& layer, const LinearParameters& parameters, const Array& x,
                    const Array& residual, const Saved& saved) {
  return may_decode(layer, saved)
             ? run_if_faster(layer.call, parameters, {.x = x, .residual = residual}, x, nullptr)
             : Array{};
}

Array decode_norm_linear(const Call& call, const LinearParameters& parameters, const Array& x,
                         const Norm& norm, double eps, bool swiglu) {
  if (!norm.only_scales()) return {};
  return run_if_faster(call, parameters,
                       {.x = x,
                        .norm_weight = norm.weight(),
                        .norm_is_from_one = norm.offset() != 0,
                        .eps = static_cast<float>(eps),
                        .swiglu = swiglu},
                       x, &norm);
}

}  // namespace tigon
