// The recurrence, token by token. A state's columns never meet, so a team carries one through a sample, and
// another its gradient back. Once those have given w and its gradient, the rows never meet either, and a team
// takes each of them through one chunk for the gradients of q, k and g.
#pragma once

#include "kernels/delta/share.h"

namespace tigon::delta {

// What one value head reads at one token.
struct Token {
  const float* q;
  const float* k;
  const float* v;
  float beta;
  float decay;

  TIGON_INLINE Token(const DeltaInputs& inputs, int64_t row, int head)
      : q(inputs.mixed.at<float>(row, int64_t{head / inputs.shape.group()} * inputs.shape.key_size)),
        k(q + inputs.shape.key_width()),
        v(inputs.mixed.at<float>(row, 2 * inputs.shape.key_width() + head * inputs.shape.value_size)),
        beta(*inputs.gates.at<float>(row, head)),
        decay(expf(*inputs.gates.at<float>(row, inputs.shape.heads + head))) {}
};

// One column of one head's state in one sample.
struct Column {
  int64_t sample;
  int start;
  int end;
  int among_all;
  int head;
  int within;

  TIGON_INLINE Column(const DeltaInputs& inputs, int64_t item)
      : sample(item / inputs.shape.value_width()),
        start(inputs.chunks.cu_seqlens[sample]),
        end(inputs.chunks.cu_seqlens[sample + 1]),
        among_all(static_cast<int>(item % inputs.shape.value_width())),
        head(among_all / inputs.shape.value_size),
        within(among_all % inputs.shape.value_size) {}

  TIGON_INLINE bool follows_seam(int row) const { return row > start && (row - start) % kChunkRows == 0; }

  // Writes it to states[number], of [any, H, K, V].
  template <class Own, class Values>
  TIGON_INLINE void save(const Own& own, const Values& values, const DeltaShape& shape, float* states,
                         int64_t number) const {
    float* top = states + (number * shape.heads + head) * shape.key_size * shape.value_size + within;
    own.each([&](int slot, int index) { top[int64_t{index} * shape.value_size] = values[slot]; });
  }
};

// Gives whichever of its results are present.
struct CarryColumn {
  DeltaInputs inputs;
  Matrix o;
  Matrix errors;
  float* seams = nullptr;
  float* finals = nullptr;

  template <class Team>
  TIGON_INLINE void operator()(Team team, int64_t item) const {
    const Column column(inputs, item);
    const Share<AnyHeads, Team> own(inputs.shape.key_size);
    typename Share<AnyHeads, Team>::Values state{};
    for (int row = column.start; row < column.end; ++row) {
      if (seams != nullptr && column.follows_seam(row))
        column.save(own, state, inputs.shape, seams, seam_before(row));
      const Token token(inputs, row, column.head);
      const float recalled = own.sum([&](int slot, int index) { return state[slot] * token.k[index]; });
      const float error = token.v[column.within] - token.decay * recalled;
      const float update = token.beta * error;
      own.each(
          [&](int slot, int index) { state[slot] = token.decay * state[slot] + update * token.k[index]; });
      if (errors.present() && team.lane() == 0) *errors.at<float>(row, column.among_all) = error;
      if (!o.present()) continue;
      const float read = own.sum([&](int slot, int index) { return state[slot] * token.q[index]; });
      if (team.lane() == 0) set_element(o, row, column.among_all, read);
    }
    if (finals != nullptr) column.save(own, state, inputs.shape, finals, column.sample);
  }
};

// Gives the gradient of v, which is that of w, and the states' gradients at the seams.
struct CarryColumnBack {
  DeltaRuleBackward op;

  template <class Team>
  TIGON_INLINE void operator()(Team team, int64_t item) const {
    const DeltaShape& shape = op.inputs.shape;
    const Column column(op.inputs, item);
    const Share<AnyHeads, Team> own(shape.key_size);
    typename Share<AnyHeads, Team>::Values grad{};
    for (int row = column.end - 1; row >= column.start; --row) {
      const Token token(op.inputs, row, column.head);
      const float grad_o = *op.grad_o.at<float>(row, column.among_all);
      own.each([&](int slot, int index) { grad[slot] += grad_o * token.q[index]; });
      const float grad_v =
          token.beta * own.sum([&](int slot, int index) { return grad[slot] * token.k[index]; });
      own.each(
          [&](int slot, int index) { grad[slot] = token.decay * (grad[slot] - grad_v * token.k[index]); });
      if (team.lane() == 0) *op.grad_mixed.at<float>(row, 2 * shape.key_width() + column.among_all) = grad_v;
      if (column.follows_seam(row))
        column.save(own, grad, shape, op.grad_states.at<float>(0, 0), seam_before(row));
    }
  }
};

// One key head of one chunk. Only lane 0 touches the sums in memory, so their order is fixed.
struct ChunkRowGradients {
  DeltaRuleBackward op;

  template <class Team>
  TIGON_INLINE void operator()(Team team, int64_t item) const {
    const DeltaShape& shape = op.inputs.shape;
    const Chunk chunk = op.inputs.chunks.table[item / shape.key_heads];
    if (chunk.rows() == 0) return;
    const int key_head = static_cast<int>(item % shape.key_heads);
    const Share<AnyHeads, Team> own(shape.value_size);
    for (int head = key_head * shape.group(); head < (key_head + 1) * shape.group(); ++head) {
      for (int row = chunk.first; row < chunk.first + chunk.rows(); ++row) {
        const float* error = of_head(op.errors, row, head);
        const float* grad_error = grad_v(row, head);
        const float grad_log_beta = own.sum([&](int, int index) { return error[index] * grad_error[index]; });
        if (team.lane() == 0) *op.grad_gates.at<float>(row, head) = grad_log_beta;
      }
      for (int key = 0; key < shape.key_size; ++key) {
        replay<Team>(chunk, head, key);
        unwind<Team>(chunk, head, key);
      }
    }
  }

 private:
  TIGON_INLINE float* of_head(const Matrix& matrix, int64_t row, int64_t head) const {
    return matrix.at<float>(row, head * op.inputs.shape.value_size);
  }
  TIGON_INLINE const float* grad_v(int row, int head) const {
    return of_head(op.grad_mixed, row, head) + int64_t{2} * op.inputs.shape.key_width();
  }

  // Notes what row `key` of the state holds at each token, after its decay.
  template <class Team>
  TIGON_INLINE void replay(const Chunk& chunk, int head, int key) const {
    const DeltaShape& shape = op.inputs.shape;
    const Share<AnyHeads, Team> own(shape.value_size);
    typename Share<AnyHeads, Team>::Values state{};
    if (!chunk.opens())
      own.load(state, op.states, seam_before(chunk.first) * shape.heads + head, key * shape.value_size);
    for (int row = chunk.first; row < chunk.first + chunk.rows(); ++row) {
      const Token token(op.inputs, row, head);
      const float* error = of_head(op.errors, row, head);
      float* decayed = of_head(op.history, row, head / shape.group());
      const float written = token.beta * token.k[key];
      own.each([&](int slot, int index) {
        decayed[index] = token.decay * state[slot];
        state[slot] = token.decay * state[slot] + written * error[index];
      });
    }
  }

  template <class Team>
  TIGON_INLINE void unwind(const Chunk& chunk, int head, int key) const {
    const DeltaShape& shape = op.inputs.shape;
    const Share<AnyHeads, Team> own(shape.value_size);
    const int end = chunk.first + chunk.rows();
    const int key_head = head / shape.group();
    typename Share<AnyHeads, Team>::Values grad{};
    if (!chunk.closes())
      own.load(grad, op.grad_states, seam_before(end) * shape.heads + head, key * shape.value_size);
    for (int row = end - 1; row >= chunk.first; --row) {
      const Token token(op.inputs, row, head);
      const float* error = of_head(op.errors, row, head);
      const float* grad_error = grad_v(row, head);
      const float* grad_o = of_head(op.grad_o, row, head);
      const float* decayed = of_head(op.history, row, key_head);
      const float q = token.q[key];
      const float k = token.k[key];
      const float grad_q = own.sum(
          [&](int, int index) { return (decayed[index] + token.beta * k * error[index]) * grad_o[index]; });
      const float grad_k = own.sum([&](int slot, int index) {
        grad[slot] += q * grad_o[index];
        return token.beta * grad[slot] * error[index] - decayed[index] * grad_error[index];
      });
      const float grad_g = own.sum([&](int slot, int index) {
        const float grad_decayed = grad[slot] - k * grad_error[index];
        grad[slot] = token.decay * grad_decayed;
        return grad_decayed * decayed[index];
      });
      if (Team::lane() != 0) continue;
      float* place = op.grad_mixed.at<float>(row, key_head * shape.key_size + key);
      add(place[0], grad_q, head % shape.group() == 0);
      add(place[shape.key_width()], grad_k, head % shape.group() == 0);
      add(*op.grad_gates.at<float>(row, shape.heads + head), grad_g, key == 0);
    }
  }

  static TIGON_INLINE void add(float& sum, float term, bool is_first) { sum = is_first ? term : sum + term; }
};

// A thread takes a column, so that neighbours read neighbouring elements of the state.
struct StepColumn {
  DeltaStep op;

  TIGON_INLINE void operator()(int64_t row, int64_t col) const {
    const DeltaShape& shape = op.inputs.shape;
    const int64_t size = shape.value_size;
    const Token token(op.inputs, row, static_cast<int>(col / size));
    float* state = op.states + (row * shape.heads + col / size) * shape.key_size * size + col % size;
    float recalled = 0.0F;
    for (int key = 0; key < shape.key_size; ++key) recalled += state[key * size] * token.k[key];
    const float update = token.beta * (token.v[col % size] - token.decay * recalled);
    float read = 0.0F;
    for (int key = 0; key < shape.key_size; ++key) {
      const float value = token.decay * state[key * size] + update * token.k[key];
      state[key * size] = value;
      read += value * token.q[key];
    }
    set_element(op.o, row, col, read);
  }
};

}  // namespace tigon::delta
