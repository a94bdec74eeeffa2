// FP8 (E4M3) weights with a scale for each feature and chunk.
#pragma once
#include "gemm/operands.cuh"

// For FP8 activations.
struct Fp8BlockWeights {
  static constexpr Scaling SCALING = Scaling::PER_CHUNK;

  struct Record {
    ByteRecord codes;
    float2 scales[8];  // of features 2g and 2g + 1
  };

  struct Codes : ByteCodes {
    float2 scales;

    INLINE void load(const Record& record, int half) {
      ByteCodes::load(record.codes, half);
      scales = record.scales[operand_lane() / 4];
    }
  };
};

// For 16-bit activations, on any card: the weights are widened in registers.
struct Fp8WidenedWeights {
  static constexpr Scaling SCALING = Scaling::IN_UNPACKING;

  struct Record {
    // A word makes two registers of a fragment: its even bytes are those of feature 2g, and its odd ones of 2g + 1.
    ByteRecord codes;
    uint2 scales[8];  // each twice over, and times the power of two that `widen` leaves out
  };

  struct Codes : ByteCodes {
    uint2 scales;

    INLINE void load(const Record& record, int half) {
      ByteCodes::load(record.codes, half);
      scales = record.scales[operand_lane() / 4];
    }

    // Moves the odd bytes' exponents and mantissas to where the 16-bit type has them. The exponent's bias stays, so
    // the results are too small by 2^8 in float16, and by 2^120 in bfloat16.
    static INLINE Pair widen(unsigned bytes) {
      return (bytes & 0x80008000) | (bytes & 0x7f007f00) >> (BFLOAT16 ? 4 : 1);
    }

    INLINE void unpack_weights(Pair (&fragment)[4], int step) const {
      UNROLL for (int i = 0; i < 4; i += 2) {
        const unsigned word = fragments[step / 2].pairs[step % 2 * 2 + i / 2];
        fragment[i] = multiply_pairs(widen(word << 8), scales.x);
        fragment[i + 1] = multiply_pairs(widen(word), scales.y);
      }
    }
  };
};
