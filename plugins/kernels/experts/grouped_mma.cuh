// One linear of every chosen expert: gemm_mma.cuh, where each block of rows finds its own expert's weights.
// The grid is (tiles or pairs, feature blocks). N is one expert's, and a whole number of tiles.
#pragma once
#include "experts/routed.cuh"
#include "gemm/gemm_mma.cuh"

template <typename Config>
struct GroupedMma : GemmMma<Config, Config::EXPERTS> {
  using Base = GemmMma<Config, Config::EXPERTS>;
  using Base::N, Base::ROWS, Base::SORTED, Base::FOLLOWS_ROUTER, Base::TOP_K, Base::FEATURE_TILES, Base::ROW_VECTORS;
  using typename Base::Record;
  static_assert(N % 16 == 0 && Base::SPLIT_K == 1 && (SORTED || ROWS == 1));

  static INLINE void run(const Vector* x, const float2* row_scales, const Record* weights,
                         const float2* feature_scales, const Scalar* bias, Scalar* out, const int* choices,
                         const int* first, const RowTiles* sorted) {
    const int block = blockIdx.x;
    if (FOLLOWS_ROUTER) wait_for_earlier_kernels();
    const RowTile tile =
        SORTED ? sorted->fresh_tile(block) : RowTile{local_expert<Config>(load_from_l2(choices + block), first), 1};
    if (SORTED ? block >= sorted->fresh_count() : tile.expert == NOWHERE) return leave_unused();
    if (FOLLOWS_ROUTER) x -= 1ll * (block - block / TOP_K) * ROW_VECTORS;  // a token's pairs all read its one row
    Base::run(x, row_scales, weights + tile.expert * FEATURE_TILES, feature_scales + tile.expert * (N / 2),
              bias + tile.expert * N, out, nullptr, block * ROWS + tile.rows);
  }
};
