// out = silu(first half of x) * second half, for a linear that did not do so itself. The grid is (rows, pieces).
// Constants: WIDTH (of out), THREADS.
#include "common.cuh"

extern "C" __global__ void __launch_bounds__(THREADS) swiglu_rows(const Vector* x, Vector* out) {
  constexpr long long VECTORS = WIDTH / 8;
  start_next_kernel();
  wait_for_earlier_kernels();
  const int column = blockIdx.y * THREADS + threadIdx.x;
  if (column >= VECTORS) return;
  const Vector* row = x + 2 * VECTORS * blockIdx.x;
  const Vector gates = row[column], ups = row[VECTORS + column];
  Vector result;
  UNROLL for (int i = 0; i < 4; ++i) {
    const float2 gate = to_floats(gates.pairs[i]), up = to_floats(ups.pairs[i]);
    result.pairs[i] = to_pair(swiglu(gate.x, up.x), swiglu(gate.y, up.y));
  }
  out[VECTORS * blockIdx.x + column] = result;
}
