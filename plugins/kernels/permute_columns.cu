// out[row][i] = x[row][order[i]]. The grid is (rows, pieces).
// Constants: WIDTH (of out), SOURCE_WIDTH, THREADS.
#include "common.cuh"

struct alignas(16) Order {
  int columns[8];
};

extern "C" __global__ void __launch_bounds__(THREADS)
    permute_columns(const Scalar* x, const Order* order, Vector* out) {
  constexpr long long VECTORS = WIDTH / 8;
  start_next_kernel();
  const int column = blockIdx.y * THREADS + threadIdx.x;
  const Order mine = order[min(column, int(VECTORS) - 1)];
  wait_for_earlier_kernels();
  if (column >= VECTORS) return;
  const Scalar* row = x + 1ll * blockIdx.x * SOURCE_WIDTH;
  Vector result;
  UNROLL for (int i = 0; i < 4; ++i)
    result.pairs[i] = row[mine.columns[2 * i]] | Pair(row[mine.columns[2 * i + 1]]) << 16;
  out[VECTORS * blockIdx.x + column] = result;
}
