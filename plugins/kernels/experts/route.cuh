// A mixture's router, as the IR's `Route` defines it. The grid is (blocks of ROWS tokens, blocks of WARPS experts).
//
// A warp takes one expert's logits, so that a single token's router is read by many SMs. The last block to finish with
// some tokens then chooses their experts, with a warp for each token.
#pragma once
#include "common/common.cuh"

template <typename Config>
struct Route : Config {
  using Config::WIDTH, Config::EXPERTS, Config::TOP_K, Config::SIGMOID, Config::NORMALISE, Config::SCALE,
      Config::BIASED, Config::CORRECTED, Config::RESCALED, Config::GROUPS, Config::TOP_GROUPS, Config::SMALLEST_TOTAL,
      Config::ROWS, Config::WARPS;
  static_assert(ROWS <= WARPS && TOP_K <= 32 && GROUPS <= 32);

  static constexpr int VECTORS = WIDTH / 8;
  static constexpr int PER_LANE = ceil_div(EXPERTS, 32);
  static constexpr float LOWEST = -FLOAT_MAX;

  using ByExpert = float[PER_LANE];  // a lane's are those of experts lane, lane + 32 and so on

  struct Candidate {
    float key;
    int expert;

    // The earlier of two wins a tie, and NaN never wins.
    INLINE void challenge(float other_key, int other) {
      if (other_key > key || (other_key == key && other < expert)) key = other_key, expert = other;
    }
  };

  template <typename Eligible>
  static INLINE Candidate best(const ByExpert& keys, Eligible eligible) {
    Candidate found{LOWEST, EXPERTS};
    UNROLL for (int i = 0; i < PER_LANE; ++i)
      if (const int expert = 32 * i + threadIdx.x % 32; eligible(expert)) found.challenge(keys[i], expert);
    UNROLL for (int distance = 16; distance > 0; distance /= 2) {
      const float key = __shfl_xor_sync(ALL_LANES, found.key, distance);
      found.challenge(key, __shfl_xor_sync(ALL_LANES, found.expert, distance));
    }
    return found;
  }

  static INLINE void keep_top_groups(ByExpert& keys) {
    constexpr int SIZE = EXPERTS / GROUPS;
    const int lane = threadIdx.x % 32;
    float merit = LOWEST;  // of the lane's group
    _Pragma("unroll 1") for (int group = 0; group < GROUPS; ++group) {
      const Candidate first = best(keys, [&](int expert) { return expert / SIZE == group; });
      const Candidate second = best(keys, [&](int expert) { return expert / SIZE == group && expert != first.expert; });
      if (lane == group) merit = first.key + second.key;
    }
    int ahead = 0;
    UNROLL for (int group = 0; group < GROUPS; ++group) {
      const float other = __shfl_sync(ALL_LANES, merit, group);
      ahead += other > merit || (other == merit && group < lane);
    }
    UNROLL for (int i = 0; i < PER_LANE; ++i)
      if (__shfl_sync(ALL_LANES, ahead, min((32 * i + lane) / SIZE, GROUPS - 1)) >= TOP_GROUPS) keys[i] = LOWEST;
  }

  static INLINE void choose(const float* logits, const float* correction, const float* scales, int* choices,
                            Scalar* weights) {
    const int lane = threadIdx.x % 32;
    ByExpert keys, scores;
    float peak = LOWEST, total = 0;
    UNROLL for (int i = 0; i < PER_LANE; ++i) {
      keys[i] = 32 * i + lane < EXPERTS ? logits[32 * i + lane] : LOWEST;
      peak = fmaxf(peak, keys[i]);
    }
    peak = lane_max<32>(peak);
    UNROLL for (int i = 0; i < PER_LANE; ++i) total += scores[i] = __expf(SIGMOID ? -keys[i] : keys[i] - peak);
    total = lane_sum(total);
    UNROLL for (int i = 0; i < PER_LANE; ++i) {
      scores[i] = SIGMOID ? 1 / (1 + scores[i]) : scores[i] / total;
      if ((CORRECTED || GROUPS > 1) && 32 * i + lane < EXPERTS)
        keys[i] = scores[i] + (CORRECTED ? correction[32 * i + lane] : 0);
    }
    if constexpr (GROUPS > 1) keep_top_groups(keys);

    int choice = 0;  // lane i keeps the choice of place i
    float weight = 0;
    _Pragma("unroll 1") for (int place = 0; place < TOP_K; ++place) {
      const int expert = best(keys, [](int) { return true; }).expert;
      float score = 0;
      UNROLL for (int i = 0; i < PER_LANE; ++i)
        if (32 * i + lane == expert) score = scores[i], keys[i] = LOWEST;
      score = __shfl_sync(ALL_LANES, score, expert % 32);
      if (lane == place) choice = expert, weight = score;
    }
    if (NORMALISE) weight /= lane_sum(weight) + SMALLEST_TOTAL;
    if (RESCALED) weight *= scales[min(choice, EXPERTS - 1)];  // a row of NaN chooses none
    if (lane < TOP_K) choices[lane] = choice, weights[lane] = Scalar(to_pair(weight * SCALE, 0));
  }

  static INLINE void run(const Vector* x, const Vector* router, const float* bias, const float* correction,
                         const float* scales, int* choices, Scalar* weights, Workspace* workspace, int rows) {
    const int warp = threadIdx.x / 32, lane = threadIdx.x % 32, first_row = blockIdx.x * ROWS;
    const int expert = blockIdx.y * WARPS + warp;
    float* logits = workspace->partials;
    start_next_kernel();
    if (expert < EXPERTS)
      for (int column = 8 * lane; column < VECTORS; column += 8 * 32) prefetch(&router[expert * VECTORS + column]);
    wait_for_earlier_kernels();

    if (expert < EXPERTS) {
      float sums[ROWS] = {};
      _Pragma("unroll (ROWS == 1 ? 8 : 2)") for (int column = lane; column < VECTORS; column += 32) {
        const Vector factors = router[expert * VECTORS + column];
        UNROLL for (int row = 0; row < ROWS; ++row) {
          const Vector values = x[min(first_row + row, rows - 1) * VECTORS + column];
          UNROLL for (int i = 0; i < 4; ++i) {
            const float2 a = to_floats(values.pairs[i]), b = to_floats(factors.pairs[i]);
            sums[row] = fmaf(a.y, b.y, fmaf(a.x, b.x, sums[row]));
          }
        }
      }
      UNROLL for (int row = 0; row < ROWS; ++row) {
        const float logit = lane_sum(sums[row]) + (BIASED ? bias[expert] : 0);
        if (lane == 0 && first_row + row < rows) logits[(first_row + row) * EXPERTS + expert] = logit;
      }
    }
    if (!last_to_arrive(&workspace->arrivals[blockIdx.x], gridDim.y)) return;
    if (const int row = first_row + warp; warp < ROWS && row < rows)
      choose(logits + row * EXPERTS, correction, scales, choices + row * TOP_K, weights + row * TOP_K);
  }
};
