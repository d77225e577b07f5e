#include "kernels/cpu/run.h"

#include <sys/mman.h>
#include <unistd.h>

#include "kernels/common/parameters.h"
#include "kernels/cpu/attention.h"
#include "kernels/cpu/chain.h"
#include "kernels/cpu/decoding.h"

namespace blocksparse::cpu {
namespace {

// A large output is fresh from the operating system, and faulting it in 4 KB at a time can take
// longer than computing it.
void ask_for_huge_pages(const Tensor& tensor) {
  const int64_t bytes = tensor.size() * size_of(tensor.dtype), page = sysconf(_SC_PAGESIZE);
  if (bytes < 4 << 20) return;
  const intptr_t start = reinterpret_cast<intptr_t>(tensor.data), first = round_up(start, page);
  madvise(reinterpret_cast<void*>(first), (start + bytes - first) / page * page, MADV_HUGEPAGE);
}

template <class Parameters>
void run_best(const Parameters& op, const InstructionSet& set, Executor& executor) {
  run(op, set, executor);
}

void run_best(const Attention& op, const InstructionSet& set, Executor& executor) {
  is_decoding(op) ? decode(op, set, executor) : run(op, set, executor);
}

}  // namespace

void run(const Call& call, const InstructionSet& set, Executor& executor) {
  if (call.has_nothing_to_write()) return;
  for (const Tensor& output : call.outputs) ask_for_huge_pages(output);
  with_parameters(call, [&](const auto& op) { run_best(op, set, executor); });
}

}  // namespace blocksparse::cpu
