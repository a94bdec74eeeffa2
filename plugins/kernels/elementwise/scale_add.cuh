// out = x * SCALE, or with ADD, x * SCALE + y. With LEARNT, `*factor` takes the place of SCALE.
// The grid is (rows, pieces).
#pragma once
#include "common/common.cuh"

template <typename Config>
struct ScaleAdd : Config {
  using Config::WIDTH, Config::THREADS, Config::ADD, Config::SCALE, Config::LEARNT;

  static INLINE void run(const Vector* x, const Vector* y, const float* factor, Vector* out) {
    constexpr long long VECTORS = WIDTH / 8;
    start_next_kernel();
    const float scale = LEARNT ? *factor : SCALE;
    wait_for_earlier_kernels();
    const int column = blockIdx.y * THREADS + threadIdx.x;
    if (column >= VECTORS) return;
    const long long place = VECTORS * blockIdx.x + column;
    const Vector values = x[place], addends = ADD ? y[place] : Vector{};
    Vector result;
    UNROLL for (int i = 0; i < 4; ++i) {
      const float2 a = to_floats(values.pairs[i]), b = to_floats(addends.pairs[i]);
      result.pairs[i] = to_pair(a.x * scale + b.x, a.y * scale + b.y);
    }
    out[place] = result;
  }
};
