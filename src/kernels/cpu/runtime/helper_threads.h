// Threads that last from call to call.
#pragma once

#include <functional>

namespace blocksparse::cpu {

// Calls `body`, and offers it to up to `helpers` other threads meanwhile. Waits for those that have
// taken it up by the time that the caller is done, which may be none. `body` must not throw.
void run_with_helpers(int helpers, const std::function<void()>& body);

}  // namespace blocksparse::cpu
