// Moves data between tensors of any float type and float32 tiles.
#pragma once

#include "kernels/cpu/micro/vector.h"
#include "kernels/cpu/microkernels.h"

namespace blocksparse::cpu {
namespace {

void load_tile(const Patch& from, Tile to) {
  with_type(from.elements, [=](const auto* source) {
    for (int64_t r = 0; r < from.rows; ++r) {
      for (int64_t c = 0; c < from.columns; c += kLanes) {
        store(to.data + r * to.stride + c,
              load_up_to(source + r * from.stride + c, from.columns - c));
      }
    }
  });
}

void load_transposed_tile(const Patch& from, Tile to) {
  with_type(from.elements, [=](const auto* source) {
    for (int64_t r = 0; r < from.rows; r += kLanes) {
      for (int64_t c = 0; c < from.columns; c += kLanes) {
        Floats square[kLanes];
        BS_UNROLL
        for (int i = 0; i < kLanes; ++i) {
          square[i] = r + i < from.rows
                          ? load_up_to(source + (r + i) * from.stride + c, from.columns - c)
                          : Floats{};
        }
        transpose(square);
        BS_UNROLL
        for (int i = 0; i < kLanes; ++i) {
          if (c + i < from.columns) store(to.data + (c + i) * to.stride + r, square[i]);
        }
      }
    }
  });
}

void store_tile(Tile from, const Patch& to) {
  with_type(to.elements, [=](auto* target) {
    for (int64_t r = 0; r < to.rows; ++r) {
      for (int64_t c = 0; c < to.columns; c += kLanes) {
        store_up_to(target + r * to.stride + c, load(from.data + r * from.stride + c),
                    to.columns - c);
      }
    }
  });
}

}  // namespace
}  // namespace blocksparse::cpu
