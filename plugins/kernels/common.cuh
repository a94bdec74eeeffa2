// Small pieces that several kernels share.
#pragma once
#include "ptx.cuh"

#if __CUDA_ARCH__ < 750
#include "volta.cuh"
#else
// `volta.cuh` says why these exist.
using Sums = float[4];
using Int8Sums = int[4];

INLINE int operand_lane() { return threadIdx.x % 32; }
INLINE Pair as_operand(Pair pair) { return pair; }

template <typename Sum>
INLINE void settle(float (&c)[4], const Sum (&sums)[4]) {
  UNROLL for (int i = 0; i < 4; ++i) c[i] = float(sums[i]);
}
#endif

constexpr float FLOAT_MAX = 3.4028235e38f;

__device__ constexpr int ceil_div(int a, int b) { return (a + b - 1) / b; }

// What each thread of a block's working warpgroups may claim, once one more warpgroup has cut its own to `loaders`.
__device__ constexpr int worker_registers(int warpgroups, int blocks_per_sm, int loaders) {
  const int at_launch = 512 / blocks_per_sm / (warpgroups + 1) / 8 * 8;
  return (at_launch * (warpgroups + 1) - loaders) / warpgroups / 8 * 8;
}

// Eight scalars: the widest load and store.
struct alignas(16) Vector {
  Pair pairs[4];
};

// Over each run of LANES neighbouring lanes.
template <int LANES = 32, typename Value>
INLINE Value lane_sum(Value value) {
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

// Over a whole block, for an operation that zero leaves unchanged. It takes a word of shared memory per warp.
template <int THREADS, typename Value, typename Combine>
INLINE Value block_reduce(Value value, Combine combine) {
  const auto over_lanes = [&](Value mine) {
    UNROLL for (int distance = 16; distance > 0; distance /= 2)
      mine = combine(mine, __shfl_xor_sync(ALL_LANES, mine, distance));
    return mine;
  };
  Value* per_warp = reinterpret_cast<Value*>(shared_memory());
  const int lane = threadIdx.x % 32;
  value = over_lanes(value);
  if (lane == 0) per_warp[threadIdx.x / 32] = value;
  __syncthreads();
  return over_lanes(lane < THREADS / 32 ? per_warp[lane] : 0);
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
