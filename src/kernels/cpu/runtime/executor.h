// The threads and the working memory that a caller lends to the CPU kernels.
#pragma once

#include <functional>

#include "kernels/common/core/types.h"

namespace blocksparse::cpu {

class Executor {
 public:
  virtual ~Executor() = default;

  virtual int threads() const = 0;
  // Calls body(0) to body(workers - 1), side by side if it can, and waits for them all.
  virtual void run(int workers, const std::function<void(int)>& body) = 0;
  // Memory on a 64-byte boundary that lasts as long as the executor. Throws when there is none.
  virtual void* allocate(int64_t bytes) = 0;

  template <class T>
  T* scratch(int64_t count) {
    return static_cast<T*>(allocate(count * sizeof(T)));
  }
};

}  // namespace blocksparse::cpu
