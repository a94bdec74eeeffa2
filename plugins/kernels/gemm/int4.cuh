// 4-bit weights with a scale and a zero point for each GROUP of inputs.
#pragma once
#include "gemm/operands.cuh"

template <int GROUP_SIZE>
struct Int4Weights {
  static constexpr Scaling SCALING = Scaling::IN_UNPACKING;
  static constexpr int GROUP = GROUP_SIZE;

  struct Record {
    // Word s of a lane is its whole fragment for inputs 16s.. of that half; nibbles i and i + 4 make register i.
    struct alignas(16) Words {
      unsigned steps[4];
    } codes[2][32];

    // For features 2g and 2g + 1. The zeros carry the same offset that unpacking gives the codes.
    struct alignas(8) Params {
      Pair scales, zeros;
    } params[CHUNK / GROUP][8];
  };

  // A lane's share of 64 inputs of one record, on its way from shared memory to the tensor cores.
  struct Codes {
    static constexpr int GROUPS = ceil_div(64, GROUP);
    typename Record::Words words;
    typename Record::Params params[GROUPS];

    INLINE void load(const Record& record, int half) {
      const int lane = operand_lane();
      words = record.codes[half][lane];
      UNROLL for (int i = 0; i < GROUPS; ++i) params[i] = record.params[half * 64 / GROUP + i][lane / 4];
    }

    // A nibble set into the mantissa of a power of two whose last place is one gives that power plus the code, exactly.
    INLINE void unpack_offset_codes(Pair (&fragment)[4], int step) const {
      const unsigned word = words.steps[step];
      UNROLL for (int i = 0; i < 4; ++i) {
        if (BFLOAT16) fragment[i] = mask_and_set(word >> 4 * i, 0x000f000f, 0x43004300);  // 128 + code
        else if (i % 2 == 0) fragment[i] = mask_and_set(word >> 4 * i, 0x000f000f, 0x64006400);  // 1024 + code
        else fragment[i] = mask_and_set(word >> 4 * (i - 1), 0x00f000f0, 0x54005400);  // 64 + code, saving a shift
      }
    }

    INLINE auto params_of(int step) const { return params[step * 16 / GROUP]; }

    INLINE void unpack_weights(Pair (&fragment)[4], int step) const {
      unpack_offset_codes(fragment, step);
      const auto group = params_of(step);
      UNROLL for (int i = 0; i < 4; i += 2) {
        fragment[i] = shift_and_scale<0>(fragment[i], group.zeros, group.scales);
        fragment[i + 1] = shift_and_scale<1>(fragment[i + 1], group.zeros, group.scales);
      }
    }
  };
};
