// The convolution and its SiLU, and then unit length for queries and keys. A warp takes one head through one chunk.
// The grid is (heads / WARPS, chunks).
//
// Only a sequence's first chunk reads its state. That chunk's warp also writes the new state, so one slot can be both.
#pragma once
#include "recurrent/delta_net.cuh"

template <typename Config>
struct CausalConv : DeltaNet<Config> {
  using Base = DeltaNet<Config>;
  using Base::KEY_HEADS, Base::VALUE_HEADS, Base::KEY_DIM, Base::VALUE_DIM, Base::TOKENS, Base::TAPS, Base::WARPS,
      Base::LENGTH_EPSILON;
  using typename Base::QkvRow, typename Base::QkvzRow, typename Base::Chunk;

  static constexpr int KEPT = TAPS - 1;  // rows of state
  static constexpr int AHEAD = 8;        // tokens whose loads are in flight together
  static_assert(KEPT <= TOKENS && KEY_DIM <= 128 && VALUE_DIM <= 128);

  // A lane's four columns of a row.
  struct alignas(8) Quad {
    Pair pairs[2] = {};

    INLINE float operator[](int i) const { return i % 2 ? to_floats(pairs[i / 2]).y : to_floats(pairs[i / 2]).x; }
  };

  static INLINE void run(const QkvzRow* qkvz, QkvRow (*pool)[KEPT], const int* positions, const int* query_starts,
                         const int (*state_slots)[2], const Scalar (*weights)[TAPS], QkvRow* out, int sequences) {
    start_next_kernel();
    const Chunk chunk = Chunk::of_block({positions, query_starts, state_slots}, sequences);
    const int head = blockIdx.x * WARPS + threadIdx.x / 32, value_head = head - 2 * KEY_HEADS;
    if (chunk.count() <= 0 || value_head >= VALUE_HEADS) return leave_unused();

    const bool is_value = value_head >= 0, inside = 4 * (threadIdx.x % 32) < (is_value ? VALUE_DIM : KEY_DIM);
    const int first_column = is_value ? 2 * KEY_HEADS * KEY_DIM + value_head * VALUE_DIM : head * KEY_DIM;
    const int quad = first_column / 4 + (inside ? threadIdx.x % 32 : 0);
    const auto load = [&](const QkvRow& row) { return inside ? reinterpret_cast<const Quad*>(&row)[quad] : Quad(); };
    const auto store = [&](QkvRow& row, Quad values) {
      if (inside) reinterpret_cast<Quad*>(&row)[quad] = values;
    };
    const auto input = [&](int token) {  // by its place among the sequence's new ones
      if (token >= 0) return load(qkvz[chunk.first_token + token]);
      return chunk.is_new ? Quad() : load(pool[chunk.source][KEPT + token]);
    };
    float taps[4][TAPS];
    UNROLL for (int i = 0; i < 4 * TAPS; ++i) taps[i / TAPS][i % TAPS] = to_floats(weights[4 * quad][i]).x;
    wait_for_earlier_kernels();

    Quad rows[KEPT + AHEAD], last[KEPT];
    UNROLL for (int i = 0; i < KEPT; ++i) {
      rows[AHEAD + i] = input(chunk.offset - KEPT + i);
      if (chunk.offset == 0) last[i] = input(chunk.tokens - KEPT + i);
    }
    _Pragma("unroll 1") for (int first = 0; first < chunk.count(); first += AHEAD) {
      UNROLL for (int i = 0; i < KEPT; ++i) rows[i] = rows[AHEAD + i];
      UNROLL for (int i = 0; i < AHEAD; ++i)
        if (first + i < chunk.count()) rows[KEPT + i] = load(qkvz[chunk.start() + first + i]);
      UNROLL for (int i = 0; i < AHEAD; ++i) {
        if (first + i >= chunk.count()) break;
        float x[4] = {}, squares = 0;
        UNROLL for (int column = 0; column < 4; ++column) {
          UNROLL for (int tap = 0; tap < TAPS; ++tap) x[column] += taps[column][tap] * rows[i + tap][column];
          x[column] *= sigmoid(x[column]);
          squares += x[column] * x[column];
        }
        const float scale = is_value ? 1 : rsqrtf(lane_sum(squares) + LENGTH_EPSILON);
        store(out[chunk.start() + first + i],
              {to_pair(x[0] * scale, x[1] * scale), to_pair(x[2] * scale, x[3] * scale)});
      }
    }
    if (chunk.offset == 0)
      UNROLL for (int i = 0; i < KEPT; ++i) store(pool[chunk.target][i], last[i]);
  }
};
