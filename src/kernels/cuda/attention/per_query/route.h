// Attention under a selection with a row of ids for each query, key block by key block.
//
// Adjacent queries with unlike choices would each pay for all their neighbours' blocks. So these
// kernels list the queries that chose each block, gather their rows, and compute no other score.
// What a block adds to a query's result is a *term*. Terms go to workspace, and are added up in the
// order of their blocks.
#pragma once

#include "kernels/common/attention/attention.h"
#include "kernels/cuda/run.h"

namespace blocksparse::cuda::per_query {

// Whether these kernels can serve a call, and have less to do than those that go by tables.
bool suits(const Attention& op);
bool suits(const AttentionGrad& grad);

void run(const Attention& op, const Stream& stream);
void run(const AttentionGrad& grad, const Stream& stream);

}  // namespace blocksparse::cuda::per_query
