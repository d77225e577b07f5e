// The table of microkernels that a file under isa/ exports.
#pragma once

#include "kernels/cpu/micro/multiply.h"
#include "kernels/cpu/micro/softmax.h"
#include "kernels/cpu/micro/tiles.h"

namespace blocksparse::cpu {
namespace {

// A constant, so that no code of this instruction set runs while the library loads.
constexpr Microkernels kAll{kLanes,   load_tile, load_transposed_tile, store_tile,
                            multiply, softmax,   softmax_grad};

}  // namespace
}  // namespace blocksparse::cpu
