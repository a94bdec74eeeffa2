// Stands in for the kernels' ptx.cuh and for CUDA's built-ins, following the PTX manual's fragment layouts.
#pragma once
#include "fibers.h"

#define __global__
#define __grid_constant__
#define __launch_bounds__(...)
#define INLINE inline
#define UNROLL

constexpr unsigned ALL_LANES = 0xffffffff;

using Scalar = unsigned short;
using Pair = unsigned;
struct alignas(8) float2 { float x, y; };
struct alignas(8) uint2 { unsigned x, y; };
struct alignas(16) float4 { float x, y, z, w; };

#define fmaf __builtin_fmaf
#define fminf __builtin_fminf
#define fmaxf __builtin_fmaxf
#define rintf __builtin_rintf
#define log1pf __builtin_log1pf
#define tanhf __builtin_tanhf
#define __expf __builtin_expf
#define __sincosf __builtin_sincosf
#define fast_exp2 __builtin_exp2f
inline int min(int a, int b) { return a < b ? a : b; }
template <typename Integer> Integer max(Integer a, Integer b) { return a < b ? b : a; }
inline unsigned __float_as_uint(float x) { return __builtin_bit_cast(unsigned, x); }
inline float rsqrtf(float x) { return 1 / __builtin_sqrtf(x); }
inline float __fdividef(float a, float b) { return a / b; }
inline float __fmul_rn(float a, float b) { return a * b; }
inline float __uint_as_float(unsigned bits) { return __builtin_bit_cast(float, bits); }
inline unsigned mask_and_set(unsigned bits, unsigned mask, unsigned set) { return (bits & mask) | set; }
template <typename Value> void store_if(bool condition, Value* place, Value value) { if (condition) *place = value; }
inline void prefetch(const void*) {}
inline void prefetch_to_l2(const void*) {}
inline char* shared_memory() { return emulator::self->block->shared; }

inline unsigned __byte_perm(unsigned low, unsigned high, unsigned choices) {
  const unsigned long bytes = low | (unsigned long)high << 32;
  unsigned result = 0;
  for (int i = 0; i < 4; ++i) result |= (bytes >> 8 * (choices >> 4 * i & 7) & 0xff) << 8 * i;
  return result;
}

template <bool BF16 = BFLOAT16>
float to_float(Scalar bits) {
  return BF16 ? __uint_as_float(bits << 16) : __builtin_bit_cast(_Float16, bits);
}
template <bool BF16>
Pair to_scalar(float x) {
  const unsigned bits = __float_as_uint(x);
  if (BF16) return x != x ? 0x7fff : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
  return __builtin_bit_cast(Scalar, _Float16(x));
}
template <bool BF16 = BFLOAT16>
float2 to_floats(Pair pair) { return {to_float<BF16>(pair), to_float<BF16>(pair >> 16)}; }
template <bool BF16 = BFLOAT16>
Pair to_pair(float first, float second) { return to_scalar<BF16>(first) | to_scalar<BF16>(second) << 16; }

inline Pair multiply_add_halves(Pair a, Pair b, Pair c) {
  const float2 x = to_floats<false>(a), y = to_floats<false>(b), z = to_floats<false>(c);
  return to_pair<false>(x.x * y.x + z.x, x.y * y.y + z.y);
}
inline Pair subtract_halves(Pair a, Pair b) { return multiply_add_halves(b, 0xbc00bc00, a); }

inline Pair subtract_pairs(Pair a, Pair b) {
  return to_pair(to_floats(a).x - to_floats(b).x, to_floats(a).y - to_floats(b).y);
}

inline Pair multiply_pairs(Pair a, Pair b) {
  return to_pair(to_floats(a).x * to_floats(b).x, to_floats(a).y * to_floats(b).y);
}

template <int HALF>
Pair broadcast(Pair pair) { return Scalar(pair >> 16 * HALF) * 0x10001u; }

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

template <typename Integer> Integer atomicAdd(Integer* sum, Integer value) { return (*sum += value) - value; }
template <typename Integer> void atomicOr(Integer* bits, Integer value) { *bits |= value; }
template <typename Integer> void atomicMax(Integer* most, Integer value) { *most = max(*most, value); }

inline unsigned atomicInc(unsigned* counter, unsigned limit) {
  const unsigned old = *counter;
  *counter = old >= limit ? 0 : old + 1;
  return old;
}

template <typename Value>
Value __shfl_sync(unsigned, Value value, int lane) {
  Value* values = reinterpret_cast<Value*>(emulator::warp().values[emulator::turn()]);
  values[emulator::lane()] = value;
  __syncwarp();
  return values[lane];
}

template <typename Value>
Value __shfl_xor_sync(unsigned lanes, Value value, int distance) {
  return __shfl_sync(lanes, value, emulator::lane() ^ distance);
}

inline unsigned warp_max(unsigned value) {
  for (int distance = 1; distance < 32; distance *= 2) value = max(value, __shfl_xor_sync(~0u, value, distance));
  return value;
}

inline unsigned warp_sum(unsigned value) {
  for (int distance = 1; distance < 32; distance *= 2) value += __shfl_xor_sync(~0u, value, distance);
  return value;
}

inline bool __any_sync(unsigned, bool vote) {
  float* votes = emulator::warp().values[emulator::turn()];
  votes[emulator::lane()] = vote;
  __syncwarp();
  for (int lane = 0; lane < 32; ++lane) vote |= votes[lane] != 0;
  return vote;
}

// A product's inputs are kept as floats, two for each 16 bits. Of a scalar, the second is zero.
enum Operand { F16_OPERAND, BF16_OPERAND, INT8_OPERAND, E4M3_OPERAND };

inline float from_e4m3(unsigned char bits) {
  const int exponent = bits >> 3 & 15, mantissa = bits & 7;
  if (exponent == 15 && mantissa == 7) return __builtin_nanf("");
  const float magnitude = exponent ? (8 + mantissa << exponent) / 1024.f : mantissa / 512.f;
  return bits & 128 ? -magnitude : magnitude;
}

// To the nearest, with ties to the even code, and saturating.
inline unsigned to_e4m3(float x) {
  if (x != x) return 0x7f;
  const float size = __builtin_fabsf(x);
  unsigned code = 0;
  for (unsigned bit = 64; bit; bit /= 2) {  // a binary search
    const unsigned next = code | bit;
    if (next > 0x7e) continue;
    const float middle = (from_e4m3(next - 1) + from_e4m3(next)) / 2;
    if (size > middle || (size == middle && next % 2 == 0)) code = next;
  }
  return code | (x < 0 ? 128 : 0);
}
inline unsigned to_e4m3_pair(float first, float second) { return to_e4m3(first) | to_e4m3(second) << 8; }

inline void put(float* four, Pair pair, Operand kind) {
  for (int i = 0; i < 4; ++i) {
    const float scalar = kind == BF16_OPERAND ? to_float<true>(pair >> 8 * i) : to_float<false>(pair >> 8 * i);
    if (kind == E4M3_OPERAND) four[i] = from_e4m3(pair >> 8 * i);
    else four[i] = kind == INT8_OPERAND ? (signed char)(pair >> 8 * i) : i % 2 ? 0 : scalar;
  }
}

inline float dot(const float* a, const float* b, int count) {
  using Four __attribute__((vector_size(16), aligned(4))) = float;
  Four sums = {};
  for (int k = 0; k < count; k += 4) sums += *(const Four*)(a + k) * *(const Four*)(b + k);
  return sums[0] + sums[1] + sums[2] + sums[3];
}

inline auto share_fragment(const Pair (&fragment)[4], Operand kind) {
  const auto a = emulator::warp().a[emulator::turn()];
  const int g = emulator::lane() / 4, t = emulator::lane() % 4;
  for (int i = 0; i < 4; ++i) put(&a[g + i % 2 * 8][4 * t + i / 2 * 16], fragment[i], kind);
  return a;
}

#if __CUDA_ARCH__ < 750

__attribute__((noinline)) inline void mma_8x8x4(float (&c)[8], Pair a0, Pair a1, Pair b0, Pair b1) {
  const auto a = emulator::warp().a[emulator::turn()], b = emulator::warp().b[emulator::turn()];
  const int lane = emulator::lane(), product = 8 * (lane / 4 % 4), mine = lane % 4 + (lane < 16 ? 0 : 4);
  put(&a[mine][product], a0, F16_OPERAND), put(&a[mine][product + 4], a1, F16_OPERAND);
  put(&b[mine][product], b0, F16_OPERAND), put(&b[mine][product + 4], b1, F16_OPERAND);
  __syncwarp();
  for (int i = 0; i < 8; ++i) {
    const int row = (lane & 1) + (i & 2) + (lane < 16 ? 0 : 4), column = (i & 4) + (lane & 2) + (i & 1);
    c[i] += dot(&a[row][product], &b[column][product], 8);
  }
}

#else

template <bool IS_BF16 = BFLOAT16, bool IS_E4M3 = false, typename Sum>
__attribute__((noinline)) void mma(Sum (&c)[4], const Pair (&fragment)[4], Pair b0, Pair b1) {
  const Operand kind = IS_E4M3 ? E4M3_OPERAND : __is_same(Sum, int) ? INT8_OPERAND : Operand(IS_BF16);
  const auto a = share_fragment(fragment, kind);
  const auto b = emulator::warp().b[emulator::turn()];
  const int g = emulator::lane() / 4, t = emulator::lane() % 4;
  put(&b[g][4 * t], b0, kind), put(&b[g][4 * t + 16], b1, kind);
  __syncwarp();
  for (int i = 0; i < 4; ++i) c[i] += Sum(dot(a[g + i / 2 * 8], b[2 * t + i % 2], 32));
}

// An unsigned byte is its low seven bits, less its top bit as a signed byte.
inline void mma_unsigned(int (&c)[4], const Pair (&a)[4], Pair b0, Pair b1) {
  int top[4] = {};
  mma(c, {a[0] & 0x7f7f7f7f, a[1] & 0x7f7f7f7f, a[2] & 0x7f7f7f7f, a[3] & 0x7f7f7f7f}, b0, b1);
  mma(top, {a[0] & 0x80808080, a[1] & 0x80808080, a[2] & 0x80808080, a[3] & 0x80808080}, b0, b1);
  for (int i = 0; i < 4; ++i) c[i] -= top[i];
}

inline void mma_e4m3(float (&c)[4], const Pair (&a)[4], Pair b0, Pair b1) { mma<false, true>(c, a, b0, b1); }

template <int COUNT>
__attribute__((noinline)) void load_matrices(Pair (&matrices)[COUNT], const void* row, bool transposed = false) {
  emulator::require_aligned(row, 16);
  const void** rows = emulator::warp().addresses[emulator::turn()];
  const int g = emulator::lane() / 4, t = emulator::lane() % 4;
  rows[emulator::lane()] = row;
  __syncwarp();
  for (int i = 0; i < COUNT; ++i) {
    const auto at = [&](int r, int c) -> Pair { return static_cast<const Scalar*>(rows[8 * i + r])[c]; };
    matrices[i] = transposed ? at(2 * t, g) | at(2 * t + 1, g) << 16 : at(g, 2 * t) | at(g, 2 * t + 1) << 16;
  }
}

template <int COUNT>
void load_matrices_transposed(Pair (&matrices)[COUNT], const void* row) { load_matrices(matrices, row, true); }

#endif

// A copy spoils its destination at once and lands only when waited for: both ends of what the hardware may do.
inline void copy_async(void* destination, const void* source, bool valid, int bytes = 16) {
  emulator::Fiber& fiber = *emulator::self;
  emulator::require_aligned(destination, bytes), emulator::require_aligned(source, bytes);
  memset(destination, 0xff, bytes);
  fiber.copies[fiber.pending++] = {destination, valid ? source : nullptr, fiber.groups, bytes};
}

inline void copy_word_async(unsigned* to, const unsigned* from, bool valid) { copy_async(to, from, valid, 4); }

inline void commit_copies() { ++emulator::self->groups; }

template <int PENDING>
void wait_for_copies() {
  emulator::Fiber& fiber = *emulator::self;
  int kept = 0;
  for (int i = 0; i < fiber.pending; ++i) {
    const emulator::Copy copy = fiber.copies[i];
    if (copy.group >= fiber.groups - PENDING) fiber.copies[kept++] = copy;
    else if (copy.source) memcpy(copy.destination, copy.source, copy.bytes);
    else memset(copy.destination, 0, copy.bytes);
  }
  fiber.pending = kept;
}
