#include "kernels/cpu/selection/documents.h"

#include <numeric>

namespace blocksparse::cpu {

Documents::Documents(const TopBlocks& top, const KeyPlaces& places, const Microkernels& kernels,
                     Executor& executor)
    : top_(top),
      places_(places),
      mean_(top.op.k.size, kernels, executor),
      kept_bins_(executor.scratch<int>(top.op.k_segments ? places.most_candidates() : 0)),
      part_(executor.scratch<float>(round_up(top.op.k.size, kernels.lanes))) {}

PlaceRange Documents::trim(const Sequence& sequence, int row, PlaceRange places) {
  if (!sequence.has_segments() || places.count() == 0) return places;
  const int64_t id = sequence.query_segment(row);
  if (segment_.sequence != sequence.index || segment_.id != id) find(sequence, id, places.first);
  return {segment_.places.first, clamp(places.end, segment_.places.first, segment_.places.end)};
}

void Documents::find(const Sequence& sequence, int64_t id, int first_place) {
  const auto range = [&](int place) { return places_.segments(sequence.sample, place); };
  const auto lacks = [&](int place) { return id < range(place).least || range(place).most < id; };
  const int end_bin =
      top_.first_bin(sequence) + ceil_div(sequence.keys.end(), top_.op.block_size());
  int first = first_place, end = places_.before(sequence.sample, end_bin);
  while (first < end && lacks(first)) ++first;
  while (first < end && lacks(end - 1)) --end;
  int solid = first + 1;
  while (solid < end && range(solid).least == id && range(solid).most == id) ++solid;
  segment_ = {sequence.index, id, {first, end}, solid >= end - 1};
}

void Documents::keep_seen(const Sequence& sequence, const float* query, int first_place,
                          Candidates& candidates, Offer& offer) {
  const Document document(sequence, candidates.queries.first);
  const int first_bin = top_.first_bin(sequence);
  const auto share = [&](int n) {
    return document.share(offer.bins[n] - first_bin,
                          places_.segments(sequence.sample, first_place + n));
  };
  if (!sequence.has_segments()) {  // then only its own block can have keys that it does not see
    candidates.start_at(offer.bins[0]);
    offer.count -= share(offer.count - 1) == Share::kNone;
    return;
  }
  int kept = 0;
  for (int n = 0; n < offer.count; ++n) {
    if (n == 1 && kept == 1 && segment_.is_solid) {  // all but the last stay as they are
      std::copy(offer.bins + 1, offer.bins + offer.count - 1, kept_bins_ + 1);
      kept = n = offer.count - 1;
    }
    const Share seen = share(n);
    if (seen == Share::kNone) continue;
    const int bin = kept_bins_[kept] = offer.bins[n], block = bin - first_bin;
    if (kept == 0) candidates.start_at(bin);
    if (offer.scores && !candidates.comes_first(bin)) {
      offer.scores[kept] = seen == Share::kAll
                               ? offer.scores[n]
                               : score_part(sequence, query, block, document.keys(block));
    }
    ++kept;
  }
  offer = {kept_bins_, offer.scores, kept};
}

float Documents::score_part(const Sequence& sequence, const float* query, int block,
                            uint64_t keys) {
  const Attention& op = top_.op;
  mean_.add_keys(sequence.key_rows(op.k), {keys, sequence.keys.row_of(block * op.block_size())});
  mean_.take(part_);
  return std::inner_product(query, query + op.k.size, part_, 0.f);
}

}  // namespace blocksparse::cpu
