// out = LIMIT * tanh(x / LIMIT). It goes scalar by scalar, since logits may have any width. The grid is (rows, pieces).
#pragma once
#include "common/common.cuh"

template <typename Config>
struct SoftCap : Config {
  using Config::WIDTH, Config::THREADS, Config::LIMIT;

  static INLINE void run(const Scalar* x, Scalar* out) {
    const long long row = 1ll * blockIdx.x * WIDTH;
    const int first = 8 * THREADS * blockIdx.y + threadIdx.x;
    start_next_kernel();
    wait_for_earlier_kernels();
    float values[8];
    UNROLL for (int i = 0; i < 8; ++i) values[i] = to_floats(x[row + min(first + i * THREADS, WIDTH - 1)]).x;
    UNROLL for (int i = 0; i < 8; ++i)
      if (const int column = first + i * THREADS; column < WIDTH)
        out[row + column] = Scalar(to_pair(LIMIT * tanhf(values[i] * (1 / LIMIT)), 0));
  }
};
