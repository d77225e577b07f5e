// As many floats as one access to memory can move.
#pragma once

namespace blocksparse::cuda {

struct alignas(16) Four {
  float at[4];
};

}  // namespace blocksparse::cuda
