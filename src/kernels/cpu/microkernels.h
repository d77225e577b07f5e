// The contract between the portable loops and the code of one instruction set.
//
// Only plain data crosses it. The files under isa/ are compiled with flags that the processor may
// lack, so they must not share an inline function or a template with any other file.
#pragma once

#include "kernels/common/types.h"

namespace blocksparse::cpu {

// A rectangle of a tensor, in any float type.
struct Patch {
  Elements elements;
  int64_t stride, rows, columns;
};

// Float32 working memory, `stride` floats a row. The stride is a whole number of vectors.
struct Tile {
  float* data;
  int64_t stride;
};

// c (+)= the sum over the terms of a b, in float32.
struct Product {
  struct Term {
    const float* a;  // [rows, depth], or [depth, rows] if `a_transposed`
    const float* b;  // [depth, columns]
    int64_t depth;
    const void* upcoming;  // `upcoming_bytes` to prefetch meanwhile; may be any address
  };

  const Term* terms;
  int term_count;
  int rows;         // a multiple of 8
  int64_t columns;  // a whole number of vectors
  bool a_transposed;
  int64_t a_stride, b_stride;
  int upcoming_bytes;
  Tile c;
  bool accumulate;
};

// The softmaxes work on this many queries at a time, which keeps most rows in the L1 cache.
constexpr int kStripRows = 4;

// The live blocks of one query block, which lie side by side in a packed tensor.
struct BlockRow {
  int block_size;  // a whole number of vectors
  int64_t count;
  float scale;
};

struct Microkernels {
  int lanes;

  // Converts `from` to float32, and fills each row's last vector up with zeros.
  void (*load)(const Patch& from, Tile to);
  // The same, transposed: row c of `to` gets column c of `from`.
  void (*load_transposed)(const Patch& from, Tile to);
  // Rounds to the nearest value of the patch's type, ties to even.
  void (*store)(Tile from, const Patch& to);

  void (*multiply)(const Product& product);

  // visible[n] is null if block n hides nothing, else it has a word for each query. `strip` is room
  // for kStripRows * count * block_size floats.
  void (*softmax)(const BlockRow& row, const uint64_t* const* visible, Elements x, Elements y,
                  float* strip);
  void (*softmax_grad)(const BlockRow& row, Elements dy, Elements y, Elements dx);
};

extern const Microkernels kGeneric, kAvx2, kAvx512, kAvx512Bf16, kNeon;

}  // namespace blocksparse::cpu
