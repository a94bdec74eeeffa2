// Dynamic per-token quantisation: scales each row by its largest magnitude and rounds it to 8 bits. One block per row.
// A row of codes is padded with zeros to STRIDE bytes, because a stray byte there could be an FP8 NaN.
#pragma once
#include "gemm/operands.cuh"

template <typename Config>
struct QuantiseRows : Config {
  using Config::WIDTH, Config::STRIDE, Config::SMALLEST_SCALE, Config::THREADS;
  using typename Config::Activations;

  static constexpr int VECTORS = WIDTH / 8;
  static constexpr int PER_THREAD = ceil_div(STRIDE / 8, THREADS);

  // x / scale, rounded as a division would round it.
  static INLINE float divide(float x, float scale, float reciprocal) {
    const float estimate = x * reciprocal;
    return fmaf(fmaf(-estimate, scale, x), reciprocal, estimate);
  }

  static INLINE void run(const Vector* x, uint2* codes, float* scales) {
    Vector values[PER_THREAD] = {};
    const auto for_each_vector = [](auto action) {
      UNROLL for (int i = 0; i < PER_THREAD; ++i)
        if (const int column = i * THREADS + threadIdx.x; column < STRIDE / 8) action(i, column);
    };
    start_next_kernel();
    wait_for_earlier_kernels();
    for_each_vector([&](int i, int column) {
      if (WIDTH == STRIDE || column < VECTORS) values[i] = x[1ll * blockIdx.x * VECTORS + column];
    });

    // As integers, magnitudes order as they do as floats, and NaN comes last, so it reaches the scale and the output.
    unsigned largest = 0;
    UNROLL for (int i = 0; i < 4 * PER_THREAD; ++i) {
      const Pair pair = values[i / 4].pairs[i % 4];
      largest = max(largest, max(pair & 0x7fff, pair >> 16 & 0x7fff));
    }
    largest = block_reduce<THREADS>(largest, [](unsigned a, unsigned b) { return max(a, b); });
    const float exact = to_floats(largest).x / Activations::LARGEST;
    const float scale = exact < SMALLEST_SCALE ? SMALLEST_SCALE : exact;
    const float reciprocal = 1 / scale;
    if (threadIdx.x == 0) scales[blockIdx.x] = scale;

    for_each_vector([&](int i, int column) {
      unsigned halves[4];
      UNROLL for (int j = 0; j < 4; ++j) {
        const float2 pair = to_floats(values[i].pairs[j]);
        halves[j] = Activations::encode(divide(pair.x, scale, reciprocal), divide(pair.y, scale, reciprocal));
      }
      codes[1ll * blockIdx.x * (STRIDE / 8) + column] = {__byte_perm(halves[0], halves[1], 0x5410),
                                                         __byte_perm(halves[2], halves[3], 0x5410)};
    });
  }
};
