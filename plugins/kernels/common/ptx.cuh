// One named wrapper per PTX instruction. Differences between architectures end here.
// Constants: BFLOAT16 (a macro, 0 or 1).
#pragma once

using Scalar = unsigned short;  // the bits of one float16 or bfloat16
using Pair = unsigned;          // two of them, the first in the low half

#if BFLOAT16
#define SCALAR_TYPE "bf16"
#else
#define SCALAR_TYPE "f16"
#endif

#define INLINE __device__ __forceinline__
#define UNROLL _Pragma("unroll")

constexpr unsigned ALL_LANES = 0xffffffff;

INLINE char* shared_memory() {
  extern __shared__ __align__(1024) char bytes[];
  return bytes;
}

INLINE unsigned shared_address(const void* pointer) { return unsigned(__cvta_generic_to_shared(pointer)); }

// Arithmetic. Scalars have the model's type, unless BF16 says otherwise.

template <bool BF16 = BFLOAT16>
INLINE float2 to_floats(Pair pair) {
  if constexpr (BF16) return {__uint_as_float(pair << 16), __uint_as_float(pair & 0xffff0000)};
  float2 result;
  asm("{.reg .f16 a, b; mov.b32 {a, b}, %2; cvt.f32.f16 %0, a; cvt.f32.f16 %1, b;}"
      : "=f"(result.x), "=f"(result.y)
      : "r"(pair));
  return result;
}

template <bool BF16 = BFLOAT16>
INLINE Pair to_pair(float first, float second) {
  Pair pair;
#if __CUDA_ARCH__ >= 800
  if constexpr (BF16) asm("cvt.rn.bf16x2.f32 %0, %2, %1;" : "=r"(pair) : "f"(first), "f"(second));
  else asm("cvt.rn.f16x2.f32 %0, %2, %1;" : "=r"(pair) : "f"(first), "f"(second));
#else
  asm("{.reg .f16 a, b; cvt.rn.f16.f32 a, %1; cvt.rn.f16.f32 b, %2; mov.b32 %0, {a, b};}"
      : "=r"(pair)
      : "f"(first), "f"(second));
#endif
  return pair;
}

// These two are float16 in every model.
INLINE Pair subtract_halves(Pair a, Pair b) {
  asm("sub.rn.f16x2 %0, %0, %1;" : "+r"(a) : "r"(b));
  return a;
}

INLINE Pair multiply_add_halves(Pair a, Pair b, Pair c) {
  asm("fma.rn.f16x2 %0, %0, %1, %2;" : "+r"(a) : "r"(b), "r"(c));
  return a;
}

// Half number HALF of a pair, twice. The assembler folds this into the operand of the arithmetic that follows.
template <int HALF>
INLINE Pair broadcast(Pair pair) {
  Pair both;
  if (HALF == 0) asm("{.reg .b16 a, b; mov.b32 {a, b}, %1; mov.b32 %0, {a, a};}" : "=r"(both) : "r"(pair));
  else asm("{.reg .b16 a, b; mov.b32 {a, b}, %1; mov.b32 %0, {b, b};}" : "=r"(both) : "r"(pair));
  return both;
}

// (value - zero) * scale, where zero and scale are half number HALF of their pairs.
template <int HALF>
INLINE Pair shift_and_scale(Pair value, Pair zeros, Pair scales) {
  const Pair zero = broadcast<HALF>(zeros), scale = broadcast<HALF>(scales);
#if BFLOAT16 && __CUDA_ARCH__ < 900  // which has no bfloat16 sub or mul
  constexpr Pair MINUS_ONE = 0xbf80bf80, MINUS_ZERO = 0x80008000;
  asm("fma.rn.bf16x2 %0, %1, %2, %0;" : "+r"(value) : "r"(zero), "r"(MINUS_ONE));
  asm("fma.rn.bf16x2 %0, %0, %1, %2;" : "+r"(value) : "r"(scale), "r"(MINUS_ZERO));
#else
  asm("sub.rn." SCALAR_TYPE "x2 %0, %0, %1;" : "+r"(value) : "r"(zero));
  asm("mul.rn." SCALAR_TYPE "x2 %0, %0, %1;" : "+r"(value) : "r"(scale));
#endif
  return value;
}

INLINE Pair subtract_pairs(Pair a, Pair b) {
#if BFLOAT16 && __CUDA_ARCH__ < 900
  constexpr Pair MINUS_ONE = 0xbf80bf80;
  asm("fma.rn.bf16x2 %0, %1, %2, %0;" : "+r"(a) : "r"(b), "r"(MINUS_ONE));
#else
  asm("sub.rn." SCALAR_TYPE "x2 %0, %0, %1;" : "+r"(a) : "r"(b));
#endif
  return a;
}

INLINE Pair multiply_pairs(Pair a, Pair b) {
#if BFLOAT16 && __CUDA_ARCH__ < 900
  constexpr Pair MINUS_ZERO = 0x80008000;
  asm("fma.rn.bf16x2 %0, %0, %1, %2;" : "+r"(a) : "r"(b), "r"(MINUS_ZERO));
#else
  asm("mul.rn." SCALAR_TYPE "x2 %0, %0, %1;" : "+r"(a) : "r"(b));
#endif
  return a;
}

// (bits & mask) | set, as one instruction; the compiler would make two.
INLINE unsigned mask_and_set(unsigned bits, unsigned mask, unsigned set) {
  asm("lop3.b32 %0, %0, %1, %2, 0xea;" : "+r"(bits) : "r"(mask), "r"(set));
  return bits;
}

INLINE float fast_exp2(float x) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

INLINE void prefetch(const void* global) { asm volatile("prefetch.global.L1 [%0];" ::"l"(global)); }
INLINE void prefetch_to_l2(const void* global) { asm volatile("prefetch.global.L2 [%0];" ::"l"(global)); }

// Stores to global memory that are predicated, where the compiler might branch around them and what they store.
INLINE void store_if(bool condition, Scalar* place, Scalar value) {
  asm volatile("{.reg .pred p; setp.ne.b32 p, %0, 0; @p st.global.b16 [%1], %2;}" ::"r"(int(condition)), "l"(place),
               "h"(value));
}

INLINE void store_if(bool condition, Pair* place, Pair value) {
  asm volatile("{.reg .pred p; setp.ne.b32 p, %0, 0; @p st.global.b32 [%1], %2;}" ::"r"(int(condition)), "l"(place),
               "r"(value));
}

// Over a whole warp, in one instruction. From sm_80 on.
INLINE unsigned warp_max(unsigned value) {
  asm volatile("redux.sync.max.u32 %0, %0, 0xffffffff;" : "+r"(value));
  return value;
}

INLINE unsigned warp_sum(unsigned value) {
  asm volatile("redux.sync.add.u32 %0, %0, 0xffffffff;" : "+r"(value));
  return value;
}

// Tensor cores

// The type of a product's two inputs.
enum Operand { F16_OPERAND, BF16_OPERAND, INT8_OPERAND, E4M3_OPERAND };

#if __CUDA_ARCH__ < 750

// Four products c[8 x 8] += a[8 x 4] * b[4 x 8]; lanes 4q to 4q + 3, and those 16 on, make number q. With
// r = lane % 4 + lane / 16 * 4, a lane holds row r of a and column r of b, and in c[i] the element at
// row (r & 5) + (i & 2), column (i & 5) + (r & 2). `volta.cuh` builds what follows from this.
INLINE void mma_8x8x4(float (&c)[8], Pair a0, Pair a1, Pair b0, Pair b1) {
  asm volatile("mma.sync.aligned.m8n8k4.row.col.f32.f16.f16.f32 {%0, %1, %2, %3, %4, %5, %6, %7}, {%8, %9}, {%10, %11},"
               " {%0, %1, %2, %3, %4, %5, %6, %7};"
               : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3]), "+f"(c[4]), "+f"(c[5]), "+f"(c[6]), "+f"(c[7])
               : "r"(a0), "r"(a1), "r"(b0), "r"(b1));
}

#else

#define MMA_OPERANDS(kind)                                                \
  " {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"      \
      : "+" kind(c[0]), "+" kind(c[1]), "+" kind(c[2]), "+" kind(c[3])    \
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1)

// c[16 x 8] += a[16 x 16] * b[16 x 8]. With g = lane / 4 and t = lane % 4, a lane holds
//   a: rows g, g + 8, g, g + 8 at columns 2t, 2t, 2t + 8, 2t + 8, and the column after each
//   b: column g at rows 2t and 2t + 8, and the row after each
//   c: row g at columns 2t and 2t + 1, then row g + 8 likewise
template <bool BF16 = BFLOAT16>
INLINE void mma(float (&c)[4], const Pair (&a)[4], Pair b0, Pair b1) {
#if __CUDA_ARCH__ >= 800
  if constexpr (BF16) asm volatile("mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32" MMA_OPERANDS("f"));
  else asm volatile("mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32" MMA_OPERANDS("f"));
#else
  UNROLL for (int half = 0; half < 2; ++half)
    asm volatile("mma.sync.aligned.m16n8k8.row.col.f32.f16.f16.f32 {%0, %1, %2, %3}, {%4, %5}, {%6}, {%0, %1, %2, %3};"
                 : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])
                 : "r"(a[2 * half]), "r"(a[2 * half + 1]), "r"(half ? b1 : b0));
#endif
}

// The same, with two int8 in the place of each scalar.
INLINE void mma(int (&c)[4], const unsigned (&a)[4], unsigned b0, unsigned b1) {
#if __CUDA_ARCH__ >= 800
  asm volatile("mma.sync.aligned.m16n8k32.row.col.s32.s8.s8.s32" MMA_OPERANDS("r"));
#else
  UNROLL for (int i = 0; i < 4; ++i)
    asm volatile("mma.sync.aligned.m8n8k16.row.col.s32.s8.s8.s32 {%0, %1}, {%2}, {%3}, {%0, %1};"
                 : "+r"(c[i % 2 * 2]), "+r"(c[i % 2 * 2 + 1])
                 : "r"(a[i]), "r"(i / 2 ? b1 : b0));
#endif
}

// The same, where a's bytes are unsigned. From sm_80 on.
INLINE void mma_unsigned(int (&c)[4], const unsigned (&a)[4], unsigned b0, unsigned b1) {
  asm volatile("mma.sync.aligned.m16n8k32.row.col.s32.u8.s8.s32" MMA_OPERANDS("r"));
}

#if __CUDA_ARCH__ >= 890

// The same, with two FP8 (E4M3) in the place of each scalar.
INLINE void mma_e4m3(float (&c)[4], const unsigned (&a)[4], unsigned b0, unsigned b1) {
  asm volatile("mma.sync.aligned.m16n8k32.row.col.f32.e4m3.e4m3.f32" MMA_OPERANDS("f"));
}

// The nearest two, the first in the low byte.
INLINE unsigned to_e4m3_pair(float first, float second) {
  unsigned short pair;
  asm("cvt.rn.satfinite.e4m3x2.f32 %0, %2, %1;" : "=h"(pair) : "f"(first), "f"(second));
  return pair;
}

#endif

#define LOAD_MATRICES(order)                                                                    \
  if constexpr (COUNT == 2)                                                                     \
    asm volatile("ldmatrix.sync.aligned.m8n8.x2" order ".shared.b16 {%0, %1}, [%2];"            \
                 : "=r"(matrices[0]), "=r"(matrices[1])                                         \
                 : "r"(shared_address(row))                                                     \
                 : "memory");                                                                   \
  else                                                                                          \
    asm volatile("ldmatrix.sync.aligned.m8n8.x4" order ".shared.b16 {%0, %1, %2, %3}, [%4];"    \
                 : "=r"(matrices[0]), "=r"(matrices[1]), "=r"(matrices[2]), "=r"(matrices[3])   \
                 : "r"(shared_address(row))                                                     \
                 : "memory")

// Two or four 8 x 8 matrices from shared memory. Lane l points at row l % 8 of matrix l / 8.
template <int COUNT>
INLINE void load_matrices(Pair (&matrices)[COUNT], const void* row) {
  LOAD_MATRICES("");
}

template <int COUNT>
INLINE void load_matrices_transposed(Pair (&matrices)[COUNT], const void* row) {
  LOAD_MATRICES(".trans");
}

#endif

// Copies from global to shared memory, which are asynchronous from sm_80 on

// Copies 16 bytes, or writes zeros without touching `source`.
INLINE void copy_async(void* destination, const void* source, bool valid) {
#if __CUDA_ARCH__ >= 800
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(shared_address(destination)), "l"(source),
               "r"(valid ? 16 : 0)
               : "memory");
#else
  *static_cast<uint4*>(destination) = valid ? *static_cast<const uint4*>(source) : uint4{};
#endif
}

INLINE void copy_word_async(unsigned* destination, const unsigned* source, bool valid) {
#if __CUDA_ARCH__ >= 800
  asm volatile("cp.async.ca.shared.global [%0], [%1], 4, %2;" ::"r"(shared_address(destination)), "l"(source),
               "r"(valid ? 4 : 0)
               : "memory");
#else
  *destination = valid ? *source : 0;
#endif
}

INLINE void commit_copies() {
#if __CUDA_ARCH__ >= 800
  asm volatile("cp.async.commit_group;" ::: "memory");
#endif
}

// Waits for this thread's copies, all but those of its last PENDING commits.
template <int PENDING>
INLINE void wait_for_copies() {
#if __CUDA_ARCH__ >= 800
  asm volatile("cp.async.wait_group %0;" ::"n"(PENDING) : "memory");
#endif
}

// Synchronisation

// A barrier for some of a block's warps. Barrier 0 belongs to __syncthreads.
INLINE void named_barrier(int barrier, int threads) {
  asm volatile("bar.sync %0, %1;" ::"r"(barrier), "r"(threads) : "memory");
}

// Dependent launch. A kernel lets the next one start at once, so that it can fetch its weights. The next one must
// wait before it reads what kernels of this step write, and before it writes anything.
INLINE void start_next_kernel() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.launch_dependents;");
#endif
}

INLINE void wait_for_earlier_kernels() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}
