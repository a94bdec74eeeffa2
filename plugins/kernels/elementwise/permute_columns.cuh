// out[row][i] = x[row][order[i]]. The grid is (rows, pieces).
#pragma once
#include "common/common.cuh"

template <typename Config>
struct PermuteColumns : Config {
  using Config::WIDTH, Config::THREADS, Config::SOURCE_WIDTH;

  struct alignas(16) Order {
    int columns[8];
  };

  static INLINE void run(const Scalar* x, const Order* order, Vector* out) {
    constexpr long long VECTORS = WIDTH / 8;
    start_next_kernel();
    const int column = blockIdx.y * THREADS + threadIdx.x;
    const Order mine = order[min(column, int(VECTORS) - 1)];
    wait_for_earlier_kernels();
    if (column >= VECTORS) return;
    const Scalar* row = x + 1ll * blockIdx.x * SOURCE_WIDTH;
    Vector result;
    UNROLL for (int i = 0; i < 4; ++i)
      result.pairs[i] = row[mine.columns[2 * i]] | Pair(row[mine.columns[2 * i + 1]]) << 16;
    out[VECTORS * blockIdx.x + column] = result;
  }
};
