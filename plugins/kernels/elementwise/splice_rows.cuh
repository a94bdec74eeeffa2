// out[i] = mask[i] ? features[i] : x[i], one block per row.
#pragma once
#include "common/common.cuh"

template <typename Config>
struct SpliceRows : Config {
  using Config::WIDTH, Config::THREADS;

  static INLINE void run(const Vector* x, const Vector* features, const int* mask, Vector* out) {
    constexpr long long VECTORS = WIDTH / 8;
    start_next_kernel();
    wait_for_earlier_kernels();
    const Vector* source = (mask[blockIdx.x] ? features : x) + blockIdx.x * VECTORS;
    for (int i = threadIdx.x; i < VECTORS; i += THREADS) out[blockIdx.x * VECTORS + i] = source[i];
  }
};
