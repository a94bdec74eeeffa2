// Flash attention within one warp: a tile of keys at a time, with an online softmax.
// WINDOW is 0 for none. SCORE_SCALE is the softmax scale times log2(e). A tile has TILE_ROWS queries: 16, or 8
// where heads are so wide that more sums would not fit the registers.
#pragma once
#include "attention/kv_cache.cuh"

template <typename Config>
struct Flash : KvCache<Config> {
  using Base = KvCache<Config>;
  using Base::WINDOW, Base::SCORE_SCALE, Base::HEAD_DIM, Base::HEAD_VECTORS, Base::ATTEND_IN_BF16, Base::SINKS,
      Base::TILE_ROWS;
  using typename Base::Head, typename Base::SharedRow;
  template <bool TRANSPOSED>
  using RowTile = typename Base::template RowTile<TRANSPOSED>;

  static constexpr float NO_SCORE = -1e30f;  // finite, so that differences of maxima are never NaN

  // A query in shared memory, padded so that `load_matrices` meets no bank twice.
  struct SharedHead : Head {
    Vector padding;
  };

  // The first key that the query at `position` sees.
  static INLINE int window_start(int position) { return WINDOW ? max(position + 1 - WINDOW, 0) : 0; }

  // The softmax's denominator, from the keys' `total` below `peak`. A head's sink is one more score, with no value.
  static INLINE float denominator(float total, float peak, const Scalar* sinks, int head) {
    if constexpr (SINKS) total += fast_exp2(1.442695f * to_floats(sinks[head]).x - peak);
    return total;
  }

  // The state of TILES tiles of queries. A lane holds rows lane / 4 and lane / 4 + 8 of each tile; with one of its
  // HALVES, the second has no query and is spared the softmax.
  template <int TILES, int HALVES = TILE_ROWS / 8>
  struct Attention {
    // With eight queries, the lower half of a tile of sums holds the next eight columns of the same rows.
    static constexpr bool FOLDED = TILE_ROWS == 8;
    static constexpr int SUM_TILES = HEAD_VECTORS / (1 + FOLDED);

    float weighted[TILES][SUM_TILES][4] = {};  // the sum of exp2(score - peak) * value
    float totals[TILES][2] = {};               // this lane's part of the sum of exp2(score - peak)
    float peaks[TILES][2];

    INLINE Attention() {
      UNROLL for (int tile = 0; tile < TILES; ++tile) peaks[tile][0] = peaks[tile][1] = NO_SCORE;
    }

    // A whole round on `mma`. `visible` is for `mask`, and counts only if `masked`.
    template <int KEYS, typename Visible>
    INLINE void attend(const SharedHead* queries, const SharedRow* keys, const SharedRow* values, bool masked,
                       Visible visible) {
      const int lane = threadIdx.x % 32;
      float scores[TILES][KEYS / 8][4] = {};
      RowTile<false> key_tiles[KEYS / 16];
      UNROLL for (int key = 0; key < KEYS; key += 16) key_tiles[key / 16].open(keys + key);
      UNROLL for (int vector = 0; vector < HEAD_VECTORS; vector += 2) {
        Pair q[TILES][4];
        UNROLL for (int tile = 0; tile < TILES; ++tile)
          load_matrices(q[tile], &queries[TILE_ROWS * tile + lane % TILE_ROWS].vectors[vector + lane / 16]);
        UNROLL for (int key = 0; key < KEYS; key += 16) {
          Pair k[4];
          key_tiles[key / 16].load(k, vector);
          UNROLL for (int tile = 0; tile < TILES; ++tile) {
            mma<ATTEND_IN_BF16>(scores[tile][key / 8], q[tile], k[0], k[2]);
            mma<ATTEND_IN_BF16>(scores[tile][key / 8 + 1], q[tile], k[1], k[3]);
          }
        }
      }

      if (masked)
        UNROLL for (int tile = 0; tile < TILES; ++tile) mask(scores[tile], tile, visible);
      UNROLL for (int tile = 0; tile < TILES; ++tile) {
        float decays[HALVES];
        UNROLL for (int half = 0; half < HALVES; ++half) decays[half] = exponentiate(scores[tile], tile, half);
        rescale(tile, decays);
      }

      UNROLL for (int key = 0; key < KEYS; key += 16) {
        Pair p[TILES][4];
        UNROLL for (int tile = 0; tile < TILES; ++tile) round_weights(p[tile], scores[tile], key);
        RowTile<true> value_tile;
        value_tile.open(values + key);
        UNROLL for (int vector = 0; vector < HEAD_VECTORS; vector += 2) {
          Pair v[4];
          value_tile.load(v, vector);
          UNROLL for (int tile = 0; tile < TILES; ++tile) {
            const Pair(&weights)[4] = p[tile], lowered[4] = {0, weights[0], 0, weights[2]};
            mma<ATTEND_IN_BF16>(weighted[tile][vector >> FOLDED], weights, v[0], v[1]);
            mma<ATTEND_IN_BF16>(weighted[tile][(vector + 1) >> FOLDED], FOLDED ? lowered : weights, v[2], v[3]);
          }
        }
      }
    }

    // This lane's two sums, of one of its rows and one vector of columns.
    INLINE const float* sums_of(int tile, int half, int vector) const {
      return &weighted[tile][vector >> FOLDED][2 * (FOLDED ? vector % 2 : half)];
    }

    // The whole warp must call it.
    INLINE float total(int tile, int half) const { return lane_sum<4>(totals[tile][half]); }

    // A row sees only the keys before `visible(tile, half)`, and of those the last WINDOW.
    template <int KEY_TILES, typename Visible>
    static INLINE void mask(float (&scores)[KEY_TILES][4], int tile, Visible visible) {
      UNROLL for (int half = 0; half < HALVES; ++half) {
        const int limit = visible(tile, half) - 2 * (threadIdx.x % 4);
        UNROLL for (int i = 0; i < 2 * KEY_TILES; ++i)
          if (const int key = i / 2 * 8 + i % 2; key >= limit || (WINDOW && key < limit - WINDOW))
            scores[i / 2][2 * half + i % 2] = __uint_as_float(0xff800000);
      }
    }

    // Turns one row's scores into weights below its new peak. Returns the factor for `rescale`.
    template <int KEY_TILES>
    INLINE float exponentiate(float (&scores)[KEY_TILES][4], int tile, int half) {
      float top = NO_SCORE;
      UNROLL for (int i = 0; i < 2 * KEY_TILES; ++i) top = fmaxf(top, scores[i / 2][2 * half + i % 2]);
      const float peak = fmaxf(peaks[tile][half], lane_max<4>(top) * SCORE_SCALE);
      const float decay = fast_exp2(peaks[tile][half] - peak);
      peaks[tile][half] = peak;
      totals[tile][half] *= decay;
      UNROLL for (int i = 0; i < 2 * KEY_TILES; ++i) {
        float& score = scores[i / 2][2 * half + i % 2];
        score = fast_exp2(fmaf(score, SCORE_SCALE, -peak));
        totals[tile][half] += score;
      }
      return decay;
    }

    // Brings the values gathered so far to their rows' new peaks, which in a long context seldom move.
    INLINE void rescale(int tile, const float (&decays)[HALVES]) {
      // With two tiles, the branch would cost more in lost overlap than it saves.
      if (TILES == 1 && !__any_sync(ALL_LANES, decays[0] != 1 || decays[HALVES - 1] != 1)) return;
      UNROLL for (int i = 0; i < SUM_TILES; ++i)
        UNROLL for (int j = 0; j < 2 * (HALVES + FOLDED); ++j) weighted[tile][i][j] *= decays[j / 2 % HALVES];
    }

    // The weights of sixteen keys, as a product's first operand.
    template <int KEY_TILES>
    static INLINE void round_weights(Pair (&operand)[4], const float (&weights)[KEY_TILES][4], int key) {
      UNROLL for (int i = 0; i < 4; ++i) {
        const float* pair = &weights[key / 8 + i / 2][i % 2 * 2];
        operand[i] = i % 2 < HALVES ? as_operand(to_pair<ATTEND_IN_BF16>(pair[0], pair[1])) : 0;
      }
    }
  };
};
