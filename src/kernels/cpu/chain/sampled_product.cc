// nt: one small product for each live block.
#include <cstring>

#include "kernels/cpu/chain/chain.h"
#include "kernels/cpu/checks/tables.h"
#include "kernels/cpu/runtime/parallel.h"
#include "kernels/cpu/runtime/tile_cache.h"

namespace blocksparse::cpu {
namespace {

int64_t blocks_per_task(const Layout& layout) { return kScoresPerTask / layout.block_area(); }
int64_t tasks_per_head(const Layout& layout) {
  return ceil_div(layout.blocks, blocks_per_task(layout));
}

class Worker {
 public:
  Worker(const SampledProduct& op, const Microkernels& kernels, Executor& executor)
      : op_(op),
        kernels_(kernels),
        arithmetic_(kernels.arithmetic_for(op.keys.elements.dtype)),
        queries_(op.queries, shape(Form::kAlong), 0, executor),
        keys_(op.keys, shape(Form::kTransposed), kTileCacheBytes, executor),
        scores_(executor.scratch<float>(op.layout.block_area())) {}

  void operator()(int64_t index) {
    const Layout& layout = op_.layout;
    const auto task = HeadTask::numbered(index, layout.heads, tasks_per_head(layout));
    const int64_t first = task.part * blocks_per_task(layout);
    const int64_t end = std::min(layout.blocks, first + blocks_per_task(layout));
    for (int64_t id = first; id < end; ++id) compute_block(task.sample, task.head, id);
  }

 private:
  TileShape shape(Form form) const {
    return {form, op_.layout.block_size, op_.keys.size, arithmetic_, kernels_.lanes};
  }

  void compute_block(int64_t sample, int64_t head, int64_t id) {
    const Layout& layout = op_.layout;
    const int size = layout.block_size;
    const Coordinate at = layout.coordinate(head, id);
    // A spare block lies past both lengths, and so has no rows.
    const Patch target{op_.packed + layout.packed_offset(sample, head, id), size,
                       layout.queries.extent(at.query_block), layout.keys.extent(at.key_block)};
    const bool whole = target.rows == size && target.columns == size;
    const DType dtype = op_.packed.dtype;
    if (!whole) std::memset(target.elements.data, 0, layout.block_area() * size_of(dtype));
    if (target.rows == 0) return;

    const bool direct = whole && dtype == DType::kFloat32;
    const Tile scores{direct ? static_cast<float*>(target.elements.data) : scores_, size};
    const Product::Term term{
        queries_.tile(sample, head, at.query_block), keys_.tile(sample, head, at.key_block),
        ceil_div(op_.keys.size, arithmetic_.packing), (target.elements + layout.block_area()).data};
    Product product{&term};
    product.rows = product.columns = size;
    product.a_stride = queries_.stride();
    product.b_stride = keys_.stride();
    product.upcoming_bytes = layout.block_area() * size_of(dtype);
    product.c = scores;
    arithmetic_.multiply(product);
    if (!direct) kernels_.store(scores, target, nullptr);
  }

  const SampledProduct& op_;
  const Microkernels& kernels_;
  const Arithmetic& arithmetic_;
  TileCache queries_, keys_;
  float* scores_;
};

}  // namespace

void run(const SampledProduct& op, const InstructionSet& set, Executor& executor) {
  const Layout& layout = op.layout;
  check_coordinates(layout);
  parallel_for(executor, op.batch * layout.heads * tasks_per_head(layout),
               layout.scores(op.batch) * op.keys.size,
               [&] { return Worker(op, set.for_width(layout.block_size), executor); });
}

}  // namespace blocksparse::cpu
