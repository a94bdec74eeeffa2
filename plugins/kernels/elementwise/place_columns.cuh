// Copies WIDTH columns of x, from SOURCE_FIRST on, into those of out from FIRST on. The grid is (rows, pieces).
#pragma once
#include "common/common.cuh"

template <typename Config>
struct PlaceColumns : Config {
  using Config::WIDTH, Config::THREADS, Config::FIRST, Config::OUT_WIDTH, Config::SOURCE_FIRST,
      Config::SOURCE_WIDTH;

  static INLINE void run(const Vector* x, Vector* out) {
    start_next_kernel();
    wait_for_earlier_kernels();
    const long long row = blockIdx.x, column = blockIdx.y * THREADS + threadIdx.x;
    if (column < WIDTH / 8)
      out[(row * OUT_WIDTH + FIRST) / 8 + column] = x[(row * SOURCE_WIDTH + SOURCE_FIRST) / 8 + column];
  }
};
