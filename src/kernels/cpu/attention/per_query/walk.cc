#include "kernels/cpu/attention/per_query/walk.h"

#include <cstring>

#include "kernels/cpu/attention/tiled/slots.h"
#include "kernels/cpu/masks/pack_flags.h"
#include "kernels/cpu/runtime/huge_pages.h"
#include "kernels/cpu/runtime/tile_cache.h"

namespace blocksparse::cpu {

ChunkWalk::ChunkWalk(const Attention& op, const ChunkPlan& plan, int64_t record_words,
                     const Microkernels& kernels, Executor& executor)
    : op_(op),
      kernels_(kernels),
      choosers_(op, plan, executor),
      spare_(plan.most_members()),
      record_words_(record_words),
      records_{nullptr, tile_stride(record_words, kernels.lanes)},
      biases_(op.scores.biases.are_given()
                  ? executor.scratch<float>(op.block_size() * kGroupPositions)
                  : nullptr) {
  if (op.scores.biases.dense.is_given()) {
    gathered_ = executor.scratch<float>(op.block_size() * kGroupPositions);
    std::memset(gathered_, 0, op.block_size() * kGroupPositions * sizeof(float));
  }
  const int64_t words = (spare_ + 1) * records_.stride;
  records_.data = executor.scratch<float>(words);
  ask_for_huge_pages(records_.data, words * sizeof(float));
}

void ChunkWalk::begin(const Chunk& chunk) {
  chunk_ = chunk;
  choosers_.find(chunk);
  panel_.runs = runs_;
  panel_.keys = op_.block_size();
  panel_.run_count = ceil_div(panel_.keys, kRunKeys);
  panel_.positions = positions_;
  panel_.rule = chunk.sequence.score_rule();
  panel_.dropout = chunk.sequence.dropout();
  std::fill_n(records_.data + spare_ * records_.stride, record_words_, 0.f);
}

Patch ChunkWalk::key_rows(const Choosers::List& list, const Dense& dense) const {
  return key_patch(chunk_->sequence, dense, list.block * op_.block_size(), list.real_keys);
}

void ChunkWalk::find_biases(const Choosers::List& list, int count) {
  const Biases& biases = op_.scores.biases;
  if (gathered_) {
    const int size = panel_.keys, start = list.block * size;
    const Extent keys = chunk_->sequence.keys.within(start, size);
    const Elements all{gathered_, biases.dense.elements.dtype};
    for (int lane = 0; lane < count; ++lane) {
      std::memcpy((all + (lane * size + keys.first - start)).data,
                  chunk_->cells(biases.dense, members_[lane], keys).data,
                  keys.count * size_of(all.dtype));
    }
    kernels_.floats.load_transposed({all, size, panel_.width, size}, {biases_, panel_.width});
  }
  if (const RelativeBias& relative = biases.relative; relative.values) {
    kernels_.look_up_relative(panel_, {relative.of_head(chunk_->sequence.head), 0, relative.reach},
                              biases_, gathered_ != nullptr);
  }
}

int ChunkWalk::make_panel(const Choosers::List& list, int first) {
  const Chunk& chunk = *chunk_;
  const Sequence& sequence = chunk.sequence;
  const int size = panel_.keys, left = list.count - first;
  // A list's panels are about equally wide, since a narrow one multiplies slowly.
  const int width =
      round_up(ceil_div(left, ceil_div(left, kGroupPositions)), std::max(kernels_.lanes, kUnit));
  const int count = std::min(left, width);
  std::fill(std::copy_n(list.members + first, count, members_), members_ + width, spare_);
  panel_.width = width;
  used_lanes_ = round_up(count, kUnit);
  panel_.seeing = first_bits(width / kUnit);

  const int first_key = list.block * size + sequence.k_shift;
  const bool is_masked = list.real_keys != first_bits(size) || sequence.has_segments() ||
                         op_.mask.is_given() ||
                         (op_.selection.is_causal &&
                          chunk.row_of(members_[0]) + sequence.q_shift < first_key + size - 1);
  if (is_masked || !panel_.rule.is_plain() || panel_.dropout.is_on()) {
    for (int lane = 0; lane < count; ++lane)
      positions_[lane] = chunk.row_of(members_[lane]) + sequence.q_shift;
  }
  if (is_masked) find_visible(list, count);
  for (int n = 0; n < panel_.run_count; ++n) {
    runs_[n] = {first_key + n * kRunKeys, std::min(size, kRunKeys), panel_.seeing,
                is_masked ? panel_.seeing : 0, visible_[n]};
  }
  if (biases_) find_biases(list, count);
  return count;
}

void ChunkWalk::find_visible(const Choosers::List& list, int count) {
  const Sequence& sequence = chunk_->sequence;
  const int start = list.block * panel_.keys;
  const Extent keys = sequence.keys.within(start, panel_.keys);
  std::optional<int64_t> segment;
  uint64_t allowed = list.real_keys;
  for (int lane = 0; lane < panel_.width; ++lane) {
    if (lane < count && sequence.has_segments()) {
      const int64_t own = sequence.query_segment(positions_[lane] - sequence.q_shift);
      if (segment != own) allowed = list.real_keys & keys_in_segment(start, own);
      segment = own;
    }
    uint64_t bits = lane < count ? allowed : 0;
    if (lane < count && op_.mask.is_given()) {
      const Elements flags = chunk_->cells(op_.mask, members_[lane], keys);
      bits &= pack_flags(static_cast<const uint8_t*>(flags.data), keys.count)
              << (keys.first - start);
    }
    if (op_.selection.is_causal)
      bits &= first_bits(positions_[lane] + 1 - start - sequence.k_shift);
    for (int n = 0; n < kRuns; ++n) visible_[n][lane] = bits >> n * kRunKeys;
  }
}

uint64_t ChunkWalk::keys_in_segment(int start, int64_t segment) const {
  const Sequence& sequence = chunk_->sequence;
  const Extent keys = sequence.keys.within(start, panel_.keys);
  uint64_t bits = 0;
  for (int key = keys.first; key < keys.end(); ++key)
    bits |= uint64_t{sequence.key_segment(keys.row_of(key)) == segment} << (key - start);
  return bits;
}

void ChunkWalk::expect_next_keys(const Choosers::List& list) {
  lookahead_.count = 0;
  if (&list == &choosers_.lists().back()) return;
  const Sequence& sequence = chunk_->sequence;
  const Extent keys = sequence.keys.within((&list)[1].block * panel_.keys, panel_.keys);
  for (const Dense* dense : {&op_.v, &op_.k})
    expect(lookahead_, adjacent_keys(sequence, *dense, keys));
}

void ChunkWalk::expect_next_records(const Choosers::List& list, int done) {
  // What is left of the last panel's request comes too late.
  if (lookahead_.count > 0 && lookahead_.pending[lookahead_.count - 1].numbers) --lookahead_.count;
  const Choosers::List* next = &list;
  if (done == list.count) {
    if (next++ == &choosers_.lists().back()) return;
    done = 0;
  }
  constexpr int64_t kWord = sizeof(float);
  expect(lookahead_, {{records_.data, DType::kFloat32}, records_.stride * kWord, record_words_},
         next->members + done, first_bits(next->count - done));
  set_pace(lookahead_);
  if (!op_.may_hide_blocks()) return;
  const Extent keys = chunk_->sequence.keys.within(next->block * panel_.keys, panel_.keys);
  for (const DenseBias* dense : {&op_.mask, &op_.scores.biases.dense}) {
    if (!dense->is_given()) continue;
    for (int n = done; n < std::min(next->count, done + kGroupPositions); ++n)
      prefetch(chunk_->cells(*dense, next->members[n], keys).data, 0);
  }
}

}  // namespace blocksparse::cpu
