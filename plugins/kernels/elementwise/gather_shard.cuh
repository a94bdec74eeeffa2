// out[i] = table[rows[i] - *first], or zeros where another rank holds that row. One block per row.
#pragma once
#include "common/common.cuh"

template <typename Config>
struct GatherShard : Config {
  using Config::WIDTH, Config::THREADS, Config::TABLE_ROWS;

  static INLINE void run(const Vector* table, const int* rows, const int* first, Vector* out) {
    constexpr long long VECTORS = WIDTH / 8;
    start_next_kernel();
    wait_for_earlier_kernels();
    const unsigned row = rows[blockIdx.x] - *first;
    for (int i = threadIdx.x; i < VECTORS; i += THREADS)
      out[blockIdx.x * VECTORS + i] = row < TABLE_ROWS ? table[row * VECTORS + i] : Vector{};
  }
};
