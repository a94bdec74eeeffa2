// FP8 (E4M3) weights with a scale for each feature, for FP8 activations.
#pragma once
#include "gemm/operands.cuh"

struct Fp8ChannelWeights {
  static constexpr Scaling SCALING = Scaling::PER_FEATURE;
  using Record = ByteRecord;
  using Codes = ByteCodes;
};
