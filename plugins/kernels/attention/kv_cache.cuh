// The KV cache: how a head is kept in it, written to it, and read into tensor-core operands.
//
// Below 16 bits a head is `offset + step * code`, as `lmkiln.compiler.ir.kv` defines. Each 16-bit element of a row
// then holds FIELDS codes, and field f of element e of vector v is column 8 * (FIELDS * v + f) + e. So one field of
// a matrix that `load_matrices` brought is eight neighbouring columns, transposed or not, with no shuffle.
#pragma once
#include "attention/heads.cuh"

template <typename Config>
struct KvCache : Heads<Config> {
  using Base = Heads<Config>;
  using Base::PAGE, Base::TABLE_WINDOW, Base::SMALLEST_STEP, Base::KV_HEADS, Base::KV_BITS, Base::HEAD_VECTORS,
      Base::QUANTISED;
  using typename Base::Head, typename Base::SpreadHead;

  static constexpr int FIELDS = 16 / KV_BITS;
  static constexpr int ROW_VECTORS = ceil_div(HEAD_VECTORS, FIELDS);
  static constexpr unsigned TOP_CODE = (1 << KV_BITS) - 1;

  struct Row {
    Vector vectors[ROW_VECTORS];
  };

  // One KV head's keys, or its values, in one page: the rows, then their params if they are quantised.
  struct Slab {
    Vector vectors[PAGE * ROW_VECTORS + QUANTISED * PAGE / 4];

    INLINE Row* rows() { return reinterpret_cast<Row*>(vectors); }
    INLINE Pair* params() { return reinterpret_cast<Pair*>(vectors + PAGE * ROW_VECTORS); }
  };

  struct Page {
    Slab keys[KV_HEADS], values[KV_HEADS];
  };

  // A sequence's page numbers, by their index in it. A table of windowed pools begins with the window of the sequence's
  // first position in the step.
  static INLINE const int* page_numbers(const int* table, int width, int sequence, int first_position) {
    return table + sequence * width - (TABLE_WINDOW ? max(first_position + 1 - TABLE_WINDOW, 0) / PAGE : 0);
  }

  // A row in shared memory. The params' vector is also the padding with which `load_matrices` meets no bank twice.
  struct SharedRow : Row {
    Pair params;  // the offset and the step, as float16
  };

  // Starts copying ROWS rows. Those from `present` on become zeros: a page's unused slots may hold anything, NaN too.
  template <int ROWS, int THREADS>
  static INLINE void copy_rows(SharedRow* destination, Slab& slab, int slot, int present) {
    constexpr int VECTORS = ROWS * ROW_VECTORS;
    const Vector* source = slab.vectors + slot * ROW_VECTORS;
    UNROLL for (int base = 0; base < VECTORS; base += THREADS) {
      const unsigned i = base + threadIdx.x % THREADS;
      const int row = i / ROW_VECTORS;
      if (VECTORS % THREADS == 0 || i < VECTORS)
        copy_async(&destination[row].vectors[i % ROW_VECTORS], source + i, row < present);
    }
    static_assert(ROWS <= THREADS);
    if (const int row = threadIdx.x % THREADS; QUANTISED && row < ROWS)
      copy_word_async(&destination[row].params, slab.params() + slot + row, row < present);
  }

  // The whole warp must call it.
  static INLINE void copy_row(Row& row, Pair& params, const SharedRow& source) {
    const int lane = threadIdx.x % 32;
    UNROLL for (int base = 0; base < ROW_VECTORS; base += 32)
      if (const int i = base + lane; i < ROW_VECTORS) row.vectors[i] = source.vectors[i];
    if (QUANTISED && lane == 0) params = source.params;
  }

  // Rounds a head whose scalars are bfloat16 if BF16. The whole warp must call it.
  template <bool BF16>
  static INLINE void store_codes(const SpreadHead& head, Row& row, Pair& params) {
    float top = -FLOAT_MAX, minus_bottom = -FLOAT_MAX, nan_unless_finite = 0;
    SpreadHead::for_each([&](int i, int) {
      UNROLL for (int half = 0; half < 2; ++half) {
        const float2 x = to_floats<BF16>(head.pairs[i][half]);
        top = fmaxf(top, fmaxf(x.x, x.y)), minus_bottom = fmaxf(minus_bottom, fmaxf(-x.x, -x.y));
        nan_unless_finite += 0 * x.x + 0 * x.y;
      }
    });
    const float bottom = lane_sum(nan_unless_finite) - lane_max<32>(minus_bottom);
    const Pair rounded = to_pair<false>(bottom, fmaxf((lane_max<32>(top) - bottom) / TOP_CODE, SMALLEST_STEP));
    const float offset = to_floats<false>(rounded).x, step = to_floats<false>(rounded).y;
    const auto code_of = [&](float x) { return unsigned(fminf(fmaxf(rintf((x - offset) / step), 0), TOP_CODE)); };

    unsigned codes[SpreadHead::PER_LANE] = {};  // two columns; of each, the head's first half in the low byte
    UNROLL for (int i = 0; i < 2 * SpreadHead::PER_LANE; ++i) {
      const float2 x = to_floats<BF16>(head.pairs[i / 2][i % 2]);
      codes[i / 2] |= (code_of(x.x) | code_of(x.y) << 16) << 8 * (i % 2);
    }
    UNROLL for (int base = 0; base < 4 * ROW_VECTORS; base += 32) {
      const int word = base + threadIdx.x % 32;
      unsigned packed = 0;
      UNROLL for (int field = 0; field < FIELDS; ++field) {
        const int pair = 4 * (word / 4 * FIELDS + field) + word % 4;
        const int half = pair / SpreadHead::HALF_PAIRS, holder = pair % SpreadHead::HALF_PAIRS;
        UNROLL for (int i = 0; i < SpreadHead::PER_LANE; ++i) {
          const unsigned theirs = __shfl_sync(ALL_LANES, codes[i], holder % 32);
          if (i == holder / 32 && half < 2) packed |= (theirs >> 8 * half & 0x00ff00ff) << KV_BITS * field;
        }
      }
      if (word < 4 * ROW_VECTORS) row.vectors[word / 4].pairs[word % 4] = packed;
    }
    if (threadIdx.x % 32 == 0) params = rounded;
  }

  template <bool BF16>
  static INLINE void store_row(const SpreadHead& head, Row& row, Pair& params) {
    if (QUANTISED) store_codes<BF16>(head, row, params);
    else head.store(reinterpret_cast<Head&>(row));
  }

  // Dequantises the two scalars of an operand's register, each with its own row's params.
  struct Dequantiser {
    Pair offsets, steps;

    INLINE void set(Pair first, Pair second) {
      offsets = __byte_perm(first, second, 0x5410), steps = __byte_perm(first, second, 0x7632);
    }

    // A code set into the mantissa of a power of two whose last place is one gives that power plus the code, exactly.
    INLINE Pair decode(Pair elements, int field) const {
      const bool upper_nibble = KV_BITS == 4 && field % 2;  // taken where it is, which saves a shift
      const Pair base = upper_nibble ? 0x54005400 : 0x64006400;  // 64, or 1024
      const Pair nibbles = upper_nibble ? 0x00f000f0 : 0x000f000f;
      const Pair offset_codes = KV_BITS == 8 ? __byte_perm(elements, base, field ? 0x5351 : 0x5250)
                                             : mask_and_set(elements >> field / 2 * 8, nibbles, base);
      const Pair codes = subtract_halves(offset_codes, base);
      return multiply_add_halves(codes, steps, offsets);
    }
  };

  // Sixteen rows in shared memory, as `mma`'s second operand: keys as they lie, or values TRANSPOSED.
  template <bool TRANSPOSED>
  struct RowTile {
    const SharedRow* rows;
    Dequantiser dequantisers[2];  // of rows 0 to 7, and 8 to 15

    INLINE void open(const SharedRow* first) {
      rows = first;
      const int row = TRANSPOSED ? 2 * (operand_lane() % 4) : operand_lane() / 4;
      UNROLL for (int half = 0; half < 2; ++half)
        if (QUANTISED) dequantisers[half].set(rows[8 * half + row].params, rows[8 * half + row + TRANSPOSED].params);
    }

    // Columns 8 * block to 8 * block + 15, as [block][half of the rows].
    INLINE void load(Pair (&fragment)[4], int block) const {
      const int lane = threadIdx.x % 32;
      if (!QUANTISED) return load_from(fragment, rows[lane % 16].vectors[block + lane / 16]);
      Pair elements[2];
      load_from(elements, rows[lane % 16].vectors[block / FIELDS]);
      UNROLL for (int i = 0; i < 4; ++i)
        fragment[i] = dequantisers[i % 2].decode(elements[i % 2], block % FIELDS + i / 2);
    }

   private:
    template <int COUNT>
    static INLINE void load_from(Pair (&matrices)[COUNT], const Vector& row) {
      TRANSPOSED ? load_matrices_transposed(matrices, &row) : load_matrices(matrices, &row);
    }
  };
};
