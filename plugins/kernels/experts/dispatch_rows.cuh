// Copies each pair's token to the pair's row. With PERMUTED, its columns go in the order that its expert wants.
// The grid is (pairs, pieces).
#pragma once
#include "experts/routed.cuh"

template <typename Config>
struct DispatchRows : Config {
  using Config::WIDTH, Config::TOP_K, Config::ROWS, Config::PERMUTED, Config::THREADS;

  static INLINE void run(const Vector* x, const int* places, const RowTiles* sorted, const int* orders, Vector* out) {
    constexpr long long VECTORS = WIDTH / 8;
    wait_for_earlier_kernels();
    start_next_kernel();
    const int column = blockIdx.y * THREADS + threadIdx.x, place = places[blockIdx.x];
    if (column >= VECTORS || place == NOWHERE) return;
    const Vector* token = x + VECTORS * (blockIdx.x / TOP_K);
    Vector result;
    if constexpr (PERMUTED) {
      const Scalar* values = reinterpret_cast<const Scalar*>(token);
      const int* order = orders + sorted->tiles[place / ROWS].expert * WIDTH + 8 * column;
      UNROLL for (int i = 0; i < 4; ++i) result.pairs[i] = values[order[2 * i]] | Pair(values[order[2 * i + 1]]) << 16;
    } else {
      result = token[column];
    }
    out[VECTORS * place + column] = result;
  }
};
