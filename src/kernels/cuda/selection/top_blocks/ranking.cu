// A team of warps bisects for the rank that just the best blocks of a row pass. A *rank* is the
// half of a merit that comes from the score, and 0 for a block that is no candidate.
#include "kernels/cuda/selection/top_blocks/ranking.h"

#include "kernels/cuda/launch.h"
#include "kernels/cuda/primitives/lanes.h"

namespace blocksparse::cuda::top_blocks {
namespace {

// The warps that share a row: a single one, or all of a thread block.
template <int kWarps>
class Team {
 public:
  static constexpr int kBytes = kWarps == 1 ? 0 : 2 * kWarps * sizeof(uint32_t);

  static BS_DEVICE int member() { return warp_index() % kWarps; }

  // Of the lanes' values: in all warps, or in the first few of a thread block.
  BS_DEVICE uint32_t sum(uint32_t x, int warps = kWarps) {
    if constexpr (kWarps == 1) return sum_of_warp(x);
    return sum_of_warp(from_warps(sum_of_warp(x), warps));
  }
  BS_DEVICE uint32_t max(uint32_t x) {
    if constexpr (kWarps == 1) return max_of_warp(x);
    return max_of_warp(from_warps(max_of_warp(x), kWarps));
  }

 private:
  // Gives lane n the value of warp n. Two places take turns, so that one barrier is enough.
  BS_DEVICE uint32_t from_warps(uint32_t own, int warps) {
    turn_ ^= 1;
    const auto place = [&](int warp) {
      return shared_address((turn_ * kWarps + warp) * sizeof(uint32_t));
    };
    if (lane_index() == 0) store_shared(place(member()), own);
    sync_threads();
    return lane_index() < warps ? load_shared<uint32_t>(place(lane_index())) : 0;
  }

  int turn_ = 0;
};

constexpr int kStepBlocks = 32 * kRunBlocks, kHeldSteps = 8;

struct alignas(16) RunRanks {
  uint32_t at[kRunBlocks];
};

// A warp's stretch of a row, in steps of a run for each lane. The first steps stay in registers.
// With documents, the scores have already become ranks.
template <bool kHasDocuments>
class Ranks {
 public:
  BS_DEVICE Ranks(const Candidates& candidates, const float* scores, const uint8_t* has_keys,
                  int first_bin, int member, int members)
      : candidates_(candidates),
        scores_(scores),
        has_keys_(has_keys),
        steps_((candidates.end - first_bin + members * kStepBlocks - 1) / (members * kStepBlocks)),
        first_(first_bin + member * steps_ * kStepBlocks + lane_index() * kRunBlocks) {
    BS_UNROLL
    for (int step = 0; step < kHeldSteps; ++step) {
      if (step >= steps_) break;
      held_[step] = load(first_ + step * kStepBlocks);
    }
  }

  // Calls visit(its first block, RunRanks) for this lane's runs, equally often in all lanes.
  template <class Visit>
  BS_DEVICE void for_each_run(Visit visit) const {
    BS_UNROLL
    for (int step = 0; step < kHeldSteps; ++step) {
      if (step >= steps_) return;
      visit(first_ + step * kStepBlocks, held_[step]);
    }
    BS_NO_UNROLL
    for (int step = kHeldSteps; step < steps_; ++step)
      visit(first_ + step * kStepBlocks, load(first_ + step * kStepBlocks));
  }

  // Of this lane's.
  BS_DEVICE uint32_t count_from(uint32_t least) const {
    uint32_t count = 0;
    for_each_run([&](int, const RunRanks& run) {
      for (const uint32_t rank : run.at) count += rank >= least;
    });
    return count;
  }
  BS_DEVICE uint32_t greatest_up_to(uint32_t most) const {
    uint32_t greatest = 0;
    for_each_run([&](int, const RunRanks& run) {
      for (const uint32_t rank : run.at)
        greatest = rank > greatest && rank <= most ? rank : greatest;
    });
    return greatest;
  }

 private:
  BS_DEVICE RunRanks load(int first) const {
    RunRanks run{};
    if (first >= candidates_.end) return run;
    if constexpr (kHasDocuments) {
      run = load_global<RunRanks>(scores_ + first);
      BS_UNROLL
      for (int n = 0; n < kRunBlocks; ++n) run.at[n] = first + n < candidates_.end ? run.at[n] : 0;
      return run;
    }
    const Four scores = load_global<Four>(scores_ + first);
    const uint32_t has_keys = load_global<uint32_t>(has_keys_ + first);
    BS_UNROLL
    for (int n = 0; n < kRunBlocks; ++n) {
      const bool is_candidate = (has_keys >> 8 * n & 1) & (first + n < candidates_.end);
      run.at[n] = is_candidate ? candidates_.merit(first + n, scores.at[n]) >> 32 : 0;
    }
    return run;
  }

  const Candidates& candidates_;
  const float* scores_;
  const uint8_t* has_keys_;
  int steps_, first_;
  RunRanks held_[kHeldSteps];
};

// The blocks to take: all above a rank, and the first few that have it.
struct Cut {
  uint32_t rank, ties;
};

template <bool kHasDocuments, int kWarps>
BS_DEVICE Cut find_cut(const Ranks<kHasDocuments>& ranks, uint32_t wanted, Team<kWarps>& team) {
  // Ranks are about the logarithms of the scores, so plain bisection would spend half its steps on
  // tiny ones. The probes start a binade below the best number instead, and go down ever faster.
  constexpr uint32_t kRankOfInfinity = 0xff800000, kBinade = 1 << 23;
  const uint32_t best = team.max(ranks.greatest_up_to(kRankOfInfinity));
  uint32_t low = 0, high = ~0u, above_high = 0;  // the cut's rank is from low to high
  for (uint32_t reach = kBinade; low < high; reach |= reach << 1) {
    const uint32_t top = low <= best && best < high ? best + 1 : high, half = (top - low) / 2;
    const uint32_t probe = top - (half < reach ? half : reach);
    const uint32_t passing = team.sum(ranks.count_from(probe));
    if (passing == wanted) return {probe - 1, 0};
    if (passing > wanted) {
      low = probe;
    } else {
      high = probe - 1;
      above_high = passing;
    }
  }
  return {low, low == 0 ? 0 : wanted - above_high};
}

template <int kWarps, bool kHasDocuments>
struct RankKernel {
  static constexpr int kThreads = kWarps == 1 ? 128 : 32 * kWarps, kResident = 768 / kThreads;
  static constexpr int kRows = kThreads / 32 / kWarps;

  TopBlocks top;
  KeyMeans means;
  Scores scores;

  BS_DEVICE void operator()(HeadTask task) const {
    const Selection& wanted = top.op.selection;
    const int row = scores.first_row + task.part * kRows + warp_index() / kWarps;
    if (row >= scores.end_row()) return;
    uint32_t* ids = top.ids + wanted.index(task.sample, row, task.head);
    const uint32_t taken = choose(task, row, ids);
    if (Team<kWarps>::member() != kWarps - 1) return;
    for (int64_t n = taken + lane_index(); n < wanted.count; n += 32) store_global(ids + n, kSpare);
  }

  // Returns what write_ids does.
  BS_DEVICE uint32_t choose(HeadTask task, int row, uint32_t* ids) const {
    const Selection& wanted = top.op.selection;
    const int64_t index = kHasDocuments ? sequence_of_query(top.op, task.sample, row) : task.sample;
    if (kHasDocuments && index == top.op.sequences) return 0;
    const Sequence sequence(top.op, index, task.head * wanted.sharers, false);
    const int first_bin = kHasDocuments ? top.first_bin(sequence) : 0;
    const Candidates candidates(sequence, row, first_bin);
    if (!sequence.fits || candidates.first >= candidates.end) return 0;
    Team<kWarps> team;
    const Ranks<kHasDocuments> ranks(candidates, scores.of(wanted, task, row),
                                     means.has_keys + task.sample * means.blocks, first_bin,
                                     team.member(), kWarps);
    const bool takes_all = candidates.end - candidates.first <= wanted.count;
    const Cut cut = takes_all ? Cut{0, 0} : find_cut(ranks, wanted.count, team);
    return write_ids(ids, candidates, ranks, cut, team);
  }

  // Returns how many this warp and the earlier ones have written.
  static BS_DEVICE uint32_t write_ids(uint32_t* ids, const Candidates& candidates,
                                      const Ranks<kHasDocuments>& ranks, Cut cut,
                                      Team<kWarps>& team) {
    const auto taken = [&](uint32_t above, uint32_t level) {
      return above + (level < cut.ties ? level : cut.ties);
    };
    uint32_t above = 0, level = 0;  // the earlier blocks with a greater rank, and with the cut's
    if constexpr (kWarps > 1) {
      above = team.sum(cut.rank == ~0u ? 0 : ranks.count_from(cut.rank + 1), team.member());
      level = team.sum(ranks.count_from(cut.rank), team.member()) - above;
    }
    ranks.for_each_run([&](int first, const RunRanks& run) {
      // One sum across the lanes serves both counts, each in its half of a word.
      const auto counts_of = [&](uint32_t rank) {
        return (rank > cut.rank) | (rank == cut.rank) << 16;
      };
      uint32_t own = 0, of_step = 0;
      for (const uint32_t rank : run.at) own += counts_of(rank);
      uint32_t before = take_in_turn(of_step, own);
      BS_UNROLL
      for (int n = 0; n < kRunBlocks; ++n) {
        const uint32_t level_before = level + (before >> 16);
        if (run.at[n] > cut.rank || (run.at[n] == cut.rank && level_before < cut.ties)) {
          store_global(ids + taken(above + (before & 0xffff), level_before),
                       Candidates::id_of(candidates.merit(first + n, 0)));
        }
        before += counts_of(run.at[n]);
      }
      above += of_step & 0xffff;
      level += of_step >> 16;
    });
    return taken(above, level);
  }
};

template <int kWarps>
void launch_teams(const TopBlocks& top, const KeyMeans& means, const Scores& scores,
                  const Stream& stream) {
  const auto run = [&](auto kernel) {
    launch(kernel, {top.op.batch, top.op.selection.heads, ceil_div(scores.rows, kernel.kRows)},
           Team<kWarps>::kBytes, stream);
  };
  if (top.has_documents) return run(RankKernel<kWarps, true>{top, means, scores});
  run(RankKernel<kWarps, false>{top, means, scores});
}

}  // namespace

void choose_blocks(const TopBlocks& top, const KeyMeans& means, const Scores& scores,
                   const Stream& stream) {
  const bool fits_a_warp = scores.blocks <= kHeldSteps * kStepBlocks;
  (fits_a_warp ? launch_teams<1> : launch_teams<8>)(top, means, scores, stream);
}

}  // namespace blocksparse::cuda::top_blocks
