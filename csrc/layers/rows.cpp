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
    return {gather(layer.call, in.x, layer.batch.row_of_token), in.residual};
  }

  Activations backward(LayerCall& layer, Activations grad, Saved& /*saved*/,
                       Sinks& /*sinks*/) const override {
    const Call& call = layer.call;
    const auto rows = call.values<int32_t>(layer.batch.sorted_rows, "sorted_rows", grad.x.rows);
    const auto order = call.values<int64_t>(layer.batch.order, "order", grad.x.rows);
    const Array sums = call.empty(layer.batch.first_tokens.value().numel(), grad.x.cols, grad.x.dtype);
    fill_zero(sums.tensor());
    call.launch(ScatterRows{.rows = grad.x, .sorted_index = rows.data, .order = order.data, .table = sums});
    return {sums, grad.residual};
  }
};

class FirstTokens : public Block {
 public:
  Activations forward(LayerCall& layer, Activations in, Saved& /*saved*/) const override {
    return {gather(layer.call, in.x, layer.batch.first_tokens), in.residual};
  }

  Activations backward(LayerCall& layer, Activations grad, Saved& /*saved*/,
                       Sinks& /*sinks*/) const override {
    return {gather(layer.call, grad.x, layer.batch.inverse_first_tokens), grad.residual};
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

std::unique_ptr<Block> make_expand_rows() { return std::make_unique<ExpandRows>(); }
std::unique_ptr<Block> make_first_tokens() { return std::make_unique<FirstTokens>(); }
std::unique_ptr<Block> make_select_rows() { return std::make_unique<SelectRows>(); }

}  // namespace tigon
