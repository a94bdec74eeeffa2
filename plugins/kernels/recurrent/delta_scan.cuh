// The chunked delta rule on tensor cores: a block carries one head's matrix S through a sequence's chunks, in float32.
// The grid is (VALUE_HEADS, sequences). With `since` the decay from a chunk's start, and `until` that to its end:
//
//   written = inverse (V - since * K S)
//   read    = since * Q S + scores written
//   S       = decay * S + K' (until * written)
//
// All of it is computed transposed. A warp then owns 16 of the value's columns, each result is the next product's first
// operand as it lies in the registers, and the warps exchange nothing until the norm.
#pragma once
#include "recurrent/delta_net.cuh"

template <typename Config>
struct DeltaScan : DeltaNet<Config> {
  using Base = DeltaNet<Config>;
  using Base::VALUE_HEADS, Base::KEY_DIM, Base::VALUE_DIM, Base::GROUP, Base::TOKENS, Base::STAGES, Base::SHARED_BYTES;
  using typename Base::QkvRow, typename Base::QkvzRow, typename Base::State, typename Base::Solved,
      typename Base::KeyHead, typename Base::ValueHead, typename Base::Sequence, typename Base::SpreadValues;

  static constexpr int WARPS = VALUE_DIM / 16, THREADS = 32 * WARPS;

  struct Stage {
    typename Base::template Padded<KeyHead> q[TOKENS], k[TOKENS];
    typename Base::template Padded<ValueHead> v[TOKENS], z[TOKENS];
    Solved solved[TOKENS];
  };

  struct Shared {
    Stage stages[STAGES];
    float read[TOKENS][VALUE_DIM + 4];
  };
  static_assert(sizeof(Shared) <= SHARED_BYTES);

  // A warp's 16 of the value's columns, by that many tokens or rows of S, as `mma` lays out its sums.
  template <int WIDTH>
  struct Slice {
    float sums[WIDTH / 8][4] = {};

    // Calls action(element, the value's column, the token or row).
    template <typename Action>
    INLINE void for_each(Action action) {
      const int lane = threadIdx.x % 32, first = threadIdx.x / 32 * 16 + lane / 4;
      UNROLL for (int tile = 0; tile < WIDTH / 8; ++tile)
        UNROLL for (int i = 0; i < 4; ++i) action(sums[tile][i], first + i / 2 * 8, 8 * tile + 2 * (lane % 4) + i % 2);
    }

    // Rounds 16 of them, from `first` on.
    INLINE void to_operand(Pair (&operand)[4], int first) const {
      UNROLL for (int i = 0; i < 4; ++i) {
        const float* pair = &sums[first / 8 + i / 2][i % 2 * 2];
        operand[i] = as_operand(to_pair(pair[0], pair[1]));
      }
    }

    // Adds x M', where row(token) is that row of M. With LOWER, M is lower triangular.
    template <bool LOWER, int DEPTH, typename Row>
    INLINE void add_product(const Slice<DEPTH>& x, Row row) {
      const int lane = threadIdx.x % 32;
      UNROLL for (int inner = 0; inner < DEPTH; inner += 16) {
        Pair a[4], b[4];
        x.to_operand(a, inner);
        UNROLL for (int token = LOWER ? inner : 0; token < WIDTH; token += 16) {
          load_matrices(b, row(token + lane % 16) + inner + lane / 16 * 8);
          mma(sums[token / 8], a, b[0], b[2]), mma(sums[token / 8 + 1], a, b[1], b[3]);
        }
      }
    }
  };

  static INLINE void advance(Slice<KEY_DIM>& state, const Stage& stage, int count, float (*reads)[VALUE_DIM + 4]) {
    const auto since = [&](int token) { return __expf(stage.solved[token].elapsed); };
    Slice<TOKENS> residuals, written, read;
    residuals.template add_product<false>(state, [&](int token) { return stage.k[token].scalars; });
    read.template add_product<false>(state, [&](int token) { return stage.q[token].scalars; });
    residuals.for_each([&](float& x, int column, int token) {
      x = to_floats(stage.v[token].scalars[column]).x - since(token) * x;
    });
    written.template add_product<true>(residuals, [&](int token) { return stage.solved[token].inverse; });
    read.for_each([&](float& x, int, int token) { x *= since(token); });
    read.template add_product<true>(written, [&](int token) { return stage.solved[token].scores; });
    read.for_each([&](float x, int column, int token) { reads[token][column] = x; });

    const float elapsed = stage.solved[count - 1].elapsed, decay = __expf(elapsed);
    written.for_each([&](float& x, int, int token) { x *= __expf(elapsed - stage.solved[token].elapsed); });
    state.for_each([&](float& x, int, int) { x *= decay; });
    const int lane = threadIdx.x % 32;
    UNROLL for (int token = 0; token < TOKENS; token += 16) {
      Pair a[4], b[4];
      written.to_operand(a, token);
      UNROLL for (int row = 0; row < KEY_DIM; row += 16) {
        load_matrices_transposed(b, &stage.k[token + lane % 16].scalars[row + lane / 16 * 8]);
        mma(state.sums[row / 8], a, b[0], b[1]), mma(state.sums[row / 8 + 1], a, b[2], b[3]);
      }
    }
  }

  static INLINE void run(const QkvRow* qkv, const QkvzRow* qkvz, const Solved (*solved)[VALUE_HEADS], State* pool,
                         const int* positions, const int* query_starts, const int (*state_slots)[2],
                         const ValueHead* gain, ValueHead (*out)[VALUE_HEADS]) {
    Shared& shared = *reinterpret_cast<Shared*>(shared_memory());
    start_next_kernel();
    const Sequence sequence({positions, query_starts, state_slots}, blockIdx.y);
    if (sequence.tokens <= 1) return leave_unused();
    const int head = blockIdx.x;
    const auto copy_stage = [&](int offset) {
      Stage& stage = shared.stages[offset / TOKENS % STAGES];
      if (const int at = sequence.first_token + offset, left = sequence.tokens - offset; left > 0) {
        const auto copy = [&](auto& rows, auto source) { Base::template copy_chunk<THREADS>(rows, left, source); };
        copy(stage.q, [&](int row) -> auto& { return qkv[at + row].q[head / GROUP]; });
        copy(stage.k, [&](int row) -> auto& { return qkv[at + row].k[head / GROUP]; });
        copy(stage.v, [&](int row) -> auto& { return qkv[at + row].v[head]; });
        copy(stage.z, [&](int row) -> auto& { return qkvz[at + row].z[head]; });
        copy(stage.solved, [&](int row) -> auto& { return solved[at + row][head]; });
      }
      commit_copies();
    };

    Slice<KEY_DIM> state;
    if (!sequence.is_new)
      state.for_each([&](float& x, int column, int row) { x = pool[sequence.source].matrices[head][row][column]; });
    const SpreadValues factors(*gain);
    wait_for_earlier_kernels();

    UNROLL for (int i = 0; i < STAGES - 1; ++i) copy_stage(i * TOKENS);
    _Pragma("unroll 1") for (int offset = 0; offset < sequence.tokens; offset += TOKENS) {
      const Stage& stage = shared.stages[offset / TOKENS % STAGES];
      const int count = min(sequence.tokens - offset, TOKENS);
      copy_stage(offset + (STAGES - 1) * TOKENS);
      wait_for_copies<STAGES - 1>();
      __syncthreads();
      advance(state, stage, count, shared.read);
      __syncthreads();
      const int first = sequence.first_token + offset;
      _Pragma("unroll 4") for (int token = threadIdx.x / 32; token < count; token += WARPS)
        Base::store_output(shared.read[token], factors, stage.z[token], out[first + token][head]);
      __syncthreads();
    }
    state.for_each([&](float x, int column, int row) { pool[sequence.target].matrices[head][row][column] = x; });
  }
};
