// nn and tn: each block of the output sums the products along one line of the layout.
#include <cstring>

#include "kernels/cpu/chain/chain.h"
#include "kernels/cpu/checks/tables.h"
#include "kernels/cpu/runtime/parallel.h"
#include "kernels/cpu/runtime/tile_cache.h"

namespace blocksparse::cpu {
namespace {

class Worker {
 public:
  Worker(const SparseProduct& op, const Microkernels& kernels, Executor& executor)
      : op_(op),
        kernels_(kernels),
        inputs_(op.input,
                {Form::kAcross, op.layout.block_size, op.input.size, kernels.floats, kernels.lanes},
                kTileCacheBytes, executor),
        weights_(executor.scratch<float>(kGatheredDepth * op.layout.block_size)),
        sums_{executor.scratch<float>(op.layout.block_size * inputs_.stride()), inputs_.stride()} {}

  void operator()(int64_t index) {
    const int size = op_.layout.block_size;
    const auto task = HeadTask::numbered(index, op_.layout.heads, op_.output.axis.blocks);
    const LineTable::Span span = op_.lines(task.head).span(task.part);
    if (span.count == 0) std::memset(sums_.data, 0, size * sums_.stride * sizeof(float));
    Product::Term terms[kGatheredDepth / 8];
    Product product{terms};
    product.rows = product.a_stride = size;
    product.columns = round_up(op_.input.size, kernels_.lanes);
    product.a_transposed = op_.transposed;
    product.b_stride = inputs_.stride();
    product.upcoming_bytes = size * size * size_of(op_.packed.dtype);
    product.c = sums_;
    for (int64_t at = span.offset, end = at + span.count; at < end; at += product.term_count) {
      product.term_count = gather(task, at, end, terms);
      product.accumulate = at > span.offset;
      kernels_.floats.multiply(product);
    }
    kernels_.store(sums_, block_patch(op_.output, task.sample, task.head, task.part), nullptr);
  }

 private:
  // Takes terms from the entries `first` to `end` of a line, and returns how many.
  int gather(const HeadTask& task, int64_t first, int64_t end, Product::Term* terms) {
    const Layout& layout = op_.layout;
    const LineTable table = op_.lines(task.head);
    const int area = layout.block_area(), most = kGatheredDepth / layout.block_size;
    const int64_t last_entry = op_.output.axis.blocks + layout.blocks - 1;
    const auto packed = [&](uint32_t id) {
      return op_.packed + layout.packed_offset(task.sample, task.head, id < layout.blocks ? id : 0);
    };
    int count = 0;
    for (; count < most && first + count < end; ++count) {
      const auto [id, cross] = table.entry(first + count);
      if (cross - table.entry(first).cross >= inputs_.capacity()) break;
      float* weights = static_cast<float*>(packed(id).data);
      if (op_.packed.dtype != DType::kFloat32) {
        weights = weights_ + count * area;
        kernels_.floats.load_along({packed(id), area, 1, area}, {weights, area});
      }
      terms[count] = {weights, inputs_.tile(task.sample, task.head, cross),
                      op_.input.axis.extent(cross),
                      packed(table.entry(std::min(first + count + most, last_entry)).id).data};
    }
    return count;
  }

  const SparseProduct& op_;
  const Microkernels& kernels_;
  TileCache inputs_;
  float* weights_;
  Tile sums_;
};

}  // namespace

void run(const SparseProduct& op, const InstructionSet& set, Executor& executor) {
  const Layout& layout = op.layout;
  op.transposed ? check_columns(layout) : check_rows(layout);
  parallel_for(executor, op.batch * layout.heads * op.output.axis.blocks,
               layout.scores(op.batch) * op.input.size,
               [&] { return Worker(op, set.for_width(op.input.size), executor); });
}

}  // namespace blocksparse::cpu
