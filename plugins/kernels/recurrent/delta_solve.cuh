// The part of the chunked delta rule that needs no state, and so runs for all chunks at once. A block is one warp.
// The grid is (VALUE_HEADS, chunks).
//
// What a token writes depends on what the earlier ones of its chunk wrote: (I + L) written = beta * residuals, where L
// is beta * decay * (k . k) below the diagonal. This inverts that system by forward substitution, in float32.
#pragma once
#include "recurrent/delta_net.cuh"

template <typename Config>
struct DeltaSolve : DeltaNet<Config> {
  using Base = DeltaNet<Config>;
  using Base::VALUE_HEADS, Base::KEY_DIM, Base::GROUP, Base::TOKENS, Base::SHARED_BYTES;
  using typename Base::QkvRow, typename Base::BaRow, typename Base::Solved, typename Base::KeyHead,
      typename Base::Chunk, typename Base::Gates;

  struct Shared {
    typename Base::template Padded<KeyHead> q[TOKENS], k[TOKENS];
    float lower[TOKENS][TOKENS + 4], betas[TOKENS], elapsed[TOKENS];
  };
  static_assert(sizeof(Shared) <= SHARED_BYTES);

  // The 16 x 16 tile of L and of the scores that begins at that row and column.
  static INLINE void fill_tile(Shared& shared, int first_row, int first_column, Solved (*solved)[VALUE_HEADS],
                               int count) {
    const int lane = threadIdx.x;
    float by_keys[2][4] = {}, by_queries[2][4] = {};
    UNROLL for (int base = 0; base < KEY_DIM; base += 16) {
      Pair k[4], q[4], earlier[4];
      load_matrices(k, &shared.k[first_row + lane % 16].scalars[base + lane / 16 * 8]);
      load_matrices(q, &shared.q[first_row + lane % 16].scalars[base + lane / 16 * 8]);
      load_matrices(earlier, &shared.k[first_column + lane % 16].scalars[base + lane / 16 * 8]);
      UNROLL for (int i = 0; i < 2; ++i)
        mma(by_keys[i], k, earlier[i], earlier[i + 2]), mma(by_queries[i], q, earlier[i], earlier[i + 2]);
    }
    UNROLL for (int i = 0; i < 4; ++i) {
      const int row = first_row + i % 2 * 8 + lane / 4, column = first_column + i / 2 * 8 + 2 * (lane % 4);
      float scores[2];
      UNROLL for (int j = 0; j < 2; ++j) {
        const float decay = column + j <= row ? __expf(shared.elapsed[row] - shared.elapsed[column + j]) : 0;
        shared.lower[row][column + j] = shared.betas[row] * decay * by_keys[i / 2][i % 2 * 2 + j];
        scores[j] = decay * by_queries[i / 2][i % 2 * 2 + j];
      }
      if (row < count) reinterpret_cast<Pair&>(solved[row][blockIdx.x].scores[column]) = to_pair(scores[0], scores[1]);
    }
  }

  static INLINE void run(const QkvRow* qkv, const BaRow* ba, const int* positions, const int* query_starts,
                         const int (*state_slots)[2], const float* log_rates, const float* step_biases,
                         Solved (*solved)[VALUE_HEADS], int sequences) {
    Shared& shared = *reinterpret_cast<Shared*>(shared_memory());
    start_next_kernel();
    const Chunk chunk = Chunk::of_block({positions, query_starts, state_slots}, sequences);
    const int lane = threadIdx.x, head = blockIdx.x, count = chunk.count();
    if (count <= 0 || chunk.tokens == 1) return leave_unused();
    qkv += chunk.start(), solved += chunk.start();
    wait_for_earlier_kernels();

    Base::template copy_chunk<32>(shared.q, count, [&](int row) -> auto& { return qkv[row].q[head / GROUP]; });
    Base::template copy_chunk<32>(shared.k, count, [&](int row) -> auto& { return qkv[row].k[head / GROUP]; });
    commit_copies();
    Gates gates;
    if (lane < count) gates.load(ba[chunk.start() + lane], head, log_rates[head], step_biases[head]);
    shared.betas[lane] = gates.beta, shared.elapsed[lane] = lane_prefix_sum(gates.log_decay);
    if (lane < count) solved[lane][head].elapsed = shared.elapsed[lane];
    wait_for_copies<0>();
    __syncwarp();

    _Pragma("unroll 1") for (int tile = 0; tile < 3; ++tile)  // the fourth lies above the diagonal, and is never read
      fill_tile(shared, tile > 0 ? 16 : 0, tile > 1 ? 16 : 0, solved, count);
    __syncwarp();

    float inverse[TOKENS];  // a lane's column
    UNROLL for (int row = 0; row < TOKENS; ++row) {
      inverse[row] = row == lane ? gates.beta : 0;
      UNROLL for (int earlier = 0; earlier < row; ++earlier)
        inverse[row] = fmaf(-shared.lower[row][earlier], inverse[earlier], inverse[row]);
      if (row < count) solved[row][head].inverse[lane] = Scalar(to_pair(inverse[row], 0));
    }
  }
};
