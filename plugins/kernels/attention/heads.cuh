// The layout of a row of QKV, and what happens to Q and K before attention: RMS norm, rotary embedding, Hadamard mix.
#pragma once
#include "common/common.cuh"

template <typename Config>
struct Heads : Config {
  using Config::HEADS, Config::KV_HEADS, Config::HEAD_DIM, Config::ROTARY_COLUMNS, Config::ROTARY_SCALE,
      Config::NORMALISED, Config::EPSILON, Config::KV_BITS, Config::MIX_RUN, Config::MIX_SCALE, Config::GATED,
      Config::VALUE_NORM, Config::QKV_HEADS, Config::FIRST_QUERY, Config::FIRST_KEY, Config::FIRST_VALUE;

  static constexpr int GROUP = HEADS / KV_HEADS;  // the query heads that share a KV head
  static constexpr int HEAD_VECTORS = HEAD_DIM / 8;

  static constexpr bool QUANTISED = KV_BITS < 16;
  static constexpr bool ATTEND_IN_BF16 = BFLOAT16 && !QUANTISED;  // a quantised cache unpacks to float16

  struct Head {
    Vector vectors[HEAD_VECTORS];
  };

  // The parts that `AttentionSpec.projected` lists. A model's values may be its keys.
  struct QkvRow {
    Head heads[QKV_HEADS];

    INLINE const Head& gate(int head) const { return heads[head]; }
    INLINE const Head& query(int head) const { return heads[FIRST_QUERY + head]; }
    INLINE const Head& key(int head) const { return heads[FIRST_KEY + head]; }
    INLINE const Head& value(int head) const { return heads[FIRST_VALUE + head]; }
  };

  // Two columns of the output, times the sigmoids of their gates if the model has them.
  static INLINE Pair gated(float2 attended, const Pair& gates) {
    if (!GATED) return to_pair(attended.x, attended.y);
    const float2 gate = to_floats(gates);
    return to_pair(attended.x * sigmoid(gate.x), attended.y * sigmoid(gate.y));
  }

  // A head spread over a warp, so that each lane holds the columns that rotate into one another.
  struct SpreadHead {
    static constexpr int HALF_PAIRS = HEAD_DIM / 4, PER_LANE = ceil_div(HALF_PAIRS, 32);
    Pair pairs[PER_LANE][2] = {};

    template <typename Action>
    static INLINE void for_each(Action action) {
      UNROLL for (int i = 0; i < PER_LANE; ++i)
        if (const int pair = 32 * i + threadIdx.x % 32; pair < HALF_PAIRS) action(i, pair);
    }

    INLINE void load(const Head& head) {
      const Pair* source = reinterpret_cast<const Pair*>(&head);
      for_each([&](int i, int pair) { pairs[i][0] = source[pair], pairs[i][1] = source[HALF_PAIRS + pair]; });
    }

    INLINE void store(Head& head) const {
      Pair* destination = reinterpret_cast<Pair*>(&head);
      for_each([&](int i, int pair) { destination[pair] = pairs[i][0], destination[HALF_PAIRS + pair] = pairs[i][1]; });
    }

    // The whole warp must call it.
    INLINE float inverse_rms() const {
      float squares = 0;
      UNROLL for (int i = 0; i < 2 * PER_LANE; ++i) {
        const float2 x = to_floats(pairs[i / 2][i % 2]);
        squares += x.x * x.x + x.y * x.y;
      }
      return rsqrtf(lane_sum(squares) / HEAD_DIM + EPSILON);
    }
  };

  // Gives a value head its norm, if the model does. The whole warp must call it.
  static INLINE void prepare_value(SpreadHead& head) {
    if (!VALUE_NORM) return;
    const float scale = head.inverse_rms();
    UNROLL for (int i = 0; i < 2 * SpreadHead::PER_LANE; ++i) {
      const float2 x = to_floats(head.pairs[i / 2][i % 2]);
      head.pairs[i / 2][i % 2] = to_pair(x.x * scale, x.y * scale);
    }
  }

  // The Hadamard mix of `lmkiln.compiler.ir.kv`, on a lane's columns of the head's two halves.
  static INLINE void mix(float2 (&x)[2]) {
    const float2 first = x[0], second = x[1];
    x[0] = {first.x + second.x, first.y + second.y}, x[1] = {first.x - second.x, first.y - second.y};
    UNROLL for (int half = 0; half < 2; ++half) {
      float2 mixed = {MIX_SCALE * (x[half].x + x[half].y), MIX_SCALE * (x[half].x - x[half].y)};
      UNROLL for (int distance = 1; distance < MIX_RUN / 2; distance *= 2) {
        const float sign = threadIdx.x & distance ? -1 : 1;
        mixed = {fmaf(sign, mixed.x, __shfl_xor_sync(ALL_LANES, mixed.x, distance)),
                 fmaf(sign, mixed.y, __shfl_xor_sync(ALL_LANES, mixed.y, distance))};
      }
      x[half] = mixed;
    }
  }

  using AxisPositions = int[3];  // a token's time, row and column, in a model with MULTI_AXIS rotation

  // The rotary angles of one token. In each half of a head, the columns from ROTARY_COLUMNS on do not rotate.
  struct Rotation {
    float2 cosines[SpreadHead::PER_LANE] = {}, sines[SpreadHead::PER_LANE] = {};

    INLINE Rotation() {}

    INLINE Rotation(int position, const AxisPositions* by_axis) {
      const auto angle = [&](int column) {
        if constexpr (Config::MULTI_AXIS) position = (*by_axis)[int(Config::axis(column))];
        return __fmul_rn(position, Config::frequency(column));
      };
      SpreadHead::for_each([&](int i, int pair) {
        sine_and_cosine(angle(2 * pair), sines[i].x, cosines[i].x, 2 * pair);
        sine_and_cosine(angle(2 * pair + 1), sines[i].y, cosines[i].y, 2 * pair + 1);
      });
    }

    // The fast instructions are accurate only within one turn, so whole turns go first, with 2 pi in two parts.
    static INLINE void sine_and_cosine(float angle, float& sine, float& cosine, int column) {
      const float turns = rintf(angle * 0.15915494f);
      __sincosf(fmaf(turns, 1.7484555e-7f, fmaf(turns, -6.2831855f, angle)), &sine, &cosine);
      if (ROTARY_COLUMNS == HEAD_DIM / 2 || column < ROTARY_COLUMNS) sine *= ROTARY_SCALE, cosine *= ROTARY_SCALE;
    }

    // Normalises with `gain` if the model does, rotates, and mixes if the cache is quantised. The result has the type
    // that attention computes in. The whole warp must call it.
    INLINE void apply(SpreadHead& head, const SpreadHead& gain) const {
      const float scale = NORMALISED ? head.inverse_rms() : 1;
      UNROLL for (int i = 0; i < SpreadHead::PER_LANE; ++i) {
        float2 x[2];
        UNROLL for (int half = 0; half < 2; ++half) {
          x[half] = to_floats(head.pairs[i][half]);
          const float2 factor = to_floats(gain.pairs[i][half]);
          if (NORMALISED) x[half] = {x[half].x * scale * factor.x, x[half].y * scale * factor.y};
        }
        const float2 c = cosines[i], s = sines[i];
        float2 turned[2] = {{x[0].x * c.x - x[1].x * s.x, x[0].y * c.y - x[1].y * s.y},
                            {x[1].x * c.x + x[0].x * s.x, x[1].y * c.y + x[0].y * s.y}};
        if (QUANTISED) mix(turned);
        UNROLL for (int half = 0; half < 2; ++half)
          head.pairs[i][half] = to_pair<ATTEND_IN_BF16>(turned[half].x, turned[half].y);
      }
    }
  };

  static INLINE SpreadHead load_gain(const Head* gain) {
    SpreadHead spread;
    if (NORMALISED) spread.load(*gain);
    return spread;
  }
};
