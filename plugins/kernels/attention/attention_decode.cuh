// Attention for the sequences that bring one new token, with its norms, rotation and cache write.
// In a verifying step, every sequence may bring up to QUERIES tokens, and `cache_store` has written them.
// The grid is (KV_HEADS * ROW_BLOCKS, SPLITS + sequences), which has blocks to spare.
//
// A row of a tensor-core tile is one query head of one token, so a KV head is read once for its whole group. A
// context is divided (split-KV) among blocks by pages, and among a block's warps by slices. The blocks work out that
// division from the lengths themselves, so one CUDA graph serves any mix of long and short sequences.
#pragma once
#include "attention/flash.cuh"

template <typename Config>
struct AttentionDecode : Flash<Config> {
  using Base = Flash<Config>;
  using Base::WARPS, Base::STAGES, Base::SHARED_BYTES, Base::HEADS, Base::HEAD_DIM, Base::GROUP, Base::ATTEND_IN_BF16,
      Base::load_gain, Base::PAGE, Base::copy_row, Base::NO_SCORE, Base::SPLITS, Base::window_start,
      Base::denominator, Base::TILE_ROWS, Base::SHARED_KV, Base::QUERIES;
  using typename Base::Head, typename Base::QkvRow, typename Base::SpreadHead, typename Base::Rotation,
      typename Base::Slab, typename Base::Page, typename Base::SharedRow, typename Base::SharedHead,
      typename Base::AxisPositions;

  static constexpr int THREADS = 32 * WARPS;
  static constexpr int SLICE = 16;  // keys
  static constexpr int ROW_BLOCKS = ceil_div(QUERIES * GROUP, TILE_ROWS);
  static constexpr int BLOCK_HEADS = ROW_BLOCKS == 1 ? QUERIES * GROUP : TILE_ROWS;
  static constexpr bool STORED = SHARED_KV || QUERIES > 1;  // whether an earlier kernel caches the new tokens
  static constexpr int HALVES = ceil_div(BLOCK_HEADS, 8);

  static constexpr int MERGED_AT_ONCE = 12;  // splits

  using Decoding = typename Base::template Attention<1, HALVES>;

  // A block's part of a step. The sequences share SPLITS blocks in proportion to their pages. One that is too short to
  // earn a block still gets one, behind all of those, so that the short ones fill the gaps at the kernel's end.
  struct Share {
    int sequence = 0, split = 0, splits = 0;

    // The whole warp must call it.
    INLINE Share(const int* positions, const int* query_starts, int sequences) {
      const int lane = threadIdx.x % 32;
      const auto pages_of = [&](int i) {
        const int tokens = i < sequences ? query_starts[i + 1] - query_starts[i] : 0;
        return (QUERIES > 1 ? tokens > 0 : tokens == 1) ? visible_pages(positions[query_starts[i]], tokens) : 0;
      };
      int all_pages = 0, block = blockIdx.y;
      _Pragma("unroll 4") for (int i = lane; i < sequences; i += 32) all_pages += pages_of(i);
      all_pages = lane_sum(all_pages);
      if (all_pages == 0) return;

      for (int round = 0; round < 2; ++round)
        for (int first = 0; first < sequences; first += 32) {
          const int pages = pages_of(first + lane), earned = earned_splits(pages, all_pages);
          const int count = round == 0 ? earned : pages > 0 && earned == 0, total = lane_sum(count);
          if (block < total) {
            const int end = lane_prefix_sum(count), owner = lane_sum(int(end <= block));
            sequence = first + owner, splits = __shfl_sync(ALL_LANES, count, owner);
            split = block - __shfl_sync(ALL_LANES, end - count, owner);
            return;
          }
          block -= total;
        }
    }

    // Of that many tokens from `position` on.
    static INLINE int visible_pages(int position, int tokens) {
      return (QUERIES > 1 ? position + tokens - 1 : position) / PAGE - window_start(position) / PAGE + 1;
    }

    // Each round of the merge waits for memory, so a split beyond the first round must bring eight pages.
    static INLINE int earned_splits(int pages, unsigned all_pages) {
      return min(int((pages * SPLITS + all_pages / 2) / all_pages), min(pages, MERGED_AT_ONCE + pages / 8));
    }

    INLINE bool is_spare() const { return splits == 0; }

    INLINE int first_key(int of_split, int position, int tokens) const {
      return PAGE * (window_start(position) / PAGE + unsigned(of_split * visible_pages(position, tokens)) / splits);
    }
  };

  struct Stage {
    SharedRow keys[SLICE], values[SLICE];
  };

  // One head's attention over part of the context, not yet divided by `total`.
  struct alignas(16) Partial {
    float weighted[HEAD_DIM];
    float peak, total;
  };

  struct Shared {
    SharedHead queries[TILE_ROWS];
    SharedRow new_key, new_value;
    union {
      Stage stages[WARPS][STAGES];
      Partial partials[WARPS][BLOCK_HEADS];
    };
  };
  static_assert(sizeof(Shared) <= SHARED_BYTES);

  // The tokens and the query heads of this block's rows.
  struct Rows {
    int first_token, first_row, first_head;

    INLINE int offset(int row) const { return QUERIES > 1 ? unsigned(first_row + row) / GROUP : 0; }
    INLINE int token(int row) const { return first_token + offset(row); }
    INLINE int head(int row) const { return first_head + first_row + row - GROUP * offset(row); }
  };

  struct Output : Rows {
    Head* heads;
    const QkvRow* qkv;
    const Scalar* sinks;
  };

  // Four columns of one head, merged over several parts of the context.
  struct Merged {
    float4 weighted = {};
    float peak = NO_SCORE, total = 0;

    // All of a BATCH's loads are in flight together.
    template <int BATCH>
    INLINE void add(const Partial (*parts)[BLOCK_HEADS], int count, int head, int column) {
      for (int first = 0; first < count; first += BATCH) {
        Merged loaded[BATCH];
        UNROLL for (int i = 0; i < BATCH; ++i)
          if (const Partial& part = parts[first + i][head]; first + i < count)
            loaded[i] = {*reinterpret_cast<const float4*>(&part.weighted[column]), part.peak, part.total};
        float top = peak;
        UNROLL for (int i = 0; i < BATCH; ++i) top = fmaxf(top, loaded[i].peak);
        Merged sum{{}, top, 0};
        sum.add_below_peak(*this);
        UNROLL for (int i = 0; i < BATCH; ++i) sum.add_below_peak(loaded[i]);
        *this = sum;
      }
    }

    INLINE void add_below_peak(const Merged& other) {
      const float share = fast_exp2(other.peak - peak);
      total += share * other.total;
      weighted = {weighted.x + share * other.weighted.x, weighted.y + share * other.weighted.y,
                  weighted.z + share * other.weighted.z, weighted.w + share * other.weighted.w};
    }

    INLINE void store(Partial& part, int column) const {
      *reinterpret_cast<float4*>(&part.weighted[column]) = weighted;
      if (column == 0) part.peak = peak, part.total = total;
    }

    INLINE void store(const Output& output, int row, int column) const {
      const int token = output.token(row), head = output.head(row);
      const float scale = __fdividef(1, denominator(total, peak, output.sinks, head));
      const Pair* gates = reinterpret_cast<const Pair*>(&output.qkv[token].gate(head)) + column / 2;
      reinterpret_cast<uint2*>(&output.heads[token * HEADS + head])[column / 4] = {
          Base::gated({weighted.x * scale, weighted.y * scale}, gates[0]),
          Base::gated({weighted.z * scale, weighted.w * scale}, gates[1])};
    }
  };

  // Merges the warps' results, then the splits', and stores them.
  static INLINE void finish(const Decoding& attention, Shared& shared, Workspace* workspace, const Output& output,
                            int heads, const Share& share) {
    const int lane = threadIdx.x % 32;
    __syncthreads();  // the partial results take the stages' memory
    UNROLL for (int half = 0; half < HALVES; ++half) {
      const float total = attention.total(0, half);
      if (const int head = 8 * half + lane / 4; head < heads) {
        Partial& part = shared.partials[threadIdx.x / 32][head];
        UNROLL for (int i = 0; i < HEAD_DIM / 8; ++i) {
          const float* pair = attention.sums_of(0, half, i);
          *reinterpret_cast<float2*>(&part.weighted[8 * i + 2 * (lane % 4)]) = {pair[0], pair[1]};
        }
        if (lane % 4 == 0) part.peak = attention.peaks[0][half], part.total = total;
      }
    }
    __syncthreads();

    const int splits = share.splits, first_block = blockIdx.y - share.split;
    const auto exchange = reinterpret_cast<Partial(*)[BLOCK_HEADS]>(workspace->partials) +
                          first_block * gridDim.x + blockIdx.x * splits;
    const auto for_each_quad = [&](auto action) {
      for (unsigned i = 4 * threadIdx.x; i < heads * HEAD_DIM; i += 4 * THREADS) action(i / HEAD_DIM, i % HEAD_DIM);
    };
    for_each_quad([&](int head, int column) {
      Merged merged;
      merged.template add<WARPS>(shared.partials, WARPS, head, column);
      if (splits == 1) merged.store(output, head, column);
      else merged.store(exchange[share.split][head], column);
    });
    // A sequence that merges has at least two blocks, so half of its first block's number is its own.
    if (splits == 1 || !last_to_arrive(&workspace->arrivals[first_block / 2 * gridDim.x + blockIdx.x], splits)) return;
    for_each_quad([&](int head, int column) {
      Merged merged;
      merged.template add<MERGED_AT_ONCE>(exchange, splits, head, column);
      merged.store(output, head, column);
    });
  }

  static INLINE void run(const QkvRow* qkv, Page* cache, const int* positions, const int* query_starts,
                         const int* page_table, const Head* q_gain, const Head* k_gain, Head* out,
                         Workspace* workspace, int sequences, int table_width, const Scalar* sinks,
                         const AxisPositions* by_axis) {
    Shared& shared = *reinterpret_cast<Shared*>(shared_memory());
    start_next_kernel();
    const Share share(positions, query_starts, sequences);
    if (share.is_spare()) return leave_unused();

    const int warp = threadIdx.x / 32, kv_head = blockIdx.x / ROW_BLOCKS, row_block = blockIdx.x % ROW_BLOCKS;
    const int token = query_starts[share.sequence], position = positions[token];
    const int tokens = QUERIES > 1 ? query_starts[share.sequence + 1] - token : 1;
    const int heads = min(TILE_ROWS, tokens * GROUP - TILE_ROWS * row_block);
    if (QUERIES > 1 && heads <= 0) return;
    const Rows rows{token, TILE_ROWS * row_block, kv_head * GROUP};
    const int* pages = Base::page_numbers(page_table, table_width, share.sequence, position);
    const int first_key = share.first_key(share.split, position, tokens) + warp * SLICE;
    const int end_key = min(share.first_key(share.split + 1, position, tokens), position + tokens);
    const bool has_new_token = !STORED && share.split == share.splits - 1;

    // Earlier tokens were cached by earlier steps, so the pipeline fills with them while earlier kernels still run.
    if (STORED && min(end_key, first_key + STAGES * WARPS * SLICE) > position) wait_for_earlier_kernels();
    const int cached = position + STORED * tokens;
    const auto copy_slice = [&](Stage& stage, int key) {
      if (key < end_key) {
        Page& page = cache[pages[key / PAGE]];
        Base::template copy_rows<SLICE, 32>(stage.keys, page.keys[kv_head], key % PAGE, cached - key);
        Base::template copy_rows<SLICE, 32>(stage.values, page.values[kv_head], key % PAGE, cached - key);
      }
      commit_copies();
    };
    UNROLL for (int i = 0; i < STAGES; ++i) copy_slice(shared.stages[warp][i], first_key + i * WARPS * SLICE);
    for (int head = heads + warp; head < TILE_ROWS; head += WARPS) SpreadHead().store(shared.queries[head]);
    constexpr int WARP_HEADS = ceil_div(BLOCK_HEADS, WARPS), ROTATIONS = QUERIES > 1 ? WARP_HEADS : 1;
    Rotation rotations[ROTATIONS];
    UNROLL for (int i = 0; i < ROTATIONS; ++i) {
      const int offset = rows.offset(min(i * WARPS + warp, heads - 1));
      rotations[i] = Rotation(position + offset, by_axis + token + offset);
    }
    const SpreadHead q_factors = load_gain(q_gain), k_factors = STORED ? SpreadHead() : load_gain(k_gain);
    Page& last_page = cache[pages[position / PAGE]];
    wait_for_earlier_kernels();

    const bool brings_new_token = has_new_token && warp == WARPS - 1;
    SpreadHead queries[WARP_HEADS], key, value;
    UNROLL for (int i = 0; i < WARP_HEADS; ++i)
      if (const int row = i * WARPS + warp; row < heads) queries[i].load(qkv[rows.token(row)].query(rows.head(row)));
    if (brings_new_token) {
      key.load(qkv[token].key(kv_head)), value.load(qkv[token].value(kv_head));
      rotations[0].apply(key, k_factors), Base::prepare_value(value);
      Base::template store_row<ATTEND_IN_BF16>(key, shared.new_key, shared.new_key.params);
      Base::template store_row<BFLOAT16>(value, shared.new_value, shared.new_value.params);
    }
    UNROLL for (int i = 0; i < WARP_HEADS; ++i)
      if (const int head = i * WARPS + warp; head < heads) {
        rotations[i % ROTATIONS].apply(queries[i], q_factors);
        queries[i].store(shared.queries[head]);
      }
    __syncthreads();
    if (brings_new_token && row_block == 0) {
      Slab &keys = last_page.keys[kv_head], &values = last_page.values[kv_head];
      copy_row(keys.rows()[position % PAGE], keys.params()[position % PAGE], shared.new_key);
      copy_row(values.rows()[position % PAGE], values.params()[position % PAGE], shared.new_value);
    }

    Decoding attention;
    _Pragma("unroll 1") for (int at = first_key, slot = 0; at < end_key; at += WARPS * SLICE) {
      Stage& stage = shared.stages[warp][slot];
      wait_for_copies<STAGES - 1>();
      __syncwarp();
      const bool last = position - at < SLICE;
      if (last && !STORED) {  // the new token joins its slice here, sparing a trip through the cache
        copy_row(stage.keys[position - at], stage.keys[position - at].params, shared.new_key);
        copy_row(stage.values[position - at], stage.values[position - at].params, shared.new_value);
        __syncwarp();
      }
      const auto visible = [&](int, int half) { return position + rows.offset(8 * half + threadIdx.x % 32 / 4) - at + 1; };
      const bool masked = last || at < window_start(position + tokens - 1);
      attention.template attend<SLICE>(shared.queries, stage.keys, stage.values, masked, visible);
      __syncwarp();
      copy_slice(stage, at + STAGES * WARPS * SLICE);
      slot = slot + 1 == STAGES ? 0 : slot + 1;
    }
    finish(attention, shared, workspace, Output{rows, out, qkv, sinks}, heads, share);
  }
};
