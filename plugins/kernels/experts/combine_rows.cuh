// Each token's weighted sum of its pairs' rows, in float32 and in the order of its choices.
// The grid is (tokens, pieces).
#pragma once
#include "experts/routed.cuh"

template <typename Config>
struct CombineRows : Config {
  using Config::WIDTH, Config::TOP_K, Config::SORTED, Config::THREADS;

  static INLINE void run(const Vector* x, const int* choices, const int* first, const int* places,
                         const Scalar* weights, Vector* out) {
    constexpr long long VECTORS = WIDTH / 8;
    start_next_kernel();
    wait_for_earlier_kernels();
    const int column = blockIdx.y * THREADS + threadIdx.x;
    if (column >= VECTORS) return;
    float2 sums[4] = {};
    UNROLL for (int choice = 0; choice < TOP_K; ++choice) {
      const int pair = blockIdx.x * TOP_K + choice;
      const int place = SORTED ? places[pair] : local_expert<Config>(choices[pair], first) == NOWHERE ? NOWHERE : pair;
      const Vector values = place == NOWHERE ? Vector{} : x[VECTORS * place + column];
      const float weight = to_floats(weights[pair]).x;
      UNROLL for (int i = 0; i < 4; ++i) {
        const float2 value = to_floats(values.pairs[i]);
        sums[i] = {fmaf(weight, value.x, sums[i].x), fmaf(weight, value.y, sums[i].y)};
      }
    }
    Vector result;
    UNROLL for (int i = 0; i < 4; ++i) result.pairs[i] = to_pair(sums[i].x, sums[i].y);
    out[VECTORS * blockIdx.x + column] = result;
  }
};
