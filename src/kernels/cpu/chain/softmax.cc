// The softmax and its gradient: one task for each row of blocks.
#include <cstring>

#include "kernels/cpu/chain/chain.h"
#include "kernels/cpu/checks/tables.h"
#include "kernels/cpu/runtime/parallel.h"

namespace blocksparse::cpu {
namespace {

// Where the blocks of a task's row lie.
struct Row {
  HeadTask task;
  int64_t first_id, count, offset;

  Row(const Layout& layout, int64_t index)
      : task(HeadTask::numbered(index, layout.heads, layout.queries.blocks)) {
    const LineTable::Span span = layout.rows(task.head).span(task.part);
    first_id = span.offset - layout.queries.blocks;
    count = span.count;
    offset = layout.packed_offset(task.sample, task.head, first_id);
  }
};

// The spare blocks follow a head's last row.
void clear_spare_blocks(const Layout& layout, const Row& row, Elements packed) {
  if (row.task.part + 1 < layout.queries.blocks) return;
  const int64_t spare = layout.blocks - row.first_id - row.count;
  std::memset((packed + row.offset + row.count * layout.block_area()).data, 0,
              spare * layout.block_area() * size_of(packed.dtype));
}

int64_t longest_row(const Layout& layout) {
  uint32_t longest = 0;
  for (int64_t head = 0; head < layout.lut_heads; ++head) {
    for (int line = 0; line < layout.queries.blocks; ++line) {
      longest = std::max(longest, layout.rows(head).span(line).count);
    }
  }
  return longest;
}

class Worker {
 public:
  Worker(const Softmax& op, int64_t longest, const Microkernels& kernels, Executor& executor)
      : op_(op),
        kernels_(kernels),
        visible_(executor.scratch<const uint64_t*>(longest)),
        words_(executor.scratch<uint64_t>(longest * op.layout.block_size)),
        strip_(executor.scratch<float>(longest * op.layout.block_size * kStripRows)) {}

  void operator()(int64_t index) {
    const int size = op_.layout.block_size;
    const Row row(op_.layout, index);
    for (int64_t n = 0; n < row.count; ++n) {
      visible_[n] = visible_keys(row.task, row.first_id + n, words_ + n * size);
    }
    kernels_.softmax({size, row.count, *op_.scale}, visible_, op_.x + row.offset,
                     op_.y + row.offset, strip_);
    clear_spare_blocks(op_.layout, row, op_.y);
  }

 private:
  // Null if the block hides nothing, else `words`, filled in.
  const uint64_t* visible_keys(const HeadTask& task, int64_t id, uint64_t* words) const {
    const Layout& layout = op_.layout;
    const Masks& masks = op_.masks;
    const int size = layout.block_size, query = task.part * size;
    const int key = layout.rows(task.head).entry(layout.queries.blocks + id).cross * size;
    const uint32_t mask_id = masks.id(layout, task.head, id);
    const uint64_t real = masks.real_keys(layout, task.sample, key, size);
    const auto word = [&](int r) {
      return real & masks.allowed_keys(layout, mask_id, query + r, key, size);
    };
    // Without an element mask, no query sees less than both the first and the last.
    if (mask_id == kFullBlock && (word(0) & word(size - 1)) == first_bits(size)) return nullptr;
    for (int r = 0; r < size; ++r) words[r] = word(r);
    return words;
  }

  const Softmax& op_;
  const Microkernels& kernels_;
  const uint64_t** visible_;
  uint64_t* words_;
  float* strip_;
};

template <class Op, class MakeWorker>
void for_each_row(const Op& op, Executor& executor, MakeWorker make_worker) {
  parallel_for(executor, op.batch * op.layout.heads * op.layout.queries.blocks,
               op.layout.scores(op.batch) * kWorkPerSoftmaxScore, make_worker);
}

}  // namespace

void run(const Softmax& op, const InstructionSet& set, Executor& executor) {
  check_rows(op.layout);
  check_mask_ids(op.layout, op.masks);
  const int64_t longest = longest_row(op.layout);
  for_each_row(op, executor,
               [&] { return Worker(op, longest, set.for_width(op.layout.block_size), executor); });
}

void run(const SoftmaxGrad& op, const InstructionSet& set, Executor& executor) {
  check_rows(op.layout);
  const int size = op.layout.block_size;
  for_each_row(op, executor, [&] {
    return [&](int64_t index) {
      const Row row(op.layout, index);
      set.for_width(size).softmax_grad({size, row.count, *op.scale}, op.dy + row.offset,
                                       op.y + row.offset, op.dx + row.offset);
      clear_spare_blocks(op.layout, row, op.dx);
    };
  });
}

}  // namespace blocksparse::cpu
