// One vector of a tile's queries, and its column of a panel of scores.
#pragma once

#include "kernels/common/sparsity/layout.h"
#include "kernels/cpu/micro/microkernels.h"
#include "kernels/cpu/micro/vector.h"

namespace blocksparse::cpu {
namespace {

BS_INLINE Units units_of_vector(int lane) {
  return ((1u << ceil_div(kLanes, kUnit)) - 1) << lane / kUnit;
}

// This mask leaves a token's number unchanged, and makes a spare slot's small enough that no
// distance overflows.
constexpr int kTokenBits = 2 * kMaxLength - 1;

BS_INLINE Integers query_tokens(const ScorePanel& panel, int lane) {
  return read<Integers>(panel.positions + lane) & kTokenBits;
}

BS_INLINE int key_token(const ScorePanel& panel, int position) {
  return panel.key_tokens ? panel.key_tokens[position] & kTokenBits : position;
}

struct Column {
  const ScorePanel panel;  // a copy, which no store can alias
  int lane;
  Integers tokens = query_tokens(panel, lane);

  // Calls visit(offset in the panel, run) for each run that one of the queries may see.
  template <class Visit>
  BS_INLINE void for_each_run(Visit visit) const {
    int64_t at = lane;
    for (int n = 0; n < panel.run_count; ++n) {
      const KeyRun run = panel.runs[n];
      if (run.seeing & units_of_vector(lane)) visit(at, run);
      at += run.keys * panel.width;
    }
  }

  // Calls visit(offset in the panel, key position) for every `step`th key of those runs.
  template <class Visit>
  BS_INLINE void for_each_key(int step, Visit visit) const {
    for_each_run([&](int64_t at, const KeyRun& run) BS_INLINE_LAMBDA {
      for (int c = 0; c < run.keys; c += step, at += step * panel.width)
        visit(at, run.first_key + c);
    });
  }

  // Calls visit(offset in the panel, key position, hide) for each of their keys. hide(x, y) is y
  // where the score is hidden.
  template <class Visit>
  BS_INLINE void for_each_score(Visit visit) const {
    for_each_run([&](int64_t at, const KeyRun& run) BS_INLINE_LAMBDA {
      if (!(run.masked & units_of_vector(lane))) {
        for (int first = 0; first < run.keys; first += 4) {
          _Pragma("GCC unroll 4") for (int c = 0; c < 4; ++c, at += panel.width) {
            visit(at, run.first_key + first + c, [](Floats x, float) { return x; });
          }
        }
      } else {
        Words bits = read<Words>(run.visible + lane) >> run.first_bit;
        for (int c = 0; c < run.keys; ++c, at += panel.width, bits >>= 1) {
          visit(at, run.first_key + c,
                [bits](Floats x, float hidden) { return (bits & 1) != 0 ? x : splat(hidden); });
        }
      }
    });
  }
};

// Leaves out those whose queries see nothing.
template <class Body>
BS_INLINE void for_each_column(const ScorePanel& panel, Body body) {
  for (int lane = 0; lane < panel.width; lane += kLanes) {
    if (panel.seeing & units_of_vector(lane)) body(Column{panel, lane});
  }
}

}  // namespace
}  // namespace blocksparse::cpu
