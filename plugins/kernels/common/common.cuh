// Small pieces that several kernels share.
#pragma once
#include "common/ptx.cuh"

#if __CUDA_ARCH__ < 750
#include "common/volta.cuh"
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

// NVRTC has no standard library, and so no std::conditional_t.
template <bool CONDITION, typename IfTrue, typename IfFalse>
struct Choice {
  using Type = IfTrue;
};

template <typename IfTrue, typename IfFalse>
struct Choice<false, IfTrue, IfFalse> {
  using Type = IfFalse;
};

template <bool CONDITION, typename IfTrue, typename IfFalse>
using Conditional = typename Choice<CONDITION, IfTrue, IfFalse>::Type;

// Eight scalars: the widest load and store.
struct alignas(16) Vector {
  Pair pairs[4];
};

INLINE int load_from_l2(const volatile int* place) { return *place; }

// Over each run of LANES neighbouring lanes.
template <int LANES = 32, typename Value>
INLINE Value lane_sum(Value value) {
  UNROLL for (int distance = LANES / 2; distance > 0; distance /= 2)
    value += __shfl_xor_sync(ALL_LANES, value, distance);
  return value;
}

// The sum over this lane and those before it.
template <typename Value>
INLINE Value lane_prefix_sum(Value value) {
  const int lane = threadIdx.x % 32;
  UNROLL for (int distance = 1; distance < 32; distance *= 2) {
    const Value earlier = __shfl_sync(ALL_LANES, value, (lane - distance) & 31);
    if (lane >= distance) value += earlier;
  }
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

INLINE float sigmoid(float x) { return __fdividef(1, 1 + fast_exp2(-1.442695f * x)); }

// The activation function of a gated linear unit. CLAMPED is gpt-oss's, and alone has a use for `limit`.
enum class Gate { NONE, SILU, GELU_TANH, CLAMPED };

// Each function is gate * sigmoid(z), since (1 + tanh(u)) / 2 = sigmoid(2u).
template <Gate GATE>
INLINE float glu(float gate, float up, float limit) {
  if constexpr (GATE == Gate::CLAMPED) {  // by comparisons, since fminf would hide a NaN
    gate = gate > limit ? limit : gate;
    up = (up > limit ? limit : up < -limit ? -limit : up) + 1;
  }
  const float slope = GATE == Gate::CLAMPED ? 1.702f : 1.5957691f + 0.0713548f * gate * gate;
  const float z = GATE == Gate::SILU ? gate : gate * slope;
  return __fdividef(gate, 1 + fast_exp2(-1.442695f * z)) * up;
}

// A kernel's entry point takes untyped addresses, which become whatever pointers its body declares.
struct Address {
  void* value;

  template <typename Pointee>
  INLINE operator Pointee*() const {
    return static_cast<Pointee*>(value);
  }
};

// For split-K and split-KV: the blocks that share an output leave their partial results here. The last to arrive
// sums them in a fixed order, so the result does not depend on timing.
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

// Ends a block that has no work. A kernel may have none at all, and the next one waits only for it, so one block stays
// until the earlier kernels have ended.
INLINE void leave_unused() {
  if (blockIdx.x == 0 && blockIdx.y == 0) wait_for_earlier_kernels();
}

// The last sequence whose `start(sequence)` is at most `place`. The whole warp must call it: counting in parallel
// waits for memory once, where a search would at every step.
template <typename Start>
INLINE int find_sequence(int sequences, int place, Start start) {
  int earlier = 0;
  _Pragma("unroll 4") for (int i = 1 + threadIdx.x % 32; i < sequences; i += 32) earlier += start(i) <= place;
  return lane_sum(earlier);
}
