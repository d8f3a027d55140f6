// The recurrent form of the delta rule. The columns of a state are independent, so one team carries a column
// forward through a sequence, and another carries its gradient backward. Once those have produced v_new and
// its gradient, the rows are independent too, and a team takes each row through one chunk to compute the
// gradients of q, k and g.
#pragma once

#include "kernels/delta/head_fragment.h"

namespace tigon::delta {

// The inputs of one value head at one token.
struct TokenInputs {
  const float* q;
  const float* k;
  const float* v;
  float beta;
  float decay;

  TIGON_INLINE TokenInputs(const DeltaInputs& inputs, int64_t row, int head)
      : q(inputs.qkv.at<float>(row, int64_t{head / inputs.shape.group()} * inputs.shape.head_k_dim)),
        k(q + inputs.shape.key_width()),
        v(inputs.qkv.at<float>(row, 2 * inputs.shape.key_width() + head * inputs.shape.head_v_dim)),
        beta(*inputs.gates.at<float>(row, head)),
        decay(expf(*inputs.gates.at<float>(row, inputs.shape.value_heads + head))) {}
};

// One column of one head's state in one sequence.
struct StateColumn {
  int64_t seq;
  int start;
  int end;
  int col_in_values;
  int head;
  int col_in_head;

  TIGON_INLINE StateColumn(const DeltaInputs& inputs, int64_t item)
      : seq(item / inputs.shape.value_width()),
        start(inputs.chunks.cu_seqlens[seq]),
        end(inputs.chunks.cu_seqlens[seq + 1]),
        col_in_values(static_cast<int>(item % inputs.shape.value_width())),
        head(col_in_values / inputs.shape.head_v_dim),
        col_in_head(col_in_values % inputs.shape.head_v_dim) {}

  TIGON_INLINE bool follows_boundary(int row) const { return row > start && (row - start) % kChunkRows == 0; }

  // Calls body(own, stored) on the column's values and on those in states[state_index], which is [any, H, K,
  // V].
  template <class Fragment, class Values, class Body>
  TIGON_INLINE void zip(const Fragment& fragment, Values& values, const DeltaShape& shape, float* states,
                        int64_t state_index, const Body& body) const {
    float* top =
        states + (state_index * shape.value_heads + head) * shape.head_k_dim * shape.head_v_dim + col_in_head;
    fragment.for_each(
        [&](int slot, int index) { body(values[slot], top[int64_t{index} * shape.head_v_dim]); });
  }

  template <class Fragment, class Values>
  TIGON_INLINE void save(const Fragment& fragment, Values& values, const DeltaShape& shape, float* states,
                         int64_t state_index) const {
    zip(fragment, values, shape, states, state_index, [](float own, float& stored) { stored = own; });
  }

  template <bool kBackward, class Fragment, class Values>
  TIGON_INLINE void cross_boundary(const Fragment& fragment, Values& values, const DeltaInputs& inputs,
                                   int row) const {
    inputs.forks.cross<kBackward>(static_cast<int>(seq), start, row, [&](int slot, const auto& body) {
      zip(fragment, values, inputs.shape, inputs.forks.states, slot, body);
    });
  }
};

// Runs the recurrence for one column, and writes whichever outputs are present.
struct RecurrentColumn {
  DeltaInputs inputs;
  Matrix o;
  Matrix v_new;
  float* boundary_states = nullptr;
  float* final_states = nullptr;

  template <class Team>
  TIGON_INLINE void operator()(Team team, int64_t item) const {
    const StateColumn column(inputs, item);
    const HeadFragment<GenericConfig, Team> fragment(inputs.shape.head_k_dim);
    typename HeadFragment<GenericConfig, Team>::Values state{};
    for (int row = column.start; row < column.end; ++row) {
      if (column.follows_boundary(row)) column.cross_boundary<false>(fragment, state, inputs, row);
      if (boundary_states != nullptr && column.follows_boundary(row))
        column.save(fragment, state, inputs.shape, boundary_states, boundary_before(row));
      const TokenInputs token(inputs, row, column.head);
      const float kv_mem = fragment.sum([&](int slot, int index) { return state[slot] * token.k[index]; });
      const float v_new_value = token.v[column.col_in_head] - token.decay * kv_mem;
      const float update = token.beta * v_new_value;
      fragment.for_each(
          [&](int slot, int index) { state[slot] = token.decay * state[slot] + update * token.k[index]; });
      if (v_new.present() && team.lane() == 0) *v_new.at<float>(row, column.col_in_values) = v_new_value;
      if (!o.present()) continue;
      const float out = fragment.sum([&](int slot, int index) { return state[slot] * token.q[index]; });
      if (team.lane() == 0) set_element(o, row, column.col_in_values, out);
    }
    if (final_states != nullptr) column.save(fragment, state, inputs.shape, final_states, column.seq);
  }
};

// Computes the gradient of v, which equals that of v_new, and the states' gradients at the chunk boundaries.
struct RecurrentColumnBackward {
  DeltaRuleBackward op;

  template <class Team>
  TIGON_INLINE void operator()(Team team, int64_t item) const {
    const DeltaShape& shape = op.inputs.shape;
    const StateColumn column(op.inputs, item);
    const HeadFragment<GenericConfig, Team> fragment(shape.head_k_dim);
    typename HeadFragment<GenericConfig, Team>::Values grad{};
    for (int row = column.end - 1; row >= column.start; --row) {
      const TokenInputs token(op.inputs, row, column.head);
      const float grad_o = *op.grad_o.at<float>(row, column.col_in_values);
      fragment.for_each([&](int slot, int index) { grad[slot] += grad_o * token.q[index]; });
      const float grad_v =
          token.beta * fragment.sum([&](int slot, int index) { return grad[slot] * token.k[index]; });
      fragment.for_each(
          [&](int slot, int index) { grad[slot] = token.decay * (grad[slot] - grad_v * token.k[index]); });
      if (team.lane() == 0)
        *op.grad_qkv.at<float>(row, 2 * shape.key_width() + column.col_in_values) = grad_v;
      if (!column.follows_boundary(row)) continue;
      column.cross_boundary<true>(fragment, grad, op.inputs, row);
      column.save(fragment, grad, shape, op.grad_states.at<float>(0, 0), boundary_before(row));
    }
  }
};

// Computes the gradients of q, k and the gates for one key head of one chunk. Only lane 0 accumulates into
// memory, so the order of the additions is fixed.
struct ChunkRowGradients {
  DeltaRuleBackward op;

  template <class Team>
  TIGON_INLINE void operator()(Team team, int64_t item) const {
    const DeltaShape& shape = op.inputs.shape;
    const Chunk chunk = op.inputs.chunks.table[item / shape.key_heads];
    if (chunk.rows() == 0) return;
    const int key_head = static_cast<int>(item % shape.key_heads);
    const HeadFragment<GenericConfig, Team> fragment(shape.head_v_dim);
    for (int head = key_head * shape.group(); head < (key_head + 1) * shape.group(); ++head) {
      for (int row = chunk.first_row; row < chunk.first_row + chunk.rows(); ++row) {
        const float* v_new = head_ptr(op.v_new, row, head);
        const float* grad_v_new = grad_v(row, head);
        const float grad_log_beta =
            fragment.sum([&](int, int index) { return v_new[index] * grad_v_new[index]; });
        if (team.lane() == 0) *op.grad_gates.at<float>(row, head) = grad_log_beta;
      }
      for (int key = 0; key < shape.head_k_dim; ++key) {
        recompute_row<Team>(chunk, head, key);
        backward_row<Team>(chunk, head, key);
      }
    }
  }

 private:
  TIGON_INLINE float* head_ptr(const Matrix& matrix, int64_t row, int64_t head) const {
    return matrix.at<float>(row, head * op.inputs.shape.head_v_dim);
  }
  TIGON_INLINE const float* grad_v(int row, int head) const {
    return head_ptr(op.grad_qkv, row, head) + int64_t{2} * op.inputs.shape.key_width();
  }

  // Recomputes row `key` of the state, and saves its value after each token's decay.
  template <class Team>
  TIGON_INLINE void recompute_row(const Chunk& chunk, int head, int key) const {
    const DeltaShape& shape = op.inputs.shape;
    const HeadFragment<GenericConfig, Team> fragment(shape.head_v_dim);
    typename HeadFragment<GenericConfig, Team>::Values state{};
    if (!chunk.starts_sequence())
      fragment.load(state, op.states, boundary_before(chunk.first_row) * shape.value_heads + head,
                    key * shape.head_v_dim);
    for (int row = chunk.first_row; row < chunk.first_row + chunk.rows(); ++row) {
      const TokenInputs token(op.inputs, row, head);
      const float* v_new = head_ptr(op.v_new, row, head);
      float* decayed = head_ptr(op.decayed_states, row, head / shape.group());
      const float beta_k = token.beta * token.k[key];
      fragment.for_each([&](int slot, int index) {
        decayed[index] = token.decay * state[slot];
        state[slot] = token.decay * state[slot] + beta_k * v_new[index];
      });
    }
  }

  template <class Team>
  TIGON_INLINE void backward_row(const Chunk& chunk, int head, int key) const {
    const DeltaShape& shape = op.inputs.shape;
    const HeadFragment<GenericConfig, Team> fragment(shape.head_v_dim);
    const int end = chunk.first_row + chunk.rows();
    const int key_head = head / shape.group();
    typename HeadFragment<GenericConfig, Team>::Values grad{};
    if (!chunk.ends_sequence())
      fragment.load(grad, op.grad_states, boundary_before(end) * shape.value_heads + head,
                    key * shape.head_v_dim);
    for (int row = end - 1; row >= chunk.first_row; --row) {
      const TokenInputs token(op.inputs, row, head);
      const float* v_new = head_ptr(op.v_new, row, head);
      const float* grad_v_new = grad_v(row, head);
      const float* grad_o = head_ptr(op.grad_o, row, head);
      const float* decayed = head_ptr(op.decayed_states, row, key_head);
      const float q = token.q[key];
      const float k = token.k[key];
      const float grad_q = fragment.sum(
          [&](int, int index) { return (decayed[index] + token.beta * k * v_new[index]) * grad_o[index]; });
      const float grad_k = fragment.sum([&](int slot, int index) {
        grad[slot] += q * grad_o[index];
        return token.beta * grad[slot] * v_new[index] - decayed[index] * grad_v_new[index];
      });
      const float grad_g = fragment.sum([&](int slot, int index) {
        const float grad_decayed = grad[slot] - k * grad_v_new[index];
        grad[slot] = token.decay * grad_decayed;
        return grad_decayed * decayed[index];
      });
      if (Team::lane() != 0) continue;
      float* grad_qk = op.grad_qkv.at<float>(row, key_head * shape.head_k_dim + key);
      add(grad_qk[0], grad_q, head % shape.group() == 0);
      add(grad_qk[shape.key_width()], grad_k, head % shape.group() == 0);
      add(*op.grad_gates.at<float>(row, shape.value_heads + head), grad_g, key == 0);
    }
  }

  static TIGON_INLINE void add(float& sum, float term, bool is_first) { sum = is_first ? term : sum + term; }
};

// Each thread takes one column, so that adjacent threads read adjacent elements of the state.
struct DecodeColumn {
  DeltaStep op;

  TIGON_INLINE void operator()(int64_t row, int64_t col) const {
    const DeltaShape& shape = op.inputs.shape;
    const int64_t dim = shape.head_v_dim;
    const TokenInputs token(op.inputs, row, static_cast<int>(col / dim));
    float* state = op.states + (row * shape.value_heads + col / dim) * shape.head_k_dim * dim + col % dim;
    float kv_mem = 0.0F;
    for (int key = 0; key < shape.head_k_dim; ++key) kv_mem += state[key * dim] * token.k[key];
    const float update = token.beta * (token.v[col % dim] - token.decay * kv_mem);
    float out = 0.0F;
    for (int key = 0; key < shape.head_k_dim; ++key) {
      const float value = token.decay * state[key * dim] + update * token.k[key];
      state[key * dim] = value;
      out += value * token.q[key];
    }
    set_element(op.o, row, col, out);
  }
};

}  // namespace tigon::delta
