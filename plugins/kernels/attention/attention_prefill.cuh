// Causal attention for the sequences that bring several new tokens, over a cache that already holds them. It runs on
// `mma`, for every architecture and head size.
#pragma once
#include "attention/prefill.cuh"

template <typename Config>
struct AttentionPrefill : Prefill<Config> {
  using Base = Prefill<Config>;
  using Base::SHARED_BYTES, Base::PAGE, Base::WARPS, Base::KEYS, Base::BUFFERS, Base::WARP_ROWS;
  using typename Base::Head, typename Base::QkvRow, typename Base::Page, typename Base::SharedRow,
      typename Base::SharedHead, typename Base::Share, typename Base::Accumulator, typename Base::AxisPositions;

  static constexpr int THREADS = 32 * WARPS;

  struct Shared {
    SharedHead queries[WARPS][WARP_ROWS];
    SharedRow keys[BUFFERS][KEYS], values[BUFFERS][KEYS];
  };
  static_assert(sizeof(Shared) <= SHARED_BYTES && PAGE % KEYS == 0);

  static INLINE void run(const QkvRow* qkv, Page* cache, const int* positions, const int* query_starts,
                         const int* page_table, const Head* q_gain, Head* out, int sequences, int table_width,
                         const Scalar* sinks, const AxisPositions* by_axis) {
    Shared& shared = *reinterpret_cast<Shared*>(shared_memory());
    start_next_kernel();
    const Share share(positions, query_starts, sequences);
    if (share.is_spare()) return leave_unused();

    const int block_keys = share.block_keys(), warp_keys = share.warp_row() < share.rows ? share.warp_keys() : 0;
    const auto copy_round = [&](int key) {
      if (key < block_keys) {
        Page& page = cache[share.page_numbers(page_table, table_width)[key / PAGE]];
        const int stage = key / KEYS % BUFFERS, present = block_keys - key;
        Base::template copy_rows<KEYS, THREADS>(shared.keys[stage], page.keys[blockIdx.x], key % PAGE, present);
        Base::template copy_rows<KEYS, THREADS>(shared.values[stage], page.values[blockIdx.x], key % PAGE, present);
      }
      commit_copies();
    };
    wait_for_earlier_kernels();

    SharedHead* queries = shared.queries[threadIdx.x / 32];
    copy_round(share.first_key());
    share.load_queries(queries, qkv, q_gain, by_axis);

    Accumulator attention;
    _Pragma("unroll 1") for (int key = share.first_key(); key < block_keys; key += KEYS) {
      wait_for_copies<0>();
      __syncthreads();  // this round has arrived, and the other buffer has been read
      if (BUFFERS == 2) copy_round(key + KEYS);
      if (const int buffer = key / KEYS % BUFFERS; key < warp_keys)
        attention.template attend<KEYS>(queries, shared.keys[buffer], shared.values[buffer], share.masks(key),
                                        share.visible_from(key));
      if (BUFFERS == 1) __syncthreads(), copy_round(key + KEYS);
    }
    share.store(attention, queries, qkv, sinks, out);
  }
};
