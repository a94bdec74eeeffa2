// What the kernels of a Gated DeltaNet layer share. `lmkiln.compiler.ir.ops.recurrent` defines the maths.
//
//   x ---> GEMM ---> ba ----+--> delta_solve --> delta_scan --+   for sequences that bring several tokens
//                           |                                 +--> out
//   qkvz -> causal_conv ----+--> delta_decode ----------------+   for those that bring one
#pragma once
#include "common/common.cuh"

template <typename Config>
struct DeltaNet : Config {
  using Config::KEY_HEADS, Config::VALUE_HEADS, Config::KEY_DIM, Config::VALUE_DIM, Config::EPSILON, Config::READ_SCALE;

  static constexpr int GROUP = VALUE_HEADS / KEY_HEADS;
  static constexpr int TOKENS = 32;  // in a chunk: one for each lane

  template <int COLUMNS>
  struct alignas(16) Head {
    Scalar scalars[COLUMNS];
  };
  using KeyHead = Head<KEY_DIM>;
  using ValueHead = Head<VALUE_DIM>;

  // A token's heads. After the convolution, its queries and keys have unit length.
  struct QkvRow {
    KeyHead q[KEY_HEADS], k[KEY_HEADS];
    ValueHead v[VALUE_HEADS];
  };

  struct QkvzRow : QkvRow {
    ValueHead z[VALUE_HEADS];
  };

  struct BaRow {
    Scalar b[VALUE_HEADS], a[VALUE_HEADS];
  };

  struct State {
    float matrices[VALUE_HEADS][KEY_DIM][VALUE_DIM];
  };

  // One token's row of its chunk's two lower-triangular matrices, for one value head. Its size keeps `load_matrices`
  // from meeting a bank twice.
  struct alignas(16) Solved {
    Scalar inverse[TOKENS];  // takes the chunk's residuals to what this token writes
    Scalar scores[TOKENS];   // q . k of each token up to this one, decayed from there to here
    float elapsed;           // the log of the decay from the chunk's start
  };

  // A head in shared memory, padded likewise.
  template <typename AnyHead>
  struct Padded : AnyHead {
    Vector padding;
  };

  struct Step {
    const int *positions, *query_starts;
    const int (*state_slots)[2];
  };

  // A sequence's part in the step. Padding has no tokens.
  struct Sequence {
    int first_token, tokens, source = 0, target = 0;
    bool is_new = false;  // then it reads zeros, whatever its source slot holds

    INLINE Sequence(const Step& step, int index)
        : first_token(step.query_starts[index]), tokens(step.query_starts[index + 1] - first_token) {
      if (tokens == 0) return;
      source = step.state_slots[index][0], target = step.state_slots[index][1];
      is_new = step.positions[first_token] == 0;
    }
  };

  // A block's chunk, in a grid whose y is tokens / TOKENS + sequences, which has blocks to spare.
  struct Chunk : Sequence {
    int offset;  // of its first token in the sequence's

    // The whole warp must call it.
    static INLINE Chunk of_block(const Step& step, int sequences) {
      const auto first_block = [&](int i) { return step.query_starts[i] / TOKENS + i; };
      const int index = find_sequence(sequences, blockIdx.y, first_block);
      return {Sequence(step, index), int(blockIdx.y - first_block(index)) * TOKENS};
    }

    INLINE int start() const { return this->first_token + offset; }
    INLINE int count() const { return min(this->tokens - offset, TOKENS); }
  };

  // How strongly a token writes to a head, and the log of the factor by which the head decays before that.
  struct Gates {
    float beta = 0, log_decay = 0;

    INLINE void load(const BaRow& row, int head, float log_rate, float step_bias) {
      const float step = to_floats(row.a[head]).x + step_bias;
      beta = sigmoid(to_floats(row.b[head]).x);
      log_decay = -__expf(log_rate) * (step > 20 ? step : log1pf(__expf(step)));
    }
  };

  // Starts copying one part of each of a chunk's rows. Those from `present` on become zeros.
  template <int THREADS, typename Destination, typename Source>
  static INLINE void copy_chunk(Destination (&rows)[TOKENS], int present, Source source_of_row) {
    constexpr int VECTORS = sizeof(source_of_row(0)) / 16;
    UNROLL for (int base = 0; base < TOKENS * VECTORS; base += THREADS)
      if (const unsigned i = base + threadIdx.x, row = i / VECTORS; TOKENS * VECTORS % THREADS == 0 || row < TOKENS)
        copy_async(reinterpret_cast<Vector*>(&rows[row]) + i % VECTORS,
                   reinterpret_cast<const Vector*>(&source_of_row(row)) + i % VECTORS, int(row) < present);
  }

  // A head's columns, as the pairs that each lane of a warp takes in turn.
  struct SpreadValues {
    static constexpr int PER_LANE = ceil_div(VALUE_DIM, 64);
    float2 pairs[PER_LANE] = {};

    template <typename Action>
    static INLINE void for_each(Action action) {
      UNROLL for (int i = 0; i < PER_LANE; ++i)
        if (const int column = 64 * i + 2 * (threadIdx.x % 32); column < VALUE_DIM) action(i, column);
    }

    INLINE SpreadValues(const ValueHead& head) {
      for_each([&](int i, int column) { pairs[i] = to_floats(reinterpret_cast<const Pair&>(head.scalars[column])); });
    }
  };

  // The layer's output from what a query read: its RMS norm, times SiLU of the gate z. The whole warp must call it.
  static INLINE void store_output(const float* read, const SpreadValues& gain, const SpreadValues& z, ValueHead& out) {
    float squares = 0;
    SpreadValues::for_each([&](int, int at) { squares += read[at] * read[at] + read[at + 1] * read[at + 1]; });
    const float scale = READ_SCALE * rsqrtf(lane_sum(squares) * (READ_SCALE * READ_SCALE / VALUE_DIM) + EPSILON);
    SpreadValues::for_each([&](int i, int at) {
      reinterpret_cast<Pair&>(out.scalars[at]) =
          to_pair(glu<Gate::SILU>(z.pairs[i].x, read[at] * scale * gain.pairs[i].x, 0),
                  glu<Gate::SILU>(z.pairs[i].y, read[at + 1] * scale * gain.pairs[i].y, 0));
    });
  }
};
