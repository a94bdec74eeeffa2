// x A', for a tile of rows and 16 rows of A. The grid is (tiles, PARTS * RANK / 16, SPLITS).
#pragma once
#include "adapters/low_rank.cuh"

template <typename Config>
struct LoraShrink : LowRank<Config> {
  using Base = LowRank<Config>;
  using Base::N, Base::K, Base::PARTS, Base::RANK, Base::SPLITS, Base::STEPS, Base::WARPS, Base::THREADS,
      Base::TILE_ROWS, Base::SHARED_BYTES;
  using typename Base::Tile, typename Base::Shrunk;
  static constexpr int ROW_VECTORS = K / 8;

  struct Shared {
    float sums[WARPS][TILE_ROWS][16];
  };
  static_assert(sizeof(Shared) <= SHARED_BYTES && THREADS == TILE_ROWS * 16);

  // B is wanted only after the linear itself, so it has that long to arrive.
  static INLINE void prefetch_b(const Scalar* b) {
    constexpr int STRIDE = 32, EACH = PARTS * RANK / 16 * SPLITS * THREADS * STRIDE;
    const int first = ((blockIdx.y * SPLITS + blockIdx.z) * THREADS + threadIdx.x) * STRIDE;
    for (int at = first; at < N * RANK; at += EACH) prefetch_to_l2(b + at);
  }

  static INLINE void run(const Vector* x, const Vector (*a)[PARTS * RANK][ROW_VECTORS], const Scalar (*b)[N * RANK],
                         const Tile* tiles, Shrunk* shrunk) {
    Shared& shared = *reinterpret_cast<Shared*>(shared_memory());
    start_next_kernel();
    const Tile& tile = tiles[blockIdx.x];
    const int slot = tile.slot, count = tile.count;
    if (count == 0 || slot < 0) return leave_unused();

    const int warp = threadIdx.x / 32, g = operand_lane() / 4;
    const int first_vector = (blockIdx.z * WARPS + warp) * STEPS * 4 + operand_lane() % 4;
    const auto load = [&](Vector (&vectors)[STEPS], const Vector* row, bool present) {
      UNROLL for (int i = 0; i < STEPS; ++i)
        vectors[i] = present && first_vector + 4 * i < ROW_VECTORS ? row[first_vector + 4 * i] : Vector{};
    };
    Vector factors[2][STEPS], inputs[2][STEPS];
    UNROLL for (int half = 0; half < 2; ++half) load(factors[half], a[slot][16 * blockIdx.y + 8 * half + g], true);
    const int rows[2] = {tile.rows[g], tile.rows[g + 8]}, own_row = tile.rows[threadIdx.x / 16];
    prefetch_b(b[slot]);
    wait_for_earlier_kernels();
    UNROLL for (int half = 0; half < 2; ++half)
      load(inputs[half], x + 1ll * rows[half] * ROW_VECTORS, 8 * half + g < count);

    UNROLL for (int half = 0; half < 2; ++half) {
      Sums sums = {};
      UNROLL for (int i = 0; i < 2 * STEPS; ++i) {
        const Pair *upper = &inputs[0][i / 2].pairs[i % 2 * 2], *lower = &inputs[1][i / 2].pairs[i % 2 * 2];
        const Pair operand[4] = {upper[0], lower[0], upper[1], lower[1]};
        mma(sums, operand, factors[half][i / 2].pairs[i % 2 * 2], factors[half][i / 2].pairs[i % 2 * 2 + 1]);
      }
      float results[4];
      settle(results, sums);
      const int lane = threadIdx.x % 32;
      UNROLL for (int i = 0; i < 4; ++i)
        shared.sums[warp][lane / 4 + i / 2 * 8][8 * half + lane % 4 * 2 + i % 2] = results[i];
    }
    __syncthreads();

    float total = 0;
    UNROLL for (int i = 0; i < WARPS; ++i) total += shared.sums[i][threadIdx.x / 16][threadIdx.x % 16];
    if (threadIdx.x / 16 < count) shrunk[own_row].sums[blockIdx.z][16 * blockIdx.y + threadIdx.x % 16] = total;
  }
};
