// What the prefill kernels share: which rows a block and a warp take, loading queries, and storing results.
// The grid is (KV_HEADS, (tokens * GROUP) / BLOCK_ROWS + sequences), which has a few blocks to spare.
//
// WARPS hold queries, in TILES of TILE_ROWS rows each, and take KEYS keys in each round.
// A row is one query head of one token. A group's heads are neighbouring rows, so they share each KV tile.
#pragma once
#include "attention/flash.cuh"

template <typename Config>
struct Prefill : Flash<Config> {
  using Base = Flash<Config>;
  using Base::WARPS, Base::TILES, Base::KEYS, Base::HEADS, Base::GROUP, Base::HEAD_VECTORS, Base::load_gain, Base::PAGE,
      Base::window_start, Base::denominator, Base::TILE_ROWS, Base::GATED;
  using typename Base::Head, typename Base::QkvRow, typename Base::SpreadHead, typename Base::Rotation,
      typename Base::SharedHead, typename Base::AxisPositions;

  static constexpr int WARP_ROWS = TILE_ROWS * TILES;
  static constexpr int BLOCK_ROWS = WARPS * WARP_ROWS;

  using Accumulator = typename Base::template Attention<TILES>;

  // Rows count from the sequence's first new token.
  struct Share {
    int sequence, first_token, history, rows, block_row;

    INLINE Share(const int* positions, const int* query_starts, int sequences) {
      const int block = gridDim.y - 1 - blockIdx.y;  // late rows see the most keys, so they start first
      const auto first_block = [&](int i) { return query_starts[i] * GROUP / BLOCK_ROWS + i; };
      sequence = find_sequence(sequences, block, first_block);
      first_token = query_starts[sequence];
      const int tokens = query_starts[sequence + 1] - first_token;
      rows = tokens > 1 ? tokens * GROUP : 0;  // a single token is attention_decode.cuh's
      block_row = (block - first_block(sequence)) * BLOCK_ROWS;
      history = rows ? positions[first_token] : 0;
    }

    INLINE bool is_spare() const { return block_row >= rows; }
    INLINE int warp_row() const { return block_row + threadIdx.x / 32 * WARP_ROWS; }
    INLINE int keys_seen_by(int row) const { return history + min(row, rows - 1) / GROUP + 1; }
    INLINE int first_key() const { return window_start(keys_seen_by(block_row) - 1) / PAGE * PAGE; }
    INLINE int block_keys() const { return keys_seen_by(block_row + BLOCK_ROWS - 1); }
    INLINE int warp_keys() const { return keys_seen_by(warp_row() + WARP_ROWS - 1); }

    INLINE const int* page_numbers(const int* table, int width) const {
      return Base::page_numbers(table, width, sequence, history);
    }

    // Whether any of this warp's rows must not see all of the round that starts at `key`.
    INLINE bool masks(int key) const {
      return key + KEYS > keys_seen_by(warp_row()) || key < window_start(warp_keys() - 1);
    }

    INLINE auto visible_from(int key) const {
      return [this, key](int tile, int half) {
        return keys_seen_by(warp_row() + TILE_ROWS * tile + 8 * half + threadIdx.x % 32 / 4) - key;
      };
    }

    // Normalised and turned. Here and in `store`, `queries` are the warp's own rows, and the whole warp must call.
    // Rows past the last may be left holding anything, since no row affects another.
    INLINE void load_queries(SharedHead* queries, const QkvRow* qkv, const Head* q_gain,
                             const AxisPositions* by_axis) const {
      constexpr int RUN = GROUP % TILE_ROWS ? GROUP & -GROUP : TILE_ROWS;  // rows that are sure to be of one token
      const SpreadHead gain = load_gain(q_gain);
      _Pragma("unroll 1") for (int tile = 0; tile < TILES && warp_row() + TILE_ROWS * tile < rows; ++tile) {
        const auto row = [&](int i) -> unsigned { return min(warp_row() + TILE_ROWS * tile + i, rows - 1); };
        SpreadHead heads[TILE_ROWS];
        UNROLL for (int i = 0; i < TILE_ROWS; ++i) heads[i].load(qkv[token_of(row(i))].query(head_of(row(i))));
        UNROLL for (int first = 0; first < TILE_ROWS; first += RUN) {
          const Rotation rotation(history + row(first) / GROUP, by_axis + token_of(row(first)));
          UNROLL for (int i = first; i < first + RUN; ++i) rotation.apply(heads[i], gain);
        }
        UNROLL for (int i = 0; i < TILE_ROWS; ++i) heads[i].store(queries[TILE_ROWS * tile + i]);
      }
      __syncwarp();
    }

    // The results pass through the queries' memory, so that they leave in whole vectors.
    INLINE void store(const Accumulator& attention, SharedHead* queries, const QkvRow* qkv, const Scalar* sinks,
                      Head* out) const {
      const int lane = threadIdx.x % 32;
      __syncwarp();
      UNROLL for (int tile = 0; tile < TILES; ++tile)
        UNROLL for (int half = 0; half < TILE_ROWS / 8; ++half) {
          const int row = TILE_ROWS * tile + 8 * half + lane / 4;
          const float total = attention.total(tile, half), peak = attention.peaks[tile][half];
          const float scale = __fdividef(1, denominator(total, peak, sinks, head_of(warp_row() + row)));
          Head& result = queries[row];
          UNROLL for (int i = 0; i < HEAD_VECTORS; ++i) {
            const float* pair = attention.sums_of(tile, half, i);
            result.vectors[i].pairs[lane % 4] = to_pair(pair[0] * scale, pair[1] * scale);
          }
        }
      __syncwarp();
      UNROLL for (int base = 0; base < WARP_ROWS * HEAD_VECTORS; base += 32) {
        const unsigned i = base + lane, vector = i % HEAD_VECTORS;
        if (const int row = warp_row() + i / HEAD_VECTORS; row < rows) {
          Vector result = queries[i / HEAD_VECTORS].vectors[vector];
          if constexpr (GATED) {
            const Vector gates = qkv[token_of(row)].gate(head_of(row)).vectors[vector];
            UNROLL for (int j = 0; j < 4; ++j)
              result.pairs[j] = Base::gated(to_floats(result.pairs[j]), gates.pairs[j]);
          }
          out[token_of(row) * HEADS + head_of(row)].vectors[vector] = result;
        }
      }
    }

   private:
    INLINE int token_of(unsigned row) const { return first_token + row / GROUP; }
    static INLINE int head_of(unsigned row) { return blockIdx.x * GROUP + row % GROUP; }
  };
};
