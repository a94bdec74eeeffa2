// out[i] = mask[i] ? features[i] : x[i], one block per row. With ADDS, the features are added to x.
// A row of features is STRIDE wide, and those from column START on are taken.
#pragma once
#include "common/common.cuh"

template <typename Config>
struct SpliceRows : Config {
  using Config::WIDTH, Config::STRIDE, Config::START, Config::ADDS, Config::THREADS;

  static INLINE void run(const Vector* x, const Vector* features, const int* mask, Vector* out) {
    const long long row = blockIdx.x * (WIDTH / 8ll), features_row = blockIdx.x * (STRIDE / 8ll) + START / 8;
    start_next_kernel();
    wait_for_earlier_kernels();
    const bool is_image = mask[blockIdx.x];
    for (int i = threadIdx.x; i < WIDTH / 8; i += THREADS) {
      Vector result = is_image ? features[features_row + i] : x[row + i];
      if (ADDS && is_image) {
        const Vector plain = x[row + i];
        UNROLL for (int j = 0; j < 4; ++j) {
          const float2 a = to_floats(plain.pairs[j]), b = to_floats(result.pairs[j]);
          result.pairs[j] = to_pair(a.x + b.x, a.y + b.y);
        }
      }
      out[row + i] = result;
    }
  }
};
