// Sorts a step's pairs into tiles by counting, in one block. It gives each pair's row, and what each tile holds.
//
// Timing decides the order of an expert's rows, but no result: a row's product does not depend on where it lies.
#pragma once
#include "experts/routed.cuh"

template <typename Config>
struct SortPairs : Config {
  using Config::EXPERTS, Config::TOP_K, Config::ROWS, Config::THREADS;

  struct Shared {
    int counts[EXPERTS], first_tiles[EXPERTS];
  };
  static_assert(sizeof(Shared) <= Config::SHARED_BYTES);

  static INLINE void run(const int* choices, const int* first, int* places, RowTiles* sorted, int tokens) {
    Shared& shared = *reinterpret_cast<Shared*>(shared_memory());
    const int pairs = tokens * TOP_K;
    start_next_kernel();
    for (int expert = threadIdx.x; expert < EXPERTS; expert += THREADS) shared.counts[expert] = 0;
    wait_for_earlier_kernels();
    __syncthreads();

    for (int pair = threadIdx.x; pair < pairs; pair += THREADS) {
      const int expert = local_expert<Config>(choices[pair], first);
      places[pair] = expert == NOWHERE ? NOWHERE : atomicAdd(&shared.counts[expert], 1);
    }
    __syncthreads();

    if (threadIdx.x < 32) {
      int used = 0;
      for (int base = 0; base < EXPERTS; base += 32) {
        const int expert = base + threadIdx.x, own = expert < EXPERTS ? ceil_div(shared.counts[expert], ROWS) : 0;
        const int end = used + lane_prefix_sum(own);
        if (expert < EXPERTS) shared.first_tiles[expert] = end - own;
        used = __shfl_sync(ALL_LANES, end, 31);
      }
      if (threadIdx.x == 0) sorted->count = used;
    }
    __syncthreads();

    for (int pair = threadIdx.x; pair < pairs; pair += THREADS) {
      const int expert = local_expert<Config>(choices[pair], first), place = places[pair];
      if (expert == NOWHERE) continue;
      places[pair] = shared.first_tiles[expert] * ROWS + place;
      if (place % ROWS == 0)
        sorted->tiles[shared.first_tiles[expert] + place / ROWS] = {expert, min(shared.counts[expert] - place, ROWS)};
    }
  }
};
