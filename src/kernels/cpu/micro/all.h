// The table of microkernels that a file under isa/ exports.
#pragma once

#include "kernels/cpu/micro/biases.h"
#include "kernels/cpu/micro/choosing.h"
#include "kernels/cpu/micro/decoding.h"
#include "kernels/cpu/micro/full_panel.h"
#include "kernels/cpu/micro/kept_runs.h"
#include "kernels/cpu/micro/multiply.h"
#include "kernels/cpu/micro/narrow.h"
#include "kernels/cpu/micro/rows.h"
#include "kernels/cpu/micro/screen.h"
#include "kernels/cpu/micro/softmax.h"
#include "kernels/cpu/micro/tiles.h"
#include "kernels/cpu/micro/weights.h"

namespace blocksparse::cpu {
namespace {

// `Step` multiplies two words, each of which holds one or two of `Element`.
template <class Step, class Element>
constexpr Arithmetic arithmetic_of(Arithmetic::Load along, Arithmetic::Load across,
                                   Arithmetic::Load transposed) {
  return {sizeof(float) / sizeof(Element),
          along,
          across,
          transposed,
          multiply<Step>,
          narrow_dots<Step>,
          narrow_sums<Step>,
          add_kept_run<Step, Element>,
          weigh<Element>,
          full_panel_kernel<Step, Element>()};
}

constexpr Arithmetic kFloats =
    arithmetic_of<FusedMultiply, float>(load_tile, load_tile, load_transposed_tile);

// A constant, so that no code of this instruction set runs while the library loads.
constexpr Microkernels all_microkernels(const ScreenKernels* screen,
                                        Arithmetic bfloat16 = kFloats) {
  return {kLanes,
          kFloats,
          bfloat16,
          store_tile,
          gather_transposed,
          row_dots,
          weighted_sum,
          shares,
          softmax,
          softmax_grad,
          weigh_backward,
          look_up_relative,
          sum_by_lag,
          sum_times_distance,
          kDecoding,
          screen,
          kChoosing};
}

}  // namespace
}  // namespace blocksparse::cpu
