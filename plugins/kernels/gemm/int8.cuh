// int8 weights with a scale for each feature.
#pragma once
#include "gemm/operands.cuh"

struct Int8Weights {
  static constexpr Scaling SCALING = Scaling::PER_FEATURE;
  using Record = ByteRecord;
  using Codes = ByteCodes;
};
