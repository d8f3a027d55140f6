// The operators that gather and scatter rows by index. kernels/gather/gather.h has the definitions.
#include "kernels/gather/gather.h"

#include "layers/call.h"

namespace tigon {
namespace {

Tensor gather_rows(const Tensor& source_in, const Tensor& index_in, const OptionalTensor& weights_in,
                   const OptionalTensor& base_in, ScalarType dtype) {
  const Call call("gather_rows", source_in);
  call.require(index_in.dim() == 1 || index_in.dim() == 2, "index has ", index_in.dim(),
               " dimensions, but must be [rows] or [rows, fan_in]");
  const Array source = call.input(source_in, "source");
  const auto index = call.values<int32_t>(index_in, "index");
  const auto weights = call.values<float>(weights_in, "weights", index.size);
  const Array base = call.input(base_in, "base", index_in.size(0), source.cols);
  const Array out = call.empty(index_in.size(0), source.cols, call.dtype(dtype, "dtype"));
  call.launch(GatherRows{.source = source,
                         .index = index.data,
                         .fan_in = index_in.dim() == 2 ? index_in.size(1) : 1,
                         .weights = weights.data,
                         .base = base,
                         .out = out});
  return call.result(out);
}

void scatter_rows(const Tensor& rows_in, const Tensor& sorted_index, const Tensor& order_in,
                  const OptionalTensor& weights_in, const Tensor& table_in, bool accumulate) {
  const Call call("scatter_rows", rows_in);
  const Array rows = call.input(rows_in, "rows");
  const Array table = call.output(table_in, "table", kAnySize, rows.cols);
  const auto index = call.values<int32_t>(sorted_index, "sorted_index");
  const auto order = call.values<int64_t>(order_in, "order", index.size);
  const auto weights = call.values<float>(weights_in, "weights", index.size);
  const int64_t fan_in = rows.rows == 0 ? 0 : index.size / rows.rows;
  call.require(fan_in * rows.rows == index.size, "sorted_index has ", index.size,
               " entries, which is no multiple of the ", rows.rows, " rows");
  if (!accumulate) fill_zero(table_in);
  call.launch(ScatterRows{.rows = rows,
                          .sorted_index = index.data,
                          .order = order.data,
                          .fan_in = fan_in,
                          .weights = weights.data,
                          .table = table});
}

}  // namespace

STABLE_TORCH_LIBRARY_FRAGMENT(tigon, library) {
  define<gather_rows>(
      library,
      "gather_rows(Tensor source, Tensor index, Tensor? weights, Tensor? base, ScalarType dtype) -> Tensor");
  define<scatter_rows>(library,
                       "scatter_rows(Tensor rows, Tensor sorted_index, Tensor order, Tensor? weights, "
                       "Tensor(a!) table, bool accumulate) -> ()");
}

}  // namespace tigon
