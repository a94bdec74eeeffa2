// A quantised GEMM on Hopper's `wgmma`. The grid is (blocks, 1, SPLIT_K), and blocks take output tiles in turn.
//
// One thread feeds a ring of stages through TMA. WARPGROUPS of four warps unpack weights into
// registers and multiply them with activations that stay in shared memory. With SPLIT_K > 1 a cluster splits K for one
// output tile, and its blocks send each other their parts to add up.
#pragma once
#include "gemm/gemm.cuh"
#include "common/ptx_hopper.cuh"

// With STACKED, the weights are those of that many linears, which were laid out as one.
template <typename Config, int STACKED = 1>
struct GemmWgmma : Gemm<Config> {
  using Base = Gemm<Config>;
  using Base::WARPGROUPS, Base::SPLIT_K, Base::STAGES, Base::BLOCKS_PER_SM, Base::LOADER_THREADS, Base::SHARED_BYTES,
      Base::N, Base::ROWS, Base::TILES, Base::CHUNKS, Base::FEATURE_TILES, Base::ROW_TILES, Base::CHUNK_VECTORS,
      Base::STEPS;
  using typename Base::Epilogue, typename Base::Record, typename Base::Codes, typename Base::Accumulators,
      typename Base::Results, typename Base::Weights, typename Base::Activations;

  static constexpr int BOXES = CHUNK_VECTORS / 8;  // in a chunk of x; each is 128 bytes wide
  static constexpr int WORKERS = 128 * WARPGROUPS;
  static constexpr int BLOCK_TILES = 4 * WARPGROUPS * TILES;
  static constexpr int BLOCK_FEATURES = 16 * BLOCK_TILES;
  static constexpr int FEATURE_BLOCKS = ceil_div(N, BLOCK_FEATURES);

  // A worker's sums are fragments of 16 features by 8 rows. With a split, the cluster's blocks own them in turn.
  static constexpr int FRAGMENTS = TILES * ROW_TILES;
  static constexpr int MOST_OWNED = ceil_div(FRAGMENTS, SPLIT_K);

  // Only a whole warpgroup can hand its registers to the workers.
  static constexpr bool SHIFT_REGISTERS = LOADER_THREADS == 128;
  static constexpr int LOADER_REGISTERS = 24;
  static constexpr int WORKER_REGISTERS = worker_registers(WARPGROUPS, BLOCKS_PER_SM, LOADER_REGISTERS);

  struct Stages {
    Scalar x[STAGES][BOXES][ROWS][64];  // each box starts on a multiple of 1024 bytes, as its swizzle needs
    Record weights[STAGES][BLOCK_TILES];
  };

  struct Shared {
    union {
      Stages stages;
      float4 parts[SPLIT_K > 1 ? MOST_OWNED : 1][SPLIT_K][WORKERS];  // of the fragments that it owns, from each block
    };
    Barrier filled[STAGES], drained[STAGES], received;
  };
  static_assert(sizeof(Shared) <= SHARED_BYTES && SPLIT_K <= CHUNKS);

  // A place in the ring, and the parity of the lap.
  struct Slot {
    int index = 0, lap = 0;

    INLINE void advance() {
      if (++index == STAGES) index = 0, lap ^= 1;
    }
  };

  // Up to ROWS by BLOCK_FEATURES of one linear's output. No row from `end_row` on is stored.
  struct OutputTile {
    int first_row, end_row, first_tile, linear;
  };

  // A dense linear's. Those that share weights are neighbours, so they run together and the weights cross the memory
  // bus once.
  struct DenseTiles {
    int rows, row_blocks = ceil_div(rows, ROWS);

    INLINE int count() const { return row_blocks * FEATURE_BLOCKS; }
    INLINE OutputTile operator[](int i) const { return {i % row_blocks * ROWS, rows, i / row_blocks * BLOCK_TILES, 0}; }
  };

  // This block's run of chunks.
  struct Share {
    int first_chunk = SPLIT_K == 1 ? 0 : blockIdx.z * CHUNKS / SPLIT_K;
    int chunks = SPLIT_K == 1 ? CHUNKS : (blockIdx.z + 1) * CHUNKS / SPLIT_K - first_chunk;
  };

  template <typename Tiles>
  static INLINE void load(Shared& shared, const Tiles& tiles, const TensorMap* x, const Record* weights) {
    const Share share;
    const auto copy_weights = [&](int slot, const OutputTile& tile, int chunk) {
      const int bytes = min(BLOCK_TILES, FEATURE_TILES - tile.first_tile) * sizeof(Record);
      barrier_arrive_expecting(&shared.filled[slot], bytes + sizeof(shared.stages.x[0]));
      const Record* source =
          weights + ((share.first_chunk + chunk) * STACKED + tile.linear) * FEATURE_TILES + tile.first_tile;
      copy_bulk(shared.stages.weights[slot], source, bytes, &shared.filled[slot], Base::READS_ONCE);
    };

    // The weights do not depend on earlier kernels, so the ring fills with them while those still run.
    prefetch_tensor_map(x);
    int ahead = min(STAGES, share.chunks);
    for (int chunk = 0; chunk < ahead; ++chunk) copy_weights(chunk, tiles[blockIdx.x], chunk);
    wait_for_earlier_kernels();

    Slot slot;
    for (int index = blockIdx.x; index < tiles.count(); index += gridDim.x, ahead = 0) {
      const OutputTile tile = tiles[index];
      _Pragma("unroll 1") for (int chunk = 0; chunk < share.chunks; ++chunk, slot.advance()) {
        if (chunk >= ahead) {
          barrier_wait(&shared.drained[slot.index], slot.lap ^ 1);
          copy_weights(slot.index, tile, chunk);
        }
        UNROLL for (int box = 0; box < BOXES; ++box) {
          const int column = 64 * ((share.first_chunk + chunk) * BOXES + box);
          copy_box(shared.stages.x[slot.index][box], x, column, tile.first_row, &shared.filled[slot.index]);
        }
      }
    }
  }

  // Starts that step of the slot's chunk.
  template <Start START = ADD>
  static INLINE void product(Accumulators& sums, const Pair (&weights)[4], const Shared& shared, const Slot& slot,
                             int step) {
    const int bytes_on = step / 4 * sizeof(shared.stages.x[0][0]) + step % 4 * 32;
    wgmma<Activations::OPERAND, START>(sums, weights, shared.stages.x[slot.index], bytes_on);
  }

  // While the tensor cores work on one half of a chunk, the next half is unpacked into a second set of registers.
  static INLINE void multiply(Accumulators (&sums)[TILES], Codes (&codes)[TILES], Shared& shared, Slot& slot,
                              int chunks) {
    const int first_tile = threadIdx.x / 32 * TILES;
    pin(sums);
    int previous = 0;
    _Pragma("unroll 1") for (int chunk = 0; chunk < chunks; ++chunk, previous = slot.index, slot.advance()) {
      barrier_wait(&shared.filled[slot.index], slot.lap);
      UNROLL for (int half = 0; half < 2; ++half) {
        Pair weights[TILES][STEPS][4];
        UNROLL for (int tile = 0; tile < TILES; ++tile) {
          codes[tile].load(shared.stages.weights[slot.index][first_tile + tile], half);
          UNROLL for (int step = 0; step < STEPS; ++step) codes[tile].unpack_weights(weights[tile][step], step);
        }
        pin(weights);
        begin_products();
        UNROLL for (int step = 0; step < STEPS; ++step)
          UNROLL for (int tile = 0; tile < TILES; ++tile)
            product(sums[tile], weights[tile][step], shared, slot, STEPS * half + step);
        commit_products();
        wait_for_products<1>();
        if (half == 0 && chunk > 0) barrier_arrive(&shared.drained[previous]);
      }
    }
    wait_for_products<0>();
    pin(sums);
    barrier_arrive(&shared.drained[previous]);
  }

  // For Scaling::PER_CHUNK. While one warpgroup scales its sums, the other has the tensor cores. The tiles take turns
  // with one set of registers for a chunk's sums.
  static INLINE void multiply_and_promote(Accumulators (&sums)[TILES], Shared& shared, Slot& slot, int chunks) {
    const int first_tile = threadIdx.x / 32 * TILES;
    Accumulators of_chunk = {};
    _Pragma("unroll 1") for (int chunk = 0; chunk < chunks; ++chunk, slot.advance()) {
      barrier_wait(&shared.filled[slot.index], slot.lap);
      UNROLL for (int tile = 0; tile < TILES; ++tile) {
        Codes codes;
        Pair weights[2 * STEPS][4];
        UNROLL for (int half = 0; half < 2; ++half) {
          codes.load(shared.stages.weights[slot.index][first_tile + tile], half);
          UNROLL for (int step = 0; step < STEPS; ++step) codes.unpack_weights(weights[STEPS * half + step], step);
        }
        pin(weights), pin(of_chunk);
        begin_products();
        product<REPLACE>(of_chunk, weights[0], shared, slot, 0);
        UNROLL for (int step = 1; step < 2 * STEPS; ++step) product(of_chunk, weights[step], shared, slot, step);
        commit_products();
        wait_for_products<0>();
        pin(of_chunk);
        if (tile == TILES - 1) barrier_arrive(&shared.drained[slot.index]);
        Base::promote(sums[tile], of_chunk, codes.scales);
      }
    }
  }

  static INLINE int owned_fragments() { return ceil_div(FRAGMENTS - blockIdx.z, SPLIT_K); }

  // Each worker sends every fragment to its twin in the block that owns it, and adds up and stores those sent to it.
  static INLINE void reduce(const Results (&results)[TILES], Shared& shared, const Epilogue& epilogue, int first_row,
                            int first_feature) {
    cluster_barrier();  // the parts take the stages' memory
    UNROLL for (int i = 0; i < FRAGMENTS; ++i)
      store_to_peer(&shared.parts[i / SPLIT_K][blockIdx.z][threadIdx.x], results[i / ROW_TILES][i % ROW_TILES],
                    &shared.received, i % SPLIT_K);
    barrier_wait(&shared.received, 0);

    const int lane = threadIdx.x % 32;
    UNROLL for (int owned = 0; owned < MOST_OWNED; ++owned) {
      const unsigned i = owned * SPLIT_K + blockIdx.z;
      if (FRAGMENTS % SPLIT_K != 0 && i >= FRAGMENTS) break;
      float4 total = {};
      UNROLL for (int split = 0; split < SPLIT_K; ++split) {
        const float4 part = shared.parts[owned][split][threadIdx.x];
        total = {total.x + part.x, total.y + part.y, total.z + part.z, total.w + part.w};
      }
      const int row = first_row + i % ROW_TILES * 8 + 2 * (lane % 4);
      const int feature = first_feature + i / ROW_TILES * 16 + 2 * (lane / 4);
      epilogue.store(row, feature, {total.x, total.z});
      epilogue.store(row + 1, feature, {total.y, total.w});
    }
  }

  static INLINE void run(const TensorMap& x, const float2* row_scales, const Record* weights,
                         const float2* feature_scales, const Scalar* bias, Scalar* out, int rows) {
    run_tiles(DenseTiles{rows}, x, row_scales, weights, feature_scales, bias, out);
  }

  template <typename Tiles>
  static INLINE void run_tiles(const Tiles& tiles, const TensorMap& x, const float2* row_scales, const Record* weights,
                               const float2* feature_scales, const Scalar* bias, Scalar* out) {
    Shared& shared = *reinterpret_cast<Shared*>(shared_memory());
    const Share share;
    start_next_kernel();
    if (blockIdx.x >= tiles.count()) return leave_unused();
    if (threadIdx.x < STAGES) {
      barrier_init(&shared.filled[threadIdx.x], 1);
      barrier_init(&shared.drained[threadIdx.x], WORKERS);
      show_shared_writes();
    }
    if (SPLIT_K > 1 && threadIdx.x == 0) {
      barrier_init(&shared.received, 1);
      barrier_arrive_expecting(&shared.received, owned_fragments() * sizeof(shared.parts[0]));
      show_barriers_to_cluster();
    }
    __syncthreads();

    // The shuffle tells the compiler that a warp does not diverge here, so the main loop can use uniform registers.
    if (__shfl_sync(ALL_LANES, threadIdx.x, 0) >= WORKERS) {
      if constexpr (SHIFT_REGISTERS) give_up_registers<LOADER_REGISTERS>();
      if (threadIdx.x == WORKERS) load(shared, tiles, &x, weights);
    } else {
      if constexpr (SHIFT_REGISTERS) claim_registers<WORKER_REGISTERS>();
      Slot slot;
      for (int index = blockIdx.x; index < tiles.count(); index += gridDim.x) {
        const OutputTile tile = tiles[index];
        const Epilogue epilogue{out, bias + tile.linear * N, row_scales, feature_scales + tile.linear * (N / 2),
                                tile.end_row};
        const int first_row = tile.first_row, first_feature = 16 * (tile.first_tile + threadIdx.x / 32 * TILES);
        Codes codes[TILES];
        Base::prepare(codes, epilogue.feature_scales, first_feature);
        wait_for_earlier_kernels();  // which returns at once from the second tile on
        Accumulators sums[TILES] = {};
        if constexpr (Weights::SCALING == Scaling::PER_CHUNK) multiply_and_promote(sums, shared, slot, share.chunks);
        else multiply(sums, codes, shared, slot, share.chunks);
        Results results[TILES];
        epilogue.finish(results, sums, first_row, first_feature);
        if constexpr (SPLIT_K > 1) return reduce(results, shared, epilogue, first_row, first_feature);
        else epilogue.store(results, first_row, first_feature);
      }
    }
  }
};
