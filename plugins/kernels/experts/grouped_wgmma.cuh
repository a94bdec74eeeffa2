// One linear of every chosen expert, over sorted pairs: gemm_wgmma.cuh, where each output tile has its own expert's
// weights. N is one expert's, and a whole number of tiles.
#pragma once
#include "experts/routed.cuh"
#include "gemm/gemm_wgmma.cuh"

template <typename Config>
struct GroupedWgmma : GemmWgmma<Config, Config::EXPERTS> {
  using Base = GemmWgmma<Config, Config::EXPERTS>;
  using Base::N, Base::ROWS, Base::BLOCK_TILES, Base::FEATURE_BLOCKS;
  using typename Base::Record, typename Base::OutputTile;
  static_assert(N % 16 == 0 && Base::SPLIT_K == 1);

  // Those of one expert are neighbours, so its rows and its weights each cross the memory bus once.
  struct ExpertTiles {
    const RowTiles* sorted;
    int row_blocks = sorted->fresh_count();

    INLINE int count() const { return row_blocks * FEATURE_BLOCKS; }

    INLINE OutputTile operator[](unsigned i) const {
      const int first_row = i / FEATURE_BLOCKS * ROWS;
      const RowTile tile = sorted->fresh_tile(i / FEATURE_BLOCKS);
      return {first_row, first_row + tile.rows, int(i % FEATURE_BLOCKS * BLOCK_TILES), tile.expert};
    }
  };

  static INLINE void run(const TensorMap& x, const float2* row_scales, const Record* weights,
                         const float2* feature_scales, const Scalar* bias, Scalar* out, const RowTiles* sorted) {
    Base::run_tiles(ExpertTiles{sorted}, x, row_scales, weights, feature_scales, bias, out);
  }
};
