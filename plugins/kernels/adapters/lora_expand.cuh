// out = y + (x A') B', for a tile of rows and 32 columns in each warp. The grid is (tiles, pieces).
// With a GATE, y has each gate beside its up, as a gated GEMM's weights do, and out is their GLU.
// With IN_PLACE, out is y, so the rows that have no adapter need no work.
#pragma once
#include "adapters/low_rank.cuh"

template <typename Config>
struct LoraExpand : LowRank<Config> {
  using Base = LowRank<Config>;
  using Base::N, Base::PARTS, Base::RANK, Base::SPLITS, Base::GATE, Base::GATE_LIMIT, Base::IN_PLACE, Base::WARPS,
      Base::THREADS, Base::TILE_ROWS, Base::SHARED_BYTES;
  using typename Base::Tile, typename Base::Shrunk;
  static constexpr int SIDES = GATE == Gate::NONE ? 1 : 2;  // gates, and ups
  static constexpr int WIDTH = N / SIDES;

  // Four of the rank's scalars.
  struct alignas(8) Quad {
    Pair pairs[2];
  };

  struct Shared {
    Quad shrunk[TILE_ROWS][PARTS * RANK / 4];
  };
  static_assert(sizeof(Shared) <= SHARED_BYTES);

  static INLINE int part_of(int feature) {
    int part = 0;
    UNROLL for (int i = 0; i < PARTS - 1; ++i) part += feature >= int(Config::part_end(i));
    return part;
  }

  // Adds up the splits, and rounds them to the model's type.
  static INLINE void gather_shrunk(Shared& shared, const Shrunk* shrunk, const Tile& tile, int count) {
    Pair* pairs = reinterpret_cast<Pair*>(shared.shrunk);
    for (int i = threadIdx.x; i < TILE_ROWS * PARTS * RANK / 2; i += THREADS) {
      float2 total = {};
      if (const int row = 2 * i / (PARTS * RANK); row < count)
        UNROLL for (int split = 0; split < SPLITS; ++split) {
          const float2 part = reinterpret_cast<const float2*>(shrunk[tile.rows[row]].sums[split])[i % (PARTS * RANK / 2)];
          total = {total.x + part.x, total.y + part.y};
        }
      pairs[i] = to_pair(total.x, total.y);
    }
  }

  static INLINE void run(const Vector* y, const Shrunk* shrunk, const Quad (*b)[N][RANK / 4], const Tile* tiles,
                         Vector* out) {
    Shared& shared = *reinterpret_cast<Shared*>(shared_memory());
    start_next_kernel();
    const Tile& tile = tiles[blockIdx.x];
    const int slot = tile.slot, count = tile.count;
    if (count == 0 || (IN_PLACE && slot < 0)) return leave_unused();

    // Product number i takes columns 2i and 2i + 1 of each run of eight, so that a lane ends up with a whole run.
    const int first = (blockIdx.y * WARPS + threadIdx.x / 32) * 32, g = operand_lane() / 4, t = operand_lane() % 4;
    const int operand_run = first + g / 2 * 8, lane = threadIdx.x % 32, own_run = first + lane % 4 * 8;
    const bool adapts = slot >= 0 && first < WIDTH;
    Quad factors[SIDES][4];
    const auto load_factors = [&](int quad) {
      UNROLL for (int i = 0; i < 4 * SIDES; ++i) {
        const int feature = i / 4 * WIDTH + operand_run + i % 4 * 2 + g % 2;
        factors[i / 4][i % 4] = adapts && operand_run < WIDTH ? b[slot][feature][quad + t] : Quad{};
      }
    };
    load_factors(0);
    const int rows[2] = {tile.rows[lane / 4], tile.rows[lane / 4 + 8]};
    const auto holds = [&](int half) { return lane / 4 + 8 * half < count && own_run < WIDTH; };
    wait_for_earlier_kernels();

    Vector products[2][SIDES] = {};
    UNROLL for (int i = 0; i < 2 * SIDES; ++i)
      if (holds(i / SIDES))
        products[i / SIDES][i % SIDES] = y[(1ll * rows[i / SIDES] * N + own_run * SIDES) / 8 + i % SIDES];
    if (slot >= 0) gather_shrunk(shared, shrunk, tile, count);
    __syncthreads();

    float updates[SIDES][4][4] = {};
    for (int quad = 0; adapts && quad < RANK / 4; quad += 4) {
      if (quad) load_factors(quad);
      UNROLL for (int side = 0; side < SIDES; ++side) {
        // Where a module ends among the warp's columns, each side of that edge takes a turn.
        const int own_part = part_of(side * WIDTH + operand_run);
        const int last_part = part_of(side * WIDTH + min(first + 31, WIDTH - 1));
        for (int part = part_of(side * WIDTH + first); part <= last_part; ++part) {
          const int at = part * RANK / 4 + quad + t;
          const Quad upper = shared.shrunk[g][at], lower = shared.shrunk[g + 8][at];
          const Pair operand[4] = {upper.pairs[0], lower.pairs[0], upper.pairs[1], lower.pairs[1]};
          UNROLL for (int i = 0; i < 4; ++i) {
            const Quad factor = part == own_part ? factors[side][i] : Quad{};
            mma(updates[side][i], operand, factor.pairs[0], factor.pairs[1]);
          }
        }
      }
    }

    UNROLL for (int half = 0; half < 2; ++half) {
      const auto updated = [&](int side, int column) {
        const int at = column * SIDES + side;
        const float2 pair = to_floats(products[half][at / 8].pairs[at % 8 / 2]);
        return (at % 2 ? pair.y : pair.x) + updates[side][column / 2][2 * half + column % 2];
      };
      const auto result = [&](int column) {
        if constexpr (GATE == Gate::NONE) return updated(0, column);
        else return glu<GATE>(updated(0, column), updated(1, column), GATE_LIMIT);
      };
      Vector results;
      UNROLL for (int i = 0; i < 4; ++i) results.pairs[i] = to_pair(result(2 * i), result(2 * i + 1));
      if (holds(half)) out[(1ll * rows[half] * WIDTH + own_run) / 8] = results;
    }
  }
};
