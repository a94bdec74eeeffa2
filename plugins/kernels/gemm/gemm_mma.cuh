// A quantised GEMM on `mma`, for every architecture. The grid is (row blocks, feature blocks, SPLIT_K).
//
// Few rows give too few output tiles to fill the card, so K is split as well: among the teams of a block, and among
// SPLIT_K blocks. A team is TEAM_WARPS warps side by side with a copy pipeline of their own.
//
//   chunks ->  | team 0 | team 1 | team 0 | team 1 | team 0 | ...
//              |     split 0     |     split 1     |     split 0 ...
//
// With BULK, TMA brings the weights. No warp then stalls on starting copies while memory is busy.
#pragma once
#include "common/ptx_hopper.cuh"
#include "gemm/by_columns.cuh"
#include "gemm/chunk_product.cuh"
#include "gemm/fixed_point.cuh"

// With STACKED, the weights are those of one linear among that many, which were laid out as one.
template <typename Config, int STACKED = 1>
struct GemmMma : ChunkProduct<Config> {
  using Base = ChunkProduct<Config>;
  using Base::TEAM_WARPS, Base::TEAMS, Base::SPLIT_K, Base::STAGES, Base::BULK, Base::FIXED_POINT, Base::BY_COLUMNS,
      Base::READS_ONCE, Base::SHARED_BYTES, Base::ROWS, Base::TILES, Base::CHUNKS, Base::FEATURE_TILES, Base::ROW_TILES,
      Base::CHUNK_VECTORS, Base::ROW_VECTORS;
  using typename Base::Epilogue, typename Base::Record, typename Base::Codes, typename Base::Accumulators,
      typename Base::Results, typename Base::InputRow;
  using Columns = ColumnChunk<typename Base::Weights, TILES>;

  static constexpr int TEAM_THREADS = 32 * TEAM_WARPS;
  static constexpr int THREADS = TEAMS * TEAM_THREADS;
  static constexpr int BLOCK_TILES = TEAM_WARPS * TILES;
  static constexpr int BLOCK_FEATURES = 16 * BLOCK_TILES;

  struct Stage {
    Record weights[BLOCK_TILES];
    InputRow x[ROWS];
  };

  // A team's sums over its part of the inputs. The padding keeps a warp's stores in distinct banks.
  struct alignas(16) PartialSums {
    float sums[ROWS][BLOCK_FEATURES + 4];

    INLINE void put(const Results& tile, int first_feature) {
      const int lane = threadIdx.x % 32, feature = first_feature + 2 * (lane / 4);
      UNROLL for (int row_tile = 0; row_tile < ROW_TILES; ++row_tile)
        UNROLL for (int i = 0; i < 2; ++i)
          if (const int row = 8 * row_tile + 2 * (lane % 4) + i; ROWS % 8 == 0 || row < ROWS)
            *reinterpret_cast<float2*>(&sums[row][feature]) = {tile[row_tile][i], tile[row_tile][i + 2]};
    }
  };

  struct Shared {
    Barrier filled[TEAMS][STAGES];                  // with BULK
    Digits digits[FIXED_POINT ? THREADS / 32 : 1];  // with FIXED_POINT
    union alignas(128) {
      Stage stages[TEAMS][STAGES];
      Conditional<(TEAMS * SPLIT_K > 1), PartialSums, char> partials[TEAMS];  // for a split
    };
  };
  static_assert(sizeof(Shared) <= SHARED_BYTES);

  static INLINE void copy_weights(Stage& stage, Barrier& filled, const Record* weights, int chunk) {
    constexpr int VECTORS = sizeof(Stage::weights) / 16;
    const int first_tile = blockIdx.y * BLOCK_TILES;
    const int present = min(FEATURE_TILES - first_tile, BLOCK_TILES) * int(sizeof(Record) / 16);
    const Vector* source = reinterpret_cast<const Vector*>(weights + chunk * (STACKED * FEATURE_TILES) + first_tile);
    if constexpr (BULK) {
      if (threadIdx.x % TEAM_THREADS != 0) return;
      barrier_arrive_expecting(&filled, 16 * present);
      copy_bulk(stage.weights, source, 16 * present, &filled, READS_ONCE);
    } else {
      UNROLL for (int base = 0; base < VECTORS; base += TEAM_THREADS) {
        const int i = base + threadIdx.x % TEAM_THREADS;
        if (base + TEAM_THREADS <= VECTORS || i < VECTORS)
          copy_async(reinterpret_cast<Vector*>(stage.weights) + i, source + i,
                     FEATURE_TILES % BLOCK_TILES == 0 || i < present);
      }
    }
  }

  static INLINE void copy_inputs(Stage& stage, const Vector* x, int rows, int chunk) {
    constexpr int ROWS_AT_ONCE = TEAM_THREADS / CHUNK_VECTORS;
    const int vector = threadIdx.x % CHUNK_VECTORS, column = chunk * CHUNK_VECTORS + vector;
    const bool inside = ROW_VECTORS % CHUNK_VECTORS == 0 || column < ROW_VECTORS;
    UNROLL for (int base = 0; base < ROWS; base += ROWS_AT_ONCE) {
      const int row = base + threadIdx.x % TEAM_THREADS / CHUNK_VECTORS;
      if (base + ROWS_AT_ONCE <= ROWS || row < ROWS)
        copy_async(&stage.x[row][vector], x + row * ROW_VECTORS + column, row < rows && inside);
    }
  }

  // Adds up the teams' sums, then the splits', and stores them.
  static INLINE void reduce(const Shared& shared, const Epilogue& epilogue, Workspace* workspace) {
    constexpr int PAIRS = ROWS * BLOCK_FEATURES / 2;
    const int first_row = blockIdx.x * ROWS, block = blockIdx.y * gridDim.x + blockIdx.x;
    float2* exchange = reinterpret_cast<float2*>(workspace->partials) + block * SPLIT_K * PAIRS;
    const auto for_each_pair = [&](auto action) {
      _Pragma("unroll (PAIRS > THREADS ? 4 : 1)") for (int i = threadIdx.x; i < PAIRS; i += THREADS)
        if (const int row = 2 * i / BLOCK_FEATURES; first_row + row < epilogue.rows)
          action(i, row, 2 * i % BLOCK_FEATURES);
    };

    for_each_pair([&](int i, int row, int feature) {
      float2 total = {};
      UNROLL for (int team = 0; team < TEAMS; ++team) {
        const float2 part = *reinterpret_cast<const float2*>(&shared.partials[team].sums[row][feature]);
        total = {total.x + part.x, total.y + part.y};
      }
      if (SPLIT_K == 1) epilogue.store(first_row + row, blockIdx.y * BLOCK_FEATURES + feature, total);
      else exchange[blockIdx.z * PAIRS + i] = total;
    });
    if (SPLIT_K == 1 || !last_to_arrive(&workspace->arrivals[block], SPLIT_K)) return;

    for_each_pair([&](int i, int row, int feature) {
      float2 total = {};
      UNROLL for (int split = 0; split < SPLIT_K; ++split) {
        const float2 part = exchange[split * PAIRS + i];
        total = {total.x + part.x, total.y + part.y};
      }
      epilogue.store(first_row + row, blockIdx.y * BLOCK_FEATURES + feature, total);
    });
  }

  static INLINE void run(const Vector* x, const float2* row_scales, const Record* weights,
                         const float2* feature_scales, const Scalar* bias, Scalar* out, Workspace* workspace,
                         int rows) {
    constexpr int STRIDE = SPLIT_K * TEAMS;
    Shared& shared = *reinterpret_cast<Shared*>(shared_memory());
    const int team = threadIdx.x / TEAM_THREADS, first_tile = threadIdx.x % TEAM_THREADS / 32 * TILES;
    const int first_chunk = blockIdx.z * TEAMS + team, first_row = blockIdx.x * ROWS;
    const int first_feature = blockIdx.y * BLOCK_FEATURES + 16 * first_tile;
    Stage* stages = shared.stages[team];
    Barrier* filled = shared.filled[team];
    x += 1ll * first_row * ROW_VECTORS;
    const auto team_barrier = [&] { TEAM_WARPS == 1 ? __syncwarp() : named_barrier(1 + team, TEAM_THREADS); };

    if constexpr (BULK) {
      if (threadIdx.x % TEAM_THREADS == 0) {
        UNROLL for (int i = 0; i < STAGES; ++i) barrier_init(&filled[i], 1);
        show_shared_writes();
      }
      team_barrier();
    }

    // The weights do not depend on earlier kernels, so the pipeline fills with them while those still run.
    start_next_kernel();
    UNROLL for (int i = 0; i < STAGES; ++i)
      if (const int chunk = first_chunk + i * STRIDE; chunk < CHUNKS)
        copy_weights(stages[i], filled[i], weights, chunk);
    Codes codes[TILES];
    Base::prepare(codes, feature_scales, first_feature);
    if constexpr (BY_COLUMNS)
      if (const int i = threadIdx.x % TEAM_THREADS; i < STAGES) stages[i].x[0][Columns::ZEROS] = {};
    wait_for_earlier_kernels();
    UNROLL for (int i = 0; i < STAGES; ++i) {
      const int chunk = first_chunk + i * STRIDE;
      if (chunk < CHUNKS) copy_inputs(stages[i], x, rows - first_row, chunk);
      commit_copies();
    }

    Accumulators sums[TILES] = {};
    // Every team makes the same number of rounds, though the last may have no chunk for it.
    _Pragma("unroll 1") for (int chunk = first_chunk, slot = 0, lap = 0; chunk - team < CHUNKS; chunk += STRIDE) {
      wait_for_copies<STAGES - 1>();
      team_barrier();
      const bool has_chunk = CHUNKS % TEAMS == 0 || chunk < CHUNKS;
      Conditional<BY_COLUMNS, Columns, char> held;
      if (has_chunk) {
        if constexpr (BULK) barrier_wait(&filled[slot], lap);
        const Record* records = stages[slot].weights + first_tile;
        if constexpr (FIXED_POINT)
          FixedPointChunk(shared.digits[threadIdx.x / 32], stages[slot].x[0]).multiply(sums, codes, records);
        else if constexpr (BY_COLUMNS) held.load(records, stages[slot].x[0]);
        else Base::multiply(sums, codes, records, stages[slot].x);
      }
      const int next = chunk + STAGES * STRIDE;
      if (next - team < CHUNKS) team_barrier();
      if (next < CHUNKS) {
        copy_weights(stages[slot], filled[slot], weights, next);
        copy_inputs(stages[slot], x, rows - first_row, next);
      }
      commit_copies();
      if constexpr (BY_COLUMNS)
        if (has_chunk) held.multiply(sums);
      if (++slot == STAGES) slot = 0, lap ^= 1;
    }
    if constexpr (FIXED_POINT) FixedPointChunk::join_digits(sums);
    if constexpr (BY_COLUMNS) Columns::join_columns(sums);

    const Epilogue epilogue{out, bias, row_scales, feature_scales, rows};
    Results results[TILES];
    epilogue.finish(results, sums, first_row, first_feature);
    if constexpr (STRIDE == 1) {
      epilogue.store(results, first_row, first_feature);
    } else {
      __syncthreads();  // the partial sums take the stages' memory
      UNROLL for (int i = 0; i < TILES; ++i) shared.partials[team].put(results[i], 16 * (first_tile + i));
      __syncthreads();
      reduce(shared, epilogue, workspace);
    }
  }
};
