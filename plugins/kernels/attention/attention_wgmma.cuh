// Prefill attention on Hopper's `wgmma`; it computes what attention_prefill.cuh does.
// A round has as many keys as a head has columns, so that both of its products have the same shape.
//
// A producer warpgroup fills a ring with each round's keys and values. It also unpacks a quantised cache, once for the
// whole block. The other warpgroups hold 64 queries each in registers, and take one round's softmax while the tensor
// cores add up the last round's values.
#pragma once
#include "attention/prefill.cuh"
#include "common/ptx_hopper.cuh"

template <typename Config>
struct AttentionWgmma : Prefill<Config> {
  using Base = Prefill<Config>;
  using Base::STAGES, Base::BLOCKS_PER_SM, Base::SHARED_BYTES, Base::HEAD_DIM, Base::QUANTISED, Base::ATTEND_IN_BF16,
      Base::PAGE, Base::FIELDS, Base::WARPS, Base::TILES, Base::KEYS, Base::WARP_ROWS;
  using typename Base::Head, typename Base::QkvRow, typename Base::Slab, typename Base::Page,
      typename Base::Dequantiser, typename Base::SharedHead, typename Base::Share, typename Base::Accumulator, typename Base::AxisPositions;

  static constexpr int WARPGROUPS = WARPS / 4;
  static constexpr int WORKERS = 128 * WARPGROUPS, LOADERS = 128;
  static constexpr int LOADER_REGISTERS = 56;
  static constexpr Operand OPERAND = ATTEND_IN_BF16 ? BF16_OPERAND : F16_OPERAND;
  static constexpr int BOXES = HEAD_DIM / 64;
  static constexpr int IN_FLIGHT = STAGES - 4;  // stages that the loaders start on before they finish the oldest

  // A round's keys or values, in boxes as `copy_box` would leave them.
  struct Stage {
    Vector boxes[BOXES][KEYS][8];

    INLINE Vector& at(int box, int key, int vector) { return boxes[box][key][vector ^ key % 8]; }
  };

  // Step 2r of the ring holds the keys of round r, and step 2r + 1 its values.
  struct Ring {
    Stage stages[STAGES];
    Barrier filled[STAGES], drained[STAGES];

    INLINE Stage& to_fill(unsigned step) {
      barrier_wait(&drained[step % STAGES], step / STAGES % 2 ^ 1);
      return stages[step % STAGES];
    }

    INLINE Stage& to_read(unsigned step) {
      barrier_wait(&filled[step % STAGES], step / STAGES % 2);
      return stages[step % STAGES];
    }

    INLINE void mark_filled(unsigned step) { barrier_arrive(&filled[step % STAGES]); }
    INLINE void mark_drained(unsigned step) { barrier_arrive(&drained[step % STAGES]); }
  };

  struct Shared {
    Ring ring;
    SharedHead queries[WARPS][WARP_ROWS];
  };
  static_assert(sizeof(Shared) <= SHARED_BYTES && TILES == 1 && KEYS == HEAD_DIM && KEYS % PAGE == 0 && IN_FLIGHT > 0);

  // A loader's part of a page: in each box, one of the cache's vectors from each of a few slots. A vector unpacks to
  // FIELDS of the box's. Eight neighbouring loaders meet no bank twice.
  struct Part {
    static constexpr int ACROSS = 8 / FIELDS, DOWN = LOADERS / ACROSS, SLOTS = PAGE / DOWN;
    Stage& stage;
    int first_key;

    static INLINE int vector() { return threadIdx.x % ACROSS; }
    static INLINE int slot(int i) { return i * DOWN + threadIdx.x % LOADERS / ACROSS; }

    INLINE Vector& place(int i, int box, int field) {
      return stage.at(box, first_key + slot(i), FIELDS * vector() + field);
    }

    // Codes and params wait in the first two of the vectors that they will fill. Slots from `present` on become
    // zeros: they may hold anything, NaN too.
    INLINE void copy(Slab& slab, int present) {
      UNROLL for (int i = 0; i < SLOTS; ++i) {
        UNROLL for (int box = 0; box < BOXES; ++box)
          copy_async(&place(i, box, 0), &slab.rows()[slot(i)].vectors[ACROSS * box + vector()], slot(i) < present);
        if (QUANTISED) copy_word_async(place(i, 0, 1).pairs, &slab.params()[slot(i)], slot(i) < present);
      }
    }

    // A loader reads only what it copied itself, so it needs no barrier. Its reads all come first, to overlap.
    INLINE void unpack() {
      Vector codes[SLOTS][BOXES];
      Dequantiser dequantisers[SLOTS];
      UNROLL for (int i = 0; i < SLOTS; ++i) {
        UNROLL for (int box = 0; box < BOXES; ++box) codes[i][box] = place(i, box, 0);
        const Pair params = place(i, 0, 1).pairs[0];
        dequantisers[i].set(params, params);
      }
      UNROLL for (int i = 0; i < SLOTS; ++i)
        UNROLL for (int box = 0; box < BOXES; ++box)
          UNROLL for (int field = 0; field < FIELDS; ++field) {
            Vector columns;
            UNROLL for (int j = 0; j < 4; ++j) columns.pairs[j] = dequantisers[i].decode(codes[i][box].pairs[j], field);
            place(i, box, field) = columns;
          }
    }
  };

  static INLINE void load(Ring& ring, Page* cache, const int* pages, int first_key, int end_key) {
    const int steps = 2 * ceil_div(end_key - first_key, KEYS);
    _Pragma("unroll 1") for (int step = 0; step < steps + IN_FLIGHT - 1; ++step) {
      if (step < steps) {
        const int key = first_key + step / 2 * KEYS;
        int numbers[KEYS / PAGE];
        UNROLL for (int i = 0; i < KEYS / PAGE; ++i) numbers[i] = pages[min(key + i * PAGE, end_key - 1) / PAGE];
        Stage& stage = ring.to_fill(step);
        UNROLL for (int i = 0; i < KEYS / PAGE; ++i) {
          Page& page = cache[numbers[i]];
          Part{stage, i * PAGE}.copy((step % 2 ? page.values : page.keys)[blockIdx.x], end_key - key - i * PAGE);
        }
      }
      commit_copies();
      if (const int oldest = step + 1 - IN_FLIGHT; oldest >= 0) {
        wait_for_copies<IN_FLIGHT - 1>();
        if (QUANTISED)
          UNROLL for (int key = 0; key < KEYS; key += PAGE) Part{ring.stages[oldest % STAGES], key}.unpack();
        show_shared_writes();
        ring.mark_filled(oldest);
      }
    }
  }

  static INLINE void attend(Accumulator& attention, Ring& ring, const Share& share, const SharedHead* queries) {
    const int lane = threadIdx.x % 32, first_key = share.first_key();
    const int rounds = ceil_div(share.block_keys() - first_key, KEYS);
    Pair q[HEAD_DIM / 16][4], weights[KEYS / 16][4];
    float scores[KEYS / 8][4] = {}, decays[2];
    UNROLL for (int i = 0; i < HEAD_DIM / 16; ++i) load_matrices(q[i], &queries[lane % 16].vectors[2 * i + lane / 16]);

    const auto start_scores = [&](int round) {
      const Stage& keys = ring.to_read(2 * round);
      pin(q), pin(scores);
      begin_products();
      wgmma<OPERAND, REPLACE>(scores, q[0], keys.boxes);
      UNROLL for (int i = 1; i < HEAD_DIM / 16; ++i) wgmma<OPERAND>(scores, q[i], &keys.boxes[i / 4][0][i % 4 * 2]);
      commit_products();
    };
    const auto take_softmax = [&](int round) {
      pin(scores);
      ring.mark_drained(2 * round);
      const int key = first_key + round * KEYS;
      if (share.masks(key)) attention.mask(scores, 0, share.visible_from(key));
      UNROLL for (int half = 0; half < 2; ++half) decays[half] = attention.exponentiate(scores, 0, half);
      pin(scores);
    };
    // Keep the ring's wait first: its loop stops the assembler from moving the products' wait above the softmax.
    const auto prepare_values = [&](int round) -> const Stage& {
      const Stage& values = ring.to_read(2 * round + 1);
      wait_for_products<0>();
      pin(attention.weighted), pin(weights);
      if (round > 0) ring.mark_drained(2 * round - 1);
      attention.rescale(0, decays);
      UNROLL for (int i = 0; i < KEYS / 16; ++i) attention.round_weights(weights[i], scores, 16 * i);
      return values;
    };
    const auto start_values = [&](const Stage& values) {
      pin(weights), pin(attention.weighted);
      begin_products();
      UNROLL for (int i = 0; i < KEYS / 16; ++i)
        wgmma<OPERAND, ADD, sizeof(values.boxes[0])>(attention.weighted[0], weights[i], values.boxes[0][16 * i]);
      commit_products();
    };

    start_scores(0);
    wait_for_products<0>();
    take_softmax(0);
    _Pragma("unroll 1") for (int round = 1; round < rounds; ++round) {
      const Stage& values = prepare_values(round - 1);
      start_scores(round);
      start_values(values);
      wait_for_products<1>();
      take_softmax(round);
    }
    const Stage& values = prepare_values(rounds - 1);
    start_values(values);
    wait_for_products<0>();
    pin(attention.weighted);
  }

  static INLINE void run(const QkvRow* qkv, Page* cache, const int* positions, const int* query_starts,
                         const int* page_table, const Head* q_gain, Head* out, int sequences, int table_width,
                         const Scalar* sinks, const AxisPositions* by_axis) {
    Shared& shared = *reinterpret_cast<Shared*>(shared_memory());
    start_next_kernel();
    const Share share(positions, query_starts, sequences);
    if (share.is_spare()) return leave_unused();
    const int busy_workers = min(128 * ceil_div(share.rows - share.block_row, 64), WORKERS);  // whole warpgroups
    if (threadIdx.x < STAGES) {
      barrier_init(&shared.ring.filled[threadIdx.x], LOADERS);
      barrier_init(&shared.ring.drained[threadIdx.x], busy_workers);
    }
    __syncthreads();

    if (threadIdx.x >= WORKERS) {
      give_up_registers<LOADER_REGISTERS>();
      wait_for_earlier_kernels();
      load(shared.ring, cache, share.page_numbers(page_table, table_width), share.first_key(), share.block_keys());
    } else {
      claim_registers<worker_registers(WARPGROUPS, BLOCKS_PER_SM, LOADER_REGISTERS)>();
      if (threadIdx.x >= busy_workers) return;
      SharedHead* queries = shared.queries[threadIdx.x / 32];
      wait_for_earlier_kernels();
      share.load_queries(queries, qkv, q_gain, by_axis);
      Accumulator attention;
      attend(attention, shared.ring, share, queries);
      share.store(attention, queries, qkv, sinks, out);
    }
  }
};
