// Small pieces that several kernels share.
#pragma once
#include "ptx.cuh"

#define UNROLL _Pragma("unroll")

constexpr unsigned ALL_LANES = 0xffffffff;

__device__ constexpr int ceil_div(int a, int b) { return (a + b - 1) / b; }

// Eight scalars: the widest load and store.
struct alignas(16) Vector {
  Pair pairs[4];
};

// Over each run of LANES neighbouring lanes.
template <int LANES = 32>
INLINE float lane_sum(float value) {
  UNROLL for (int distance = LANES / 2; distance > 0; distance /= 2)
    value += __shfl_xor_sync(ALL_LANES, value, distance);
  return value;
}

template <int LANES>
INLINE float lane_max(float value) {
  UNROLL for (int distance = LANES / 2; distance > 0; distance /= 2)
    value = fmaxf(value, __shfl_xor_sync(ALL_LANES, value, distance));
  return value;
}

INLINE float swiglu(float gate, float up) { return __fdividef(gate, 1 + __expf(-gate)) * up; }

// Where the blocks that share an output meet. The last to arrive sums the partial results in a fixed order, so the
// result does not depend on timing.
struct Workspace {
  unsigned arrivals[1024];  // zero before and after every launch
  float partials[1];
};

// True in the last of `blocks` blocks to call it, which then sees what all of them wrote.
INLINE bool last_to_arrive(unsigned* arrivals, int blocks) {
  __syncthreads();
  bool last = false;
  if (threadIdx.x == 0) {
    __threadfence();
    last = atomicInc(arrivals, blocks - 1) == unsigned(blocks - 1);
    __threadfence();
  }
  return __syncthreads_or(last);
}
