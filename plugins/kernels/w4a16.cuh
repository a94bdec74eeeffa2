// What the W4A16 kernels share: the weight layout, unpacking, and the way out.
// Constants: FEATURES (N), DEPTH (K), GROUP, BIASED, GATED, ROWS (tokens per block), TILES (of features, per warp).
//
// The product is computed transposed, out' = W x', so that weights are the tensor cores' 16-row operand, which may
// come from registers, and tokens the 8-column one, which wastes little when there are few.
//
// Weights lie as [chunk of 128 inputs][tile of 16 features] records; `layouts.py` makes them. Fragment rows g and
// g + 8 hold features 2g and 2g + 1, so a lane ends up with neighbours. With GATED those are a gate and its up.
#pragma once
#include "common.cuh"

constexpr int CHUNK = 128;
constexpr int CHUNKS = ceil_div(DEPTH, CHUNK);
constexpr int FEATURE_TILES = FEATURES / 16;
constexpr int ROW_TILES = ceil_div(ROWS, 8);

struct Record {
  // Word s of a lane is its whole fragment for inputs 16s.. of that half; nibbles i and i + 4 make register i.
  struct alignas(16) Words {
    unsigned steps[4];
  } codes[2][32];

  // For features 2g and 2g + 1. The zeros carry the same offset that unpacking gives the codes.
  struct alignas(8) Grid {
    Pair scales, zeros;
  } grids[CHUNK / GROUP][8];
};

// A lane's share of 64 inputs of one record, on its way from shared memory to the tensor cores.
struct Codes {
  static constexpr int GROUPS = ceil_div(64, GROUP);
  Record::Words words;
  Record::Grid grids[GROUPS];

  INLINE void load(const Record& record, int half) {
    const int lane = threadIdx.x % 32;
    words = record.codes[half][lane];
    UNROLL for (int i = 0; i < GROUPS; ++i) grids[i] = record.grids[half * 64 / GROUP + i][lane / 4];
  }

  // A nibble set into the mantissa of a power of two whose last place is one gives that power plus the code, exactly.
  INLINE void unpack_offset_codes(Pair (&fragment)[4], int step) const {
    const unsigned word = words.steps[step];
    UNROLL for (int i = 0; i < 4; ++i) {
      if (BFLOAT16) fragment[i] = mask_and_set(word >> 4 * i, 0x000f000f, 0x43004300);  // 128 + code
      else if (i % 2 == 0) fragment[i] = mask_and_set(word >> 4 * i, 0x000f000f, 0x64006400);  // 1024 + code
      else fragment[i] = mask_and_set(word >> 4 * (i - 1), 0x00f000f0, 0x54005400);  // 64 + code, saving a shift
    }
  }

  INLINE Record::Grid grid_of(int step) const { return grids[step * 16 / GROUP]; }

  INLINE void unpack_weights(Pair (&fragment)[4], int step) const {
    unpack_offset_codes(fragment, step);
    const Record::Grid grid = grid_of(step);
    UNROLL for (int i = 0; i < 4; i += 2) {
      fragment[i] = shift_and_scale<0>(fragment[i], grid.zeros, grid.scales);
      fragment[i + 1] = shift_and_scale<1>(fragment[i + 1], grid.zeros, grid.scales);
    }
  }
};

// One tile of features by a block's rows, spread over a warp.
using Accumulators = float[ROW_TILES][4];

// Calls action(row, feature within the tile, the sums of that feature and the next) for all that this lane holds.
template <typename Action>
INLINE void for_each_sum(const Accumulators& sums, Action action) {
  const int lane = threadIdx.x % 32;
  UNROLL for (int tile = 0; tile < ROW_TILES; ++tile)
    UNROLL for (int i = 0; i < 2; ++i) {
      const int row = 8 * tile + 2 * (lane % 4) + i;
      if (ROWS % 8 == 0 || row < ROWS) action(row, 2 * (lane / 4), float2{sums[tile][i], sums[tile][i + 2]});
    }
}

struct Output {
  Scalar* out;
  const Pair* bias;
  int rows;

  INLINE void store(int row, int feature, float2 sums) const {
    if (row >= rows || feature >= FEATURES) return;
    if (BIASED) {
      const float2 offsets = to_floats(bias[feature / 2]);
      sums = {sums.x + offsets.x, sums.y + offsets.y};
    }
    const long long pair = 1ll * row * (FEATURES / 2) + feature / 2;
    if (GATED) out[pair] = Scalar(to_pair(swiglu(sums.x, sums.y), 0));
    else reinterpret_cast<Pair*>(out)[pair] = to_pair(sums.x, sums.y);
  }

  // A warp's finished tiles, straight from its registers.
  INLINE void store(const Accumulators (&sums)[TILES], int first_row, int first_feature) const {
    UNROLL for (int tile = 0; tile < TILES; ++tile)
      for_each_sum(sums[tile], [&](int row, int feature, float2 pair) {
        store(first_row + row, first_feature + 16 * tile + feature, pair);
      });
  }
};

// A block's sums over part of the inputs, in shared memory. The padding keeps a warp's stores in distinct banks.
template <int BLOCK_FEATURES>
struct alignas(16) PartialSums {
  float sums[ROWS][BLOCK_FEATURES + 4];

  INLINE void put(const Accumulators& tile, int first_feature) {
    for_each_sum(tile, [&](int row, int feature, float2 pair) {
      *reinterpret_cast<float2*>(&sums[row][first_feature + feature]) = pair;
    });
  }
};
