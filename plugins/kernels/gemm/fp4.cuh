// 4-bit floats (E2M1) with a byte of scale for each GROUP of inputs, and a float for each feature: NVFP4 and MXFP4.
//
// A code's bits, set down as the sign, the two lowest bits of the exponent and the first of the mantissa, are its
// value times 2^-14 in float16 and 2^-126 in bfloat16. The scale makes up for all of that but 2^-7, which is left to
// the feature's. The product has six significant bits, so either type holds it exactly.
#pragma once
#include "gemm/operands.cuh"

template <int GROUP>
struct Fp4Weights {
  static constexpr Scaling SCALING = Scaling::TWO_LEVEL;

  static INLINE unsigned rotate_right(unsigned word, int bits) { return word >> bits | word << (32 - bits); }

  struct Record {
    // Word s of a lane is its whole fragment for inputs 16s.. of that half, its bits placed to suit `unpack_codes`.
    Vector codes[2][32];

    // A word is two groups of features 2g and 2g + 1. A byte has five bits of exponent and three of mantissa. The
    // first group's bytes lie where the 16-bit type has those bits, and the second's 8 bits on.
    struct alignas(128 / GROUP) Scales {
      unsigned words[32 / GROUP];
    } scales[2][8];
  };

  // The lane's word that has the scales of inputs 16 * step.. of the chunk.
  static INLINE unsigned scale_word(const Record& record, unsigned step) {
    return record.scales[step / 4][operand_lane() / 4].words[step % 4 * 8 / GROUP];
  }

  // That step's, for both features. In bfloat16 they are 2^112 times as large, which sets three bits of exponent.
  static INLINE Pair unpack_scales(unsigned word, unsigned step) {
    const unsigned placed = step * 16 / GROUP % 2 ? rotate_right(word, 8) : word;
    return BFLOAT16 ? mask_and_set(placed, 0x0ff00ff0, 0x70007000) : placed & 0x7f807f80;
  }

  struct Codes {
    Vector words;
    typename Record::Scales scales;

    INLINE void load(const Record& record, int half) {
      const int lane = operand_lane();
      words = record.codes[half][lane];
      scales = record.scales[half][lane / 4];
    }

    // No four shifts of the mask cover a word. So a register whose bits must move by different distances takes them
    // out, and multiplies by a sum of powers of two; the strays carry into no bit of the mask. That makes nine
    // instructions for eight weights, or eight in bfloat16.
    static INLINE void unpack_codes(Pair (&fragment)[4], unsigned word) {
      fragment[0] = word;
      if (BFLOAT16) {
        fragment[1] = rotate_right(word, 3);
        fragment[2] = rotate_right(word, 6);
        fragment[3] = (word & 0x001b001b) * (1 << 3 | 1 << 8 | 1 << 14);
      } else {
        fragment[1] = word << 3;
        fragment[2] = (word & 0x40384038) * (1 << 6 | 1 << 1);
        fragment[3] = (word & 0x20072007) * (1 << 9 | 1 << 2);
      }
      UNROLL for (int i = 0; i < 4; ++i) fragment[i] &= BFLOAT16 ? 0x81c081c0 : 0x8e008e00;
    }

    INLINE void unpack_weights(Pair (&fragment)[4], int step) const {
      unpack_codes(fragment, words.pairs[step]);
      const Pair both = unpack_scales(scales.words[step * 8 / GROUP], step);
      UNROLL for (int i = 0; i < 4; ++i)
        fragment[i] = multiply_pairs(fragment[i], i % 2 ? broadcast<1>(both) : broadcast<0>(both));
    }
  };
};
