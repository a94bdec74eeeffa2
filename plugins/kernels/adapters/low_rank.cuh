// What the two kernels of a LoRA update share. Each row of x takes the factors of its own adapter:
//
//   x ---> lora_shrink ---> x A', in SPLITS partial sums ---> lora_expand ---> y + (x A') B'
//
// The host groups the rows into tiles by adapter, so a block reads one adapter and multiplies on tensor cores. The
// linear stacks PARTS modules, such as Q, K and V, and each has RANK rows of A to itself.
//
// Operands go straight from memory to registers, in whole vectors. That permutes the inner axis of a product, which
// does no harm where both sides are permuted alike.
#pragma once
#include "common/common.cuh"

template <typename Config>
struct LowRank : Config {
  using Config::PARTS, Config::RANK, Config::SPLITS;
  static constexpr int WARPS = 8, THREADS = 32 * WARPS;
  static constexpr int TILE_ROWS = 16;

  // A row of `ADAPTER_TILES`. One that pads the step has no rows.
  struct Tile {
    int slot;  // negative for the rows that have no adapter
    int count;
    int rows[TILE_ROWS];
  };

  struct Shrunk {
    float sums[SPLITS][PARTS * RANK];
  };
};
