// The screen's dot products of bytes for x86 processors without VNNI, at any width of vector.
#pragma once

#include "kernels/cpu/micro/vector.h"

namespace blocksparse::cpu {
namespace {

// The sum of two products saturates at 16 bits, so the queries' digits have only 7.
struct PairedBytes {
  using Sums = Integers;
  static constexpr int kPacking = 4, kLevels = 63, kKeyOffset = 128;

  static BS_INLINE Sums add(Sums sum, Sums keys, Sums queries) {
    const Sums ones = Sums{} + 0x10001;
    Sums pairs, fours;
    asm("vpmaddubsw %2, %1, %0" : "=v"(pairs) : "v"(keys), "v"(queries));
    asm("vpmaddwd %2, %1, %0" : "=v"(fours) : "v"(pairs), "v"(ones));
    return sum + fours;
  }
};

}  // namespace
}  // namespace blocksparse::cpu
