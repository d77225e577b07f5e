// The results for rows that belong to no sequence, which no task of the fused op visits.
#pragma once

#include "kernels/common/attention/attention.h"

namespace blocksparse::cpu {

// For an op that has passed check_sequences.
void write_padding(const Attention& op);
void write_padding(const AttentionGrad& grad);

}  // namespace blocksparse::cpu
