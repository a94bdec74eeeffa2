// What the kernels of a mixture's experts share. A pair is one of a token's TOP_K choices: token * TOP_K + place.
//
// In a step of few tokens, each pair is a row of the GEMMs as it stands. With SORTED, pairs are first sorted into tiles
// of ROWS rows, each of one expert, so that an expert's weights are read once for many of its tokens:
//
//   rows ->  | expert 0: 8 | expert 0: 3 ..... | expert 2: 5 ... | empty ........ |
//
// A GEMM can fetch its weights early only if it knows its experts. So the kernel before it lets it start only once the
// routing has been written, unless that kernel is the router itself.
#pragma once
#include "common/common.cuh"

constexpr int NOWHERE = -1;

struct RowTile {
  int expert, rows;
};

struct RowTiles {
  int count;
  RowTile tiles[1];

  // For a GEMM that has not waited for earlier kernels, and whose L1 may therefore hold the last layer's.
  INLINE int fresh_count() const { return load_from_l2(&count); }
  INLINE RowTile fresh_tile(int i) const { return {load_from_l2(&tiles[i].expert), load_from_l2(&tiles[i].rows)}; }
};

// A choice's number among this rank's experts. With DEALT, those begin at `*first`.
template <typename Config>
INLINE int local_expert(int choice, const int* first) {
  const int expert = Config::DEALT ? choice - *first : choice;
  return 0 <= expert && expert < Config::EXPERTS ? expert : NOWHERE;
}
