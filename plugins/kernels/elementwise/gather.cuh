// out[i] = table[rows[i]], one block per row.
#pragma once
#include "common/common.cuh"

template <typename Config>
struct Gather : Config {
  using Config::WIDTH, Config::THREADS;

  static INLINE void run(const Vector* table, const int* rows, Vector* out) {
    constexpr long long VECTORS = WIDTH / 8;
    start_next_kernel();
    wait_for_earlier_kernels();
    const Vector* source = table + rows[blockIdx.x] * VECTORS;
    for (int i = threadIdx.x; i < VECTORS; i += THREADS) out[blockIdx.x * VECTORS + i] = source[i];
  }
};
