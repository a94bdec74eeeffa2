// The later cards' tensor-core interface, built from what sm_70 has.
//
// Its one instruction makes four separate 8 x 8 x 4 products, each in eight lanes. Here the four take a quarter of
// the 16 inputs each, so their results must be added up across lanes; a long sum does that once, at its end.
// Operands need no shuffles, because each lane loads the part that the hardware wants from it.
#pragma once
#include "common/ptx.cuh"

// The lane whose operand registers this one holds, in the numbering of `mma`'s layout.
INLINE int operand_lane() {
  const int lane = threadIdx.x % 32;
  return (lane & 16) | (lane & 3) << 2 | (lane >> 2 & 3);
}

// Turns a register that was computed in the layout of a result into one of an operand.
INLINE Pair as_operand(Pair pair) { return __shfl_sync(ALL_LANES, pair, operand_lane()); }

struct Sums {
  float quarters[2][8];  // of rows 0 to 7, and 8 to 15
};

INLINE void mma(Sums& c, const Pair (&a)[4], Pair b0, Pair b1) {
  UNROLL for (int half = 0; half < 2; ++half) mma_8x8x4(c.quarters[half], a[half], a[half + 2], b0, b1);
}

// Keeps one of two values, by a bit of the lane's number, and adds the same one of the lane that differs in that bit.
INLINE float keep_and_add(float clear, float set, int bit) {
  const bool is_set = threadIdx.x & bit;
  return (is_set ? set : clear) + __shfl_xor_sync(ALL_LANES, is_set ? clear : set, bit);
}

// The sums, in `mma`'s layout.
INLINE void settle(float (&c)[4], const Sums& sums) {
  const int g = threadIdx.x % 32 / 4, t = threadIdx.x % 4;
  const int holder = (g & 4) << 2 | (t & 2) << 2 | (g & 2) << 1 | (t & 1) << 1 | (g & 1);
  UNROLL for (int i = 0; i < 4; ++i) {
    const float* parts = &sums.quarters[i / 2][i % 2];
    const float total = keep_and_add(keep_and_add(parts[0], parts[4], 8), keep_and_add(parts[2], parts[6], 8), 4);
    c[i] = __shfl_sync(ALL_LANES, total, holder);
  }
}

template <bool BF16 = false>
INLINE void mma(float (&c)[4], const Pair (&a)[4], Pair b0, Pair b1) {
  Sums sums = {};
  float product[4];
  mma(sums, a, b0, b1);
  settle(product, sums);
  UNROLL for (int i = 0; i < 4; ++i) c[i] += product[i];
}

// There are no int8 tensor cores, but float16 holds every byte exactly, and float32 the sums to its own rounding.
struct Int8Sums : Sums {};

// Two of a register's four signed bytes.
INLINE Pair bytes_to_pair(unsigned bytes, int half) {
  constexpr Pair OFFSET = 0x64806480;  // 1024 + 128
  return subtract_halves(__byte_perm(bytes ^ 0x80808080, 0x64, half ? 0x4342 : 0x4140), OFFSET);
}

INLINE void mma(Int8Sums& c, const unsigned (&a)[4], unsigned b0, unsigned b1) {
  UNROLL for (int half = 0; half < 2; ++half) {
    Pair weights[4];
    UNROLL for (int i = 0; i < 4; ++i) weights[i] = bytes_to_pair(a[i], half);
    mma(static_cast<Sums&>(c), weights, bytes_to_pair(b0, half), bytes_to_pair(b1, half));
  }
}

// The row of shared memory that another lane points at.
INLINE const Scalar* row_of_lane(const void* row, int lane) {
  const int offset = static_cast<const char*>(row) - shared_memory();
  return reinterpret_cast<const Scalar*>(shared_memory() + __shfl_sync(ALL_LANES, offset, lane));
}

template <int COUNT>
INLINE void load_matrices(Pair (&matrices)[COUNT], const void* row) {
  const int g = operand_lane() / 4, t = operand_lane() % 4;
  UNROLL for (int i = 0; i < COUNT; ++i) matrices[i] = reinterpret_cast<const Pair*>(row_of_lane(row, 8 * i + g))[t];
}

template <int COUNT>
INLINE void load_matrices_transposed(Pair (&matrices)[COUNT], const void* row) {
  const int g = operand_lane() / 4, t = operand_lane() % 4;
  UNROLL for (int i = 0; i < COUNT; ++i)
    matrices[i] = row_of_lane(row, 8 * i + 2 * t)[g] | Pair(row_of_lane(row, 8 * i + 2 * t + 1)[g]) << 16;
}
