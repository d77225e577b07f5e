// A bitmap of blocks by choosers sorts the choices and joins the repeats.
#include "kernels/cuda/attention/per_query/lists.h"

#include "kernels/cuda/primitives/partial_sums.h"
#include "kernels/cuda/selection/choices.h"

namespace blocksparse::cuda::per_query {
namespace {

// A bit for each chooser of each list, in runs of 16 bytes.
struct Bitmap {
  static constexpr int kRunBits = 128;

  uint4* runs;             // [lists, runs_per_list]
  uint32_t* marks_before;  // for each run, in its list
  uint32_t runs_per_list;

  static uint32_t runs_for(const Chunk& chunk) { return ceil_div(chunk.choosers(), kRunBits); }

  BS_DEVICE int64_t run_of(int64_t list, uint32_t chooser) const {
    return list * runs_per_list + chooser / kRunBits;
  }

  // Returns whether the mark is new.
  BS_DEVICE bool mark(int64_t list, uint32_t chooser) const {
    uint32_t* word = &runs[run_of(list, chooser)].x + chooser % kRunBits / 32;
    const uint32_t bit = 1u << chooser % 32;
    return !(fetch_or_global(word, bit) & bit);
  }

  // Among the first `bits` of a run.
  BS_DEVICE uint32_t marks_in(int64_t run, int bits = kRunBits) const {
    const uint4 loaded = load_global<uint4>(runs + run);
    const uint32_t words[] = {loaded.x, loaded.y, loaded.z, loaded.w};
    uint32_t marks = 0;
    BS_UNROLL
    for (int n = 0; n < 4; ++n) marks += count_bits(words[n] & first_bits(bits - 32 * n));
    return marks;
  }

  BS_DEVICE uint32_t place_in_list(int64_t list, uint32_t chooser) const {
    const int64_t run = run_of(list, chooser);
    return load_global<uint32_t>(marks_before + run) + marks_in(run, chooser % kRunBits);
  }
};

// A thread marks one choice.
struct MarkKernel {
  static constexpr int kThreads = 256, kResident = 4;

  Attention op;
  Chunk chunk;
  Bitmap bitmap;
  uint32_t* blocks;  // [heads, choosers, count]: kSpare for a repeat, or an id that names none

  BS_DEVICE void operator()(HeadTask task) const {
    const uint32_t n = task.part * kThreads + thread_index(), count = chunk.count.value();
    const uint32_t chooser = chunk.count.quotient(n), row = chooser * chunk.sharers.value();
    if (chooser >= chunk.choosers()) return;
    const Sequence sequence = chunk.sequence(op, task.head).sharer(chunk.head_step_of(row));
    const Choices<false> choices(op, op.sharing.number(sequence.index, sequence.head));
    const Choice choice = choices.at(chunk.query_of(row) * count + chunk.count.remainder(n));
    const bool counts =
        choice.exists() && bitmap.mark(task.head * op.keys.blocks + choice.block, chooser);
    store_global(blocks + task.head * chunk.choosers() * count + n, counts ? choice.block : kSpare);
  }
};

// A warp counts the marks of one list, and takes room for its entries and shares.
struct CountKernel {
  static constexpr int kThreads = 128, kResident = 8, kWarps = kThreads / 32;

  Bitmap bitmap;
  Lists lists;
  uint32_t list_count, sharers;

  BS_DEVICE void operator()(HeadTask task) const {
    const uint32_t list = task.part * kWarps + warp_index();
    if (list >= list_count) return;
    uint32_t entries = 0;
    for (uint32_t first = 0; first < bitmap.runs_per_list; first += 32) {
      const bool exists = first + lane_index() < bitmap.runs_per_list;
      const int64_t run = bitmap.run_of(list, 0) + first + lane_index();
      const uint32_t before = take_in_turn(entries, exists ? bitmap.marks_in(run) : 0);
      if (exists) store_global(bitmap.marks_before + run, before);
    }
    const uint32_t rows = entries * sharers, later = rows == 0 ? 0 : (rows - 1) / kShareRows;
    uint32_t first_later = 0;
    if (lane_index() == 0) {
      const uint32_t first_entry = fetch_add_global(&lists.counters->entries, entries);
      if (later > 0) first_later = fetch_add_global(&lists.counters->later_shares, later);
      store_global(lists.lists + list, List{first_entry, rows, first_later, later});
    }
    first_later = shuffle(first_later, 0);
    for (uint32_t n = lane_index(); n < later; n += 32)
      store_global(lists.later_shares + first_later + n, Share{list, (n + 1) * kShareRows});
  }
};

// A thread enters one choice.
struct EntryKernel {
  static constexpr int kThreads = 256, kResident = 4;

  Chunk chunk;
  Bitmap bitmap;
  Lists lists;
  const uint32_t* blocks;
  int key_blocks;

  BS_DEVICE void operator()(HeadTask task) const {
    const uint32_t n = task.part * kThreads + thread_index(), count = chunk.count.value();
    const uint32_t chooser = chunk.count.quotient(n), own = chunk.count.remainder(n);
    if (chooser >= chunk.choosers()) return;
    const int64_t in_chunk = task.head * chunk.choosers() + chooser;
    const uint32_t* chosen = blocks + in_chunk * count;
    const uint32_t block = load_global<uint32_t>(chosen + own);
    uint32_t lower = 0, all = 0;
    for (uint32_t other = 0; other < count; ++other) {
      const uint32_t others_block = load_global<uint32_t>(chosen + other);
      lower += others_block < block;
      all += others_block != kSpare;
    }
    if (own == 0) store_global(lists.block_counts + in_chunk, all);
    if (block == kSpare) return;
    const int64_t list = task.head * key_blocks + block;
    const uint32_t first = load_global<uint32_t>(&lists.lists[list].first_entry);
    store_global(lists.entries + first + bitmap.place_in_list(list, chooser),
                 chooser * count + lower);
  }
};

}  // namespace

Appetite Listing::appetite(const Attention& op) {
  constexpr int64_t kWord = sizeof(uint32_t), kPerRun = sizeof(uint4) + kWord;
  const int64_t per_chooser =
      (2 * op.selection.count + 1) * kWord + ceil_div(op.keys.blocks * kPerRun, Bitmap::kRunBits);
  return {per_chooser * op.heads_per_key_head / sharers_of(op),
          op.keys.blocks * (kPerRun + int64_t{sizeof(List)})};
}

Listing::Listing(const Attention& op, const Chunk& largest, const Stream& stream)
    : op_(op), stream_(stream) {
  const int64_t lists = int64_t{largest.heads} * op.keys.blocks;
  const int64_t choosers = int64_t{largest.heads} * largest.choosers();
  const int64_t runs = lists * Bitmap::runs_for(largest), ids = choosers * op.selection.count;
  // The bitmap follows the counters, so that one launch clears both.
  static_assert(sizeof(Lists::Counters) == sizeof(uint4));
  lists_ = {stream.workspace<Lists::Counters>(1 + runs), stream.workspace<List>(lists),
            stream.workspace<Share>(Lists::most_later_shares(largest)),
            stream.workspace<uint32_t>(ids), stream.workspace<uint32_t>(choosers)};
  marks_before_ = stream.workspace<uint32_t>(runs);
  blocks_ = stream.workspace<uint32_t>(ids);
}

Lists Listing::make(const Chunk& chunk) const {
  const uint32_t lists = chunk.heads * op_.keys.blocks;
  const Bitmap bitmap{reinterpret_cast<uint4*>(lists_.counters + 1), marks_before_,
                      Bitmap::runs_for(chunk)};
  clear_words(lists_.counters, 4 * (1 + int64_t{lists} * bitmap.runs_per_list), stream_);
  const int64_t ids = chunk.choosers() * op_.selection.count;
  launch(MarkKernel{op_, chunk, bitmap, blocks_},
         {1, chunk.heads, ceil_div(ids, MarkKernel::kThreads)}, 0, stream_);
  launch(CountKernel{bitmap, lists_, lists, chunk.sharers.value()},
         {1, 1, ceil_div(lists, CountKernel::kWarps)}, 0, stream_);
  launch(EntryKernel{chunk, bitmap, lists_, blocks_, op_.keys.blocks},
         {1, chunk.heads, ceil_div(ids, EntryKernel::kThreads)}, 0, stream_);
  return lists_;
}

}  // namespace blocksparse::cuda::per_query
