// The delta rule for the sequences that bring one token. The grid is (VALUE_HEADS, sequences).
//
// A block holds its head's matrix S in registers, so that it is read once and written once. A thread has four columns
// of a run of rows. The query reads S as it was, and adds what the token writes:
//
//   q S' = decay * q S + (q . k) * written.
#pragma once
#include "recurrent/delta_net.cuh"

template <typename Config>
struct DeltaDecode : DeltaNet<Config> {
  using Base = DeltaNet<Config>;
  using Base::VALUE_HEADS, Base::KEY_DIM, Base::VALUE_DIM, Base::GROUP, Base::RUNS, Base::SHARED_BYTES;
  using typename Base::QkvRow, typename Base::QkvzRow, typename Base::BaRow, typename Base::State,
      typename Base::ValueHead, typename Base::Sequence, typename Base::Gates;

  static constexpr int ACROSS = VALUE_DIM / 4, ROWS = KEY_DIM / RUNS;

  struct alignas(16) Quad {
    float at[4] = {};

    INLINE void add(float factor, const Quad& other) {
      UNROLL for (int i = 0; i < 4; ++i) at[i] = fmaf(factor, other.at[i], at[i]);
    }
  };

  // Each run of rows' part of k S, q S and q . k.
  struct Shared {
    Quad by_key[RUNS][ACROSS], by_query[RUNS][ACROSS], read[ACROSS];
    float overlaps[RUNS];
  };
  static_assert(sizeof(Shared) <= SHARED_BYTES && ROWS % 2 == 0);

  static INLINE void run(const QkvRow* qkv, const QkvzRow* qkvz, const BaRow* ba, State* pool, const int* positions,
                         const int* query_starts, const int (*state_slots)[2], const float* log_rates,
                         const float* step_biases, const ValueHead* gain, ValueHead (*out)[VALUE_HEADS]) {
    Shared& shared = *reinterpret_cast<Shared*>(shared_memory());
    start_next_kernel();
    const Sequence sequence({positions, query_starts, state_slots}, blockIdx.y);
    if (sequence.tokens != 1) return leave_unused();
    const int head = blockIdx.x, token = sequence.first_token, quad = threadIdx.x % ACROSS, run = threadIdx.x / ACROSS;
    const auto row_in = [&](int slot, int row) -> Quad& {
      return reinterpret_cast<Quad*>(pool[slot].matrices[head][run * ROWS + row])[quad];
    };

    // Earlier steps wrote the state, so it arrives while earlier kernels still run.
    Quad state[ROWS];
    if (!sequence.is_new)
      UNROLL for (int row = 0; row < ROWS; ++row) state[row] = row_in(sequence.source, row);
    const float log_rate = log_rates[head], step_bias = step_biases[head];
    wait_for_earlier_kernels();

    Gates gates;
    gates.load(ba[token], head, log_rate, step_bias);
    const Pair* v = reinterpret_cast<const Pair*>(&qkv[token].v[head]) + 2 * quad;
    const float2 low = to_floats(v[0]), high = to_floats(v[1]);
    Pair keys[ROWS / 2];
    Quad by_key, by_query;
    float overlap = 0;
    UNROLL for (int i = 0; i < ROWS / 2; ++i) {
      keys[i] = reinterpret_cast<const Pair*>(&qkv[token].k[head / GROUP])[run * ROWS / 2 + i];
      const float2 k = to_floats(keys[i]);
      const float2 q = to_floats(reinterpret_cast<const Pair*>(&qkv[token].q[head / GROUP])[run * ROWS / 2 + i]);
      by_key.add(k.x, state[2 * i]), by_key.add(k.y, state[2 * i + 1]);
      by_query.add(q.x, state[2 * i]), by_query.add(q.y, state[2 * i + 1]);
      overlap += q.x * k.x + q.y * k.y;
    }
    shared.by_key[run][quad] = by_key, shared.by_query[run][quad] = by_query;
    if (quad == 0) shared.overlaps[run] = overlap;
    __syncthreads();

    const float decay = __expf(gates.log_decay);
    Quad written;
    written.add(gates.beta, {low.x, low.y, high.x, high.y});
    UNROLL for (int other = 0; other < RUNS; ++other) written.add(-gates.beta * decay, shared.by_key[other][quad]);
    if (run == 0) {
      Quad read;
      UNROLL for (int other = 0; other < RUNS; ++other)
        read.add(decay, shared.by_query[other][quad]), read.add(shared.overlaps[other], written);
      shared.read[quad] = read;
    }
    UNROLL for (int row = 0; row < ROWS; ++row) {
      Quad next;
      next.add(decay, state[row]), next.add(row % 2 ? to_floats(keys[row / 2]).y : to_floats(keys[row / 2]).x, written);
      row_in(sequence.target, row) = next;
    }
    if (threadIdx.x >= 32) return;  // the first warp holds all of run 0
    __syncwarp();
    Base::store_output(reinterpret_cast<const float*>(shared.read), *gain, qkvz[token].z[head], out[token][head]);
  }
};
