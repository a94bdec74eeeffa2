// One row of x times 4-bit floats, with each group's scale applied to one sum and not to sixteen weights.
//
// One row leaves seven of a product's eight columns idle. So step s of a chunk takes x in column s and zeros in the
// others, and each column ends with the sum of one step.
//
// Unpacking these codes is slow enough to hold up the copies. So a warp takes its whole chunk into registers, which
// lets the stage be refilled while it multiplies.
#pragma once
#include "gemm/operands.cuh"

template <typename Weights, int TILES>
struct ColumnChunk {
  static constexpr int STEPS = CHUNK / 16;
  static constexpr int ZEROS = CHUNK / 8;               // the vector that pads a row of x, which must be zero
  static constexpr float LIFT = BFLOAT16 ? 0x1p64f : 1;  // of x, since a code is 2^-126 times its value in bfloat16

  Vector codes[TILES][2];
  unsigned scales[TILES];  // of steps 2t and 2t + 1, whose columns the lane holds
  Pair x[STEPS / 2][4];

  // The whole warp must call it, and `multiply`.
  INLINE void load(const typename Weights::Record* weights, const Vector* row) {
    const int lane = threadIdx.x % 32;
    UNROLL for (int tile = 0; tile < TILES; ++tile) codes[tile][0] = weights[tile].codes[0][lane];
    UNROLL for (int i = 0; i < STEPS / 2; ++i)
      load_matrices(x[i], &row[lane % 8 == 2 * i + lane / 16 ? 4 * i + lane / 8 : ZEROS]);
    UNROLL for (int tile = 0; tile < TILES; ++tile) codes[tile][1] = weights[tile].codes[1][lane];
    UNROLL for (int tile = 0; tile < TILES; ++tile) scales[tile] = Weights::scale_word(weights[tile], lane % 4 * 2);
  }

  INLINE void multiply(float (&sums)[TILES][1][4]) const {
    const auto lifted = [](Pair pair) { return BFLOAT16 ? multiply_pairs(pair, 0x5f805f80) : pair; };  // by LIFT
    float by_step[TILES][4] = {};
    UNROLL for (int step = 0; step < STEPS; ++step) {
      const Pair b0 = lifted(x[step / 2][step % 2 * 2]), b1 = lifted(x[step / 2][step % 2 * 2 + 1]);
      UNROLL for (int tile = 0; tile < TILES; ++tile) {
        Pair fragment[4];
        Weights::Codes::unpack_codes(fragment, codes[tile][step / 4].pairs[step % 4]);
        mma(by_step[tile], fragment, b0, b1);
      }
    }
    UNROLL for (int tile = 0; tile < TILES; ++tile)
      UNROLL for (int i = 0; i < 2; ++i) {
        const float2 both = to_floats(Weights::unpack_scales(scales[tile], threadIdx.x % 4 * 2 + i));
        sums[tile][0][0] = fmaf(both.x, by_step[tile][i], sums[tile][0][0]);
        sums[tile][0][2] = fmaf(both.y, by_step[tile][i + 2], sums[tile][0][2]);
      }
  }

  // After the last chunk: leaves the whole sums where any other product would.
  static INLINE void join_columns(float (&sums)[TILES][1][4]) {
    UNROLL for (int tile = 0; tile < TILES; ++tile)
      UNROLL for (int i = 0; i < 4; i += 2) sums[tile][0][i] = lane_sum<4>(sums[tile][0][i]) * (1 / LIFT);
  }
};
