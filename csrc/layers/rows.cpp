#include "layers/rows.h"

#include "kernels/gather/gather.h"

namespace tigon {
namespace {

Array gather(const Call& call, const Array& source, const OptionalTensor& index_in) {
  if (!source.owner) return {};
  const auto index = call.values<int32_t>(index_in, "an index of rows");
  Array out = call.empty(index.size, source.cols, source.dtype);
  call.launch(GatherRows{.source = source, .index = index.data, .out = out});
  return out;
}

class ExpandRows : public Block {
 public:
  Activations forward(LayerCall& layer, Activations in, Saved& /*saved*/) const override {
    return {copy_rows(layer.call, layer.batch.forest->forked_tokens, in.x), in.residual};
  }

  Activations backward(LayerCall& layer, Activations grad, Saved& /*saved*/,
                       Sinks& /*sinks*/) const override {
    const Array sums = layer.call.empty(layer.batch.forest->own_tokens.numel(), grad.x.cols, grad.x.dtype);
    sum_copies(layer.call, layer.batch.forest->forked_tokens, grad.x, sums);
    return {sums, grad.residual};
  }
};

class OwnTokens : public Block {
 public:
  Activations forward(LayerCall& layer, Activations in, Saved& /*saved*/) const override {
    return {gather(layer.call, in.x, layer.batch.forest->own_tokens), in.residual};
  }

  Activations backward(LayerCall& layer, Activations grad, Saved& /*saved*/,
                       Sinks& /*sinks*/) const override {
    return {gather(layer.call, grad.x, layer.batch.forest->inverse_own_tokens), grad.residual};
  }
};

class SelectRows : public Block {
 public:
  Activations forward(LayerCall& layer, Activations in, Saved& /*saved*/) const override {
    const OptionalTensor& index = layer.batch.rows;
    return {gather(layer.call, in.x, index), gather(layer.call, in.residual, index)};
  }

  Activations backward(LayerCall& layer, Activations grad, Saved& /*saved*/,
                       Sinks& /*sinks*/) const override {
    const OptionalTensor& index = layer.batch.inverse_rows;
    return {gather(layer.call, grad.x, index), gather(layer.call, grad.residual, index)};
  }
};

}  // namespace

Array copy_rows(const Call& call, const RowCopies& index, const Array& rows) {
  return gather(call, rows, index.rows);
}

void sum_copies(const Call& call, const RowCopies& index, const Array& copies, const Array& sums) {
  const auto rows = call.values<int32_t>(index.sorted_rows, "sorted_rows", copies.rows);
  const auto order = call.values<int64_t>(index.order, "order", copies.rows);
  fill_zero(sums.tensor());
  call.launch(ScatterRows{.rows = copies, .sorted_index = rows.data, .order = order.data, .table = sums});
}

std::unique_ptr<Block> make_expand_rows() { return std::make_unique<ExpandRows>(); }
std::unique_ptr<Block> make_own_tokens() { return std::make_unique<OwnTokens>(); }
std::unique_ptr<Block> make_select_rows() { return std::make_unique<SelectRows>(); }

}  // namespace tigon
