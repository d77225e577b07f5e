// Gives the fused kernels tables for a call without a layout, and narrows any call's tables by its
// mask and its bias. All of it happens on the device.
#pragma once

#include "kernels/cuda/masks/narrowing.h"
#include "kernels/cuda/run.h"

namespace blocksparse::cuda {

// Turns a mask that is the same for all queries and heads into `key_mask`.
void fold_mask_of_keys(Attention& op, const Stream& stream);

// Without a layout, a table of all groups would grow with the square of the length. So the groups
// come in bands, which take turns in one workspace, and a fused kernel is launched for each band.
// Any other call has a single band.
class Bands {
 public:
  // `op` has its layout's or selection's table for `owner`. With `decodes`,
  // that is `rows`. The element masks may overwrite those of `earlier` bands.
  Bands(const Attention& op, Owner owner, bool decodes, const Stream& stream,
        const Bands* earlier = nullptr);

  // Calls launch(the op with the tables of one band) for each, and at least once.
  template <class Launch>
  void for_each(Launch launch) {
    if (!is_needed_) return launch(plan_.op);
    for (int64_t first = 0; first == 0 || first < groups_; first += kGroupsPerBand) {
      if (first != made_from_) make(first);
      launch(band_);
    }
  }

 private:
  static constexpr int64_t kGroupsPerBand = 1024;

  void plan_all_blocks();
  void plan_old_blocks();
  void make(int64_t first_group);

  const Stream& stream_;
  bool decodes_, is_needed_;
  Narrowing plan_{};
  int64_t groups_ = 0;  // of all bands, without a layout
  int64_t made_from_ = -1;
  Attention band_;
};

}  // namespace blocksparse::cuda
