// Normalises and rotates the keys of prefill chunks, or all those of a verifying step, and writes them and the values
// to the cache. One block per token.
#pragma once
#include "attention/kv_cache.cuh"

template <typename Config>
struct CacheStore : KvCache<Config> {
  using Base = KvCache<Config>;
  using Base::WARPS, Base::KV_HEADS, Base::ATTEND_IN_BF16, Base::load_gain, Base::PAGE;
  using typename Base::Head, typename Base::QkvRow, typename Base::SpreadHead, typename Base::Rotation,
      typename Base::Page, typename Base::AxisPositions;

  static INLINE void run(const QkvRow* qkv, Page* cache, const int* positions, const int* query_starts,
                         const int* page_table, const Head* k_gain, int sequences, int table_width,
                         const AxisPositions* by_axis) {
    start_next_kernel();
    const int token = blockIdx.x, position = positions[token], slot = position % PAGE;
    const int sequence = find_sequence(sequences, token, [&](int i) { return query_starts[i]; });
    const int start = query_starts[sequence], end = query_starts[sequence + 1];
    const bool decodes = end - start == 1 && sequences <= int(gridDim.x);
    if (token >= end || decodes) return leave_unused();
    const int* pages = Base::page_numbers(page_table, table_width, sequence, position - (token - start));
    Page& page = cache[pages[position / PAGE]];
    const Rotation rotation(position, by_axis + token);
    const SpreadHead factors = load_gain(k_gain);
    wait_for_earlier_kernels();

    for (int head = threadIdx.x / 32; head < KV_HEADS; head += WARPS) {
      SpreadHead key, value;
      key.load(qkv[token].key(head)), value.load(qkv[token].value(head));
      rotation.apply(key, factors), Base::prepare_value(value);
      Base::template store_row<ATTEND_IN_BF16>(key, page.keys[head].rows()[slot], page.keys[head].params()[slot]);
      Base::template store_row<BFLOAT16>(value, page.values[head].rows()[slot], page.values[head].params()[slot]);
    }
  }
};
