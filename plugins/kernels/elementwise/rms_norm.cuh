// out = rms_norm(x) * gain, one block per row. With ADD, x * SCALE + y takes the place of x and is written to `sum`.
#pragma once
#include "common/common.cuh"

template <typename Config>
struct RmsNorm : Config {
  using Config::WIDTH, Config::THREADS, Config::EPSILON, Config::ADD, Config::SCALE;

  static constexpr int VECTORS = WIDTH / 8;
  static constexpr int PER_THREAD = ceil_div(VECTORS, THREADS);

  static INLINE void run(const Vector* x, const Vector* y, const Vector* gain, Vector* out, Vector* sum) {
    const long long row = 1ll * blockIdx.x * VECTORS;
    Vector gains[PER_THREAD] = {}, values[PER_THREAD] = {}, addends[PER_THREAD] = {};
    const auto for_each_vector = [](auto action) {
      UNROLL for (int i = 0; i < PER_THREAD; ++i)
        if (const int column = i * THREADS + threadIdx.x; column < VECTORS) action(i, column);
    };

    start_next_kernel();
    for_each_vector([&](int i, int column) { gains[i] = gain[column]; });
    wait_for_earlier_kernels();
    for_each_vector([&](int i, int column) {
      values[i] = x[row + column];
      if (ADD) addends[i] = y[row + column];
    });

    float squares = 0;
    for_each_vector([&](int i, int column) {
      UNROLL for (int j = 0; j < 4; ++j) {
        if (ADD) {
          const float2 a = to_floats(values[i].pairs[j]), b = to_floats(addends[i].pairs[j]);
          values[i].pairs[j] = to_pair(a.x * SCALE + b.x, a.y * SCALE + b.y);
        }
        const float2 value = to_floats(values[i].pairs[j]);
        squares += value.x * value.x + value.y * value.y;
      }
      if (ADD) sum[row + column] = values[i];
    });

    squares = block_reduce<THREADS>(squares, [](float a, float b) { return a + b; });
    const float scale = rsqrtf(squares / WIDTH + EPSILON);
    for_each_vector([&](int i, int column) {
      Vector result;
      UNROLL for (int j = 0; j < 4; ++j) {
        const float2 value = to_floats(values[i].pairs[j]), factor = to_floats(gains[i].pairs[j]);
        result.pairs[j] = to_pair(value.x * scale * factor.x, value.y * scale * factor.y);
      }
      out[row + column] = result;
    });
  }
};
