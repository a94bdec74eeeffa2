// out = activation(gates) * ups, for a linear that did not do so itself. With HALVES, they are the two halves of the
// rows of one matrix. The grid is (rows, pieces).
#pragma once
#include "common/common.cuh"

template <typename Config>
struct GluRows : Config {
  using Config::WIDTH, Config::THREADS, Config::GATE, Config::GATE_LIMIT, Config::HALVES;

  static INLINE void run(const Vector* gate_rows, const Vector* up_rows, Vector* out) {
    constexpr long long VECTORS = WIDTH / 8;
    start_next_kernel();
    wait_for_earlier_kernels();
    const int column = blockIdx.y * THREADS + threadIdx.x;
    if (column >= VECTORS) return;
    const long long place = (1 + HALVES) * VECTORS * blockIdx.x + column;
    const Vector gates = gate_rows[place], ups = up_rows[HALVES * VECTORS + place];
    Vector result;
    UNROLL for (int i = 0; i < 4; ++i) {
      const float2 gate = to_floats(gates.pairs[i]), up = to_floats(ups.pairs[i]);
      result.pairs[i] = to_pair(glu<GATE>(gate.x, up.x, GATE_LIMIT), glu<GATE>(gate.y, up.y, GATE_LIMIT));
    }
    out[VECTORS * blockIdx.x + column] = result;
  }
};
