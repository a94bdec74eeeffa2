// Stands in for the kernels' ptx.cuh and for CUDA's built-ins, following the PTX manual's fragment layouts.
#pragma once
#include "fibers.h"

#define __global__
#define __grid_constant__
#define __launch_bounds__(...)
#define INLINE inline

using Scalar = unsigned short;
using Pair = unsigned;
struct alignas(8) float2 { float x, y; };
struct alignas(8) uint2 { unsigned x, y; };
struct alignas(16) float4 { float x, y, z, w; };

#define fmaf __builtin_fmaf
#define fmaxf __builtin_fmaxf
#define rintf __builtin_rintf
#define __expf __builtin_expf
#define __sincosf __builtin_sincosf
#define fast_exp2 __builtin_exp2f
inline int min(int a, int b) { return a < b ? a : b; }
inline float rsqrtf(float x) { return 1 / __builtin_sqrtf(x); }
inline float __fdividef(float a, float b) { return a / b; }
inline float __fmul_rn(float a, float b) { return a * b; }
inline float __uint_as_float(unsigned bits) { return __builtin_bit_cast(float, bits); }
inline unsigned mask_and_set(unsigned bits, unsigned mask, unsigned set) { return (bits & mask) | set; }
inline char* shared_memory() { return emulator::self->block->shared; }

inline float to_float(Scalar bits) {
  return BFLOAT16 ? __uint_as_float(bits << 16) : __builtin_bit_cast(_Float16, bits);
}
inline Pair to_scalar(float x) {
  const unsigned bits = __builtin_bit_cast(unsigned, x);
  if (BFLOAT16) return x != x ? 0x7fff : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
  return __builtin_bit_cast(Scalar, _Float16(x));
}
inline float2 to_floats(Pair pair) { return {to_float(pair), to_float(pair >> 16)}; }
inline Pair to_pair(float first, float second) { return to_scalar(first) | to_scalar(second) << 16; }

template <int HALF>
Pair shift_and_scale(Pair value, Pair zeros, Pair scales) {
  const float zero = to_float(zeros >> 16 * HALF), scale = to_float(scales >> 16 * HALF);
  return to_pair((to_floats(value).x - zero) * scale, (to_floats(value).y - zero) * scale);
}

inline void __syncwarp() { emulator::pass(emulator::warp().gate, 32); }
inline void named_barrier(int barrier, int threads) { emulator::pass(emulator::self->block->gates[barrier], threads); }
inline void __syncthreads() { named_barrier(0, emulator::block_threads); }
inline void __threadfence() {}
inline void start_next_kernel() {}
inline void wait_for_earlier_kernels() {}

inline bool __syncthreads_or(bool vote) {
  bool& any = emulator::self->block->votes[0];
  any = false;
  __syncthreads();
  any |= vote;
  __syncthreads();
  const bool result = any;
  __syncthreads();
  return result;
}

inline unsigned atomicInc(unsigned* counter, unsigned limit) {
  const unsigned old = *counter;
  *counter = old >= limit ? 0 : old + 1;
  return old;
}

inline float __shfl_xor_sync(unsigned, float value, int distance) {
  float* values = emulator::warp().values[emulator::turn()];
  values[emulator::lane()] = value;
  __syncwarp();
  return values[emulator::lane() ^ distance];
}

inline void put(float* two, Pair pair) { two[0] = to_floats(pair).x, two[1] = to_floats(pair).y; }

inline auto share_fragment(const Pair (&fragment)[4]) {
  const auto a = emulator::warp().a[emulator::turn()];
  const int g = emulator::lane() / 4, t = emulator::lane() % 4;
  for (int i = 0; i < 4; ++i) put(&a[g + i % 2 * 8][2 * t + i / 2 * 8], fragment[i]);
  return a;
}

__attribute__((noinline)) inline void mma(float (&c)[4], const Pair (&fragment)[4], Pair b0, Pair b1) {
  const auto a = share_fragment(fragment);
  const auto b = emulator::warp().b[emulator::turn()];
  const int g = emulator::lane() / 4, t = emulator::lane() % 4;
  put(&b[g][2 * t], b0), put(&b[g][2 * t + 8], b1);
  __syncwarp();
  for (int k = 0; k < 16; ++k)
    for (int i = 0; i < 4; ++i) c[i] += a[g + i / 2 * 8][k] * b[2 * t + i % 2][k];
}

__attribute__((noinline)) inline void load_matrices(Pair (&matrices)[4], const void* row, bool transposed = false) {
  emulator::require_aligned(row, 16);
  const void** rows = emulator::warp().addresses[emulator::turn()];
  const int g = emulator::lane() / 4, t = emulator::lane() % 4;
  rows[emulator::lane()] = row;
  __syncwarp();
  for (int i = 0; i < 4; ++i) {
    const auto at = [&](int r, int c) -> Pair { return static_cast<const Scalar*>(rows[8 * i + r])[c]; };
    matrices[i] = transposed ? at(2 * t, g) | at(2 * t + 1, g) << 16 : at(g, 2 * t) | at(g, 2 * t + 1) << 16;
  }
}

inline void load_matrices_transposed(Pair (&matrices)[4], const void* row) { load_matrices(matrices, row, true); }

// A copy spoils its destination at once and lands only when waited for: both ends of what the hardware may do.
inline void copy_async(void* destination, const void* source, bool valid) {
  emulator::Fiber& fiber = *emulator::self;
  emulator::require_aligned(destination, 16), emulator::require_aligned(source, 16);
  memset(destination, 0xff, 16);
  fiber.copies[fiber.pending++] = {destination, valid ? source : nullptr, fiber.groups};
}

inline void commit_copies() { ++emulator::self->groups; }

template <int PENDING>
void wait_for_copies() {
  emulator::Fiber& fiber = *emulator::self;
  int kept = 0;
  for (int i = 0; i < fiber.pending; ++i) {
    const emulator::Copy copy = fiber.copies[i];
    if (copy.group >= fiber.groups - PENDING) fiber.copies[kept++] = copy;
    else if (copy.source) memcpy(copy.destination, copy.source, 16);
    else memset(copy.destination, 0, 16);
  }
  fiber.pending = kept;
}
