// How a warp multiplies one chunk on `mma`, from records and rows of x in shared memory. It keeps Gemm's sums.
#pragma once
#include "gemm/gemm.cuh"

template <typename Config>
struct ChunkProduct : Gemm<Config> {
  using Base = Gemm<Config>;
  using Base::SCALE_AFTERWARDS, Base::ROWS, Base::TILES, Base::ROW_TILES, Base::CHUNK_VECTORS, Base::STEPS;
  using typename Base::Record, typename Base::Codes, typename Base::Accumulators, typename Base::Weights,
      typename Base::Activations;

  using InputRow = Vector[CHUNK_VECTORS + 1];  // padded, so that `load_matrices` meets no bank twice
  using Inputs = Pair[ROW_TILES][4];  // two steps of 8 rows each; with fewer rows than that, they repeat

  static INLINE void accumulate(Accumulators& sums, const Pair (&weights)[4], const Inputs& x, int step) {
    UNROLL for (int row_tile = 0; row_tile < ROW_TILES; ++row_tile)
      Activations::multiply(sums[row_tile], weights, x[row_tile][step % 2 * 2], x[row_tile][step % 2 * 2 + 1]);
  }

  // With few rows, the 16-bit arithmetic that turns 4-bit codes into weights takes longer than the products. So the
  // codes are multiplied as they are, and each group's sums are put right afterwards:
  //   sum of weight * x = scale * (sum of code * x - zero * sum of x)
  struct ZeroPointMultiplier {
    Accumulators of_codes[TILES] = {}, of_x = {};

    INLINE void add(Accumulators (&sums)[TILES], const Codes (&codes)[TILES], const Inputs& x, int half, int step) {
      constexpr Pair TWO_ONES = BFLOAT16 ? 0x3f803f80 : 0x3c003c00;
      const Pair ones[4] = {TWO_ONES, TWO_ONES, TWO_ONES, TWO_ONES};
      accumulate(of_x, ones, x, step);
      UNROLL for (int tile = 0; tile < TILES; ++tile) {
        Pair fragment[4];
        codes[tile].unpack_offset_codes(fragment, step);
        accumulate(of_codes[tile], fragment, x, step);
      }
      if ((64 * half + 16 * (step + 1)) % Weights::GROUP == 0) end_group(sums, codes, step);
    }

    INLINE void end_group(Accumulators (&sums)[TILES], const Codes (&codes)[TILES], int step) {
      UNROLL for (int tile = 0; tile < TILES; ++tile) {
        const auto group = codes[tile].params_of(step);
        const float2 scales = to_floats(group.scales), zeros = to_floats(group.zeros);
        UNROLL for (int row_tile = 0; row_tile < ROW_TILES; ++row_tile)
          UNROLL for (int i = 0; i < 4; ++i) {
            const float centred = fmaf(i < 2 ? -zeros.x : -zeros.y, of_x[row_tile][i], of_codes[tile][row_tile][i]);
            sums[tile][row_tile][i] = fmaf(i < 2 ? scales.x : scales.y, centred, sums[tile][row_tile][i]);
          }
      }
      *this = {};
    }
  };

  struct UnpackingMultiplier {
    INLINE void add(Accumulators (&sums)[TILES], const Codes (&codes)[TILES], const Inputs& x, int, int step) {
      UNROLL for (int tile = 0; tile < TILES; ++tile) {
        Pair fragment[4];
        codes[tile].unpack_weights(fragment, step);
        accumulate(sums[tile], fragment, x, step);
      }
    }
  };

  struct PromotingMultiplier {
    Accumulators of_chunk[TILES] = {};

    INLINE void add(Accumulators (&sums)[TILES], const Codes (&codes)[TILES], const Inputs& x, int half, int step) {
      UnpackingMultiplier().add(of_chunk, codes, x, half, step);
      if (half == 0 || step < STEPS - 1) return;
      UNROLL for (int tile = 0; tile < TILES; ++tile) Base::promote(sums[tile], of_chunk[tile], codes[tile].scales);
    }
  };

  using Multiplier = Conditional<Weights::SCALING == Scaling::PER_CHUNK, PromotingMultiplier,
                                 Conditional<SCALE_AFTERWARDS, ZeroPointMultiplier, UnpackingMultiplier>>;

  // Adds the product of a warp's records and that chunk of x.
  static INLINE void multiply(Accumulators (&sums)[TILES], Codes (&codes)[TILES], const Record* weights,
                              const InputRow* rows) {
    const int lane = threadIdx.x % 32, row = lane % (ROWS < 8 ? ROWS : 8);
    Multiplier multiplier;
    UNROLL for (int half = 0; half < 2; ++half) {
      UNROLL for (int tile = 0; tile < TILES; ++tile) codes[tile].load(weights[tile], half);
      UNROLL for (int step = 0; step < STEPS; step += 2) {
        Inputs x;
        UNROLL for (int row_tile = 0; row_tile < ROW_TILES; ++row_tile)
          load_matrices(x[row_tile], &rows[8 * row_tile + row][2 * (STEPS * half + step) + lane / 8]);
        UNROLL for (int i = 0; i < 2; ++i) multiplier.add(sums, codes, x, half, step + i);
      }
    }
  }
};
