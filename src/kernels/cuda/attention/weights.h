// Applies the rules of common/attention/scores.h and common/attention/dropout.h to a warp's cells.
#pragma once

#include "kernels/cuda/attention/walk/tokens.h"
#include "kernels/cuda/primitives/piece.h"

namespace blocksparse::cuda {

// For tensors of type T.
template <class T>
struct DeviceMath {
  static BS_DEVICE float tanh(float x) {
    return sizeof(T) == 2 ? coarse_tanh(x) : tanh_of<DeviceMath>(x);
  }
  static BS_DEVICE float exp2(float x) { return fast_exp2(x); }
  static BS_DEVICE float quotient(float x, float y) { return fast_quotient(x, y); }
  static BS_DEVICE float real(int x) { return x; }
};

template <class Tiles>
class Scoring {
 public:
  using Scores = Sums<Tiles::kWidth>;

  BS_DEVICE Scoring(const Sequence& sequence, const LaneSeats& own)
      : sequence_(sequence),
        own_(own),
        factor_(!is_plain()   ? 0
                : is_capped() ? op().scale() * op().scores.softcap_inverse
                              : sequence.score_rule().plain_factor()) {}

  // Whether a score follows from its dot product alone, as plain_factor() times that or its
  // `capped` value. In float32 the cap is long, and its code stands once, with the other options.
  BS_DEVICE bool is_plain() const {
    return Tiles::kPlainScores ||
           (sizeof(T) == 2 ? !op().scores.has_biases() : op().scores.is_plain());
  }
  BS_DEVICE bool is_capped() const { return sizeof(T) == 2 && op().scores.softcap != 0; }
  BS_DEVICE float capped(float dot) const { return DeviceMath<T>::tanh(dot * factor_); }
  BS_DEVICE float plain_factor() const {
    return is_capped() ? op().scores.softcap * kLog2E : factor_;
  }

  // Turns dot products into scores that are not plain, and calls note(cell, its Score's slope).
  template <class Note>
  BS_DEVICE void apply_options(Scores& x, const View<Tiles::kUnits>& view, Note note) const {
    const Tokens tokens(sequence_, own_, view);
    const ScoreRule rules[] = {{op().scale(), op().scores, head_of(0)},
                               {op().scale(), op().scores, head_of(1)}};
    tokens.for_each([&](Cell cell, int i, int j) {
      const Score<float> score = rules[cell.half].template score<DeviceMath<T>>(x[cell], i, j);
      x[cell] = score.in_bits;
      note(cell, score.slope);
    });
    const Biases& biases = op().scores.biases;
    if (biases.relative.values) add_relative(x, tokens, biases.relative);
    if (!biases.dense.is_given()) return;
    if constexpr (sizeof(T) == 2) {
      if (biases.dense.elements.dtype != DType::kFloat32)
        return add_dense<uint16_t>(x, tokens, view.visible, biases.dense);
    }
    add_dense<float>(x, tokens, view.visible, biases.dense);
  }

  // Turns dot products into scores, but for a positive factor that the softmax applies for free.
  BS_DEVICE void apply(Scores& x, const View<Tiles::kUnits>& view) const {
    if (!is_plain()) return apply_options(x, view, [](Cell, float) {});
    if (factor_ > 0 && !is_capped()) return;
    if (is_capped()) return x.map([&](float dot, int) { return capped(dot); });
    x.scale_rows({{factor_, factor_}});
  }
  BS_DEVICE float factor_left() const {
    return is_plain() && plain_factor() > 0 ? plain_factor() : 1;
  }

 private:
  using T = typename Tiles::T;
  using Tokens = CellTokens<Tiles::kOwner, Tiles::kUnits>;

  BS_DEVICE const Attention& op() const { return sequence_.op(); }
  BS_DEVICE int64_t head_of(int half) const {
    return opaque(sequence_.head + own_.at[half].head_step);
  }

  // Neither branches between its cells, so that their loads overlap.
  BS_DEVICE void add_relative(Scores& x, const Tokens& tokens, const RelativeBias& bias) const {
    const float* of_heads[] = {bias.of_head(head_of(0)), bias.of_head(head_of(1))};
    tokens.for_each([&](Cell cell, int i, int j) {
      const void* entry = advance(of_heads[cell.half], bias.index(i, j), sizeof(float));
      x[cell] = with_bias(x[cell], load_global<float>(entry));
    });
  }

  template <class Stored>
  BS_DEVICE void add_dense(Scores& x, const Tokens& tokens, uint32_t visible,
                           const DenseBias& bias) const {
    const Sequence sequence = anew(sequence_);
    const auto* first = static_cast<const Stored*>(bias.elements.data);
    const Stored* heads[] = {first + bias.row_index(sequence.sample, head_of(0), 0),
                             first + bias.row_index(sequence.sample, head_of(1), 0)};
    tokens.for_each([&](Cell cell, int i, int j) {
      const int row = query_row_of(sequence, i), column = key_row_of(sequence, j);
      Stored value{};
      if ((visible >> cell.bit() & 1) & bias.contains(row, column))
        value = load_global<Stored>(heads[cell.half] + row * bias.row_stride + column);
      if constexpr (sizeof(Stored) == 2) {
        x[cell] = with_bias(x[cell], from_16_bits(value, kDTypeOf<T>));
      } else {
        x[cell] = with_bias(x[cell], value);
      }
    });
  }

  const Sequence& sequence_;
  const LaneSeats& own_;
  float factor_;  // of the dot products, if the scores are plain
};

// For rows that are all of one head.
template <class Tiles>
class DropoutDraws {
 public:
  BS_DEVICE DropoutDraws(const Sequence& sequence, const LaneSeats& own)
      : sequence_(sequence), dropout_(Tiles::kPlain ? Dropout{} : sequence.dropout()) {
    if (!is_on()) return;
    const TokenMap map(sequence, Tiles::kPlainScores);
    for (int half = 0; half < 2; ++half)
      own_hashes_[half] = hash(map, Tiles::kOwner, own.at[half].position);
  }

  BS_DEVICE bool is_on() const { return dropout_.is_on(); }
  BS_DEVICE float kept_factor() const { return dropout_.kept_factor; }

  // Each quad hashes the positions of its unit for the whole warp.
  BS_DEVICE uint32_t kept_cells(const View<Tiles::kUnits>& view) const {
    const TokenMap map(sequence_, Tiles::kPlainScores);
    uint32_t kept = 0;
    BS_UNROLL
    for (int odd = 0; odd < 2; ++odd) {
      const uint32_t of_quad =
          hash(map, other_side(Tiles::kOwner), view.position + Cell{0, 0, odd}.column_in_unit());
      BS_UNROLL
      for (int unit = 0; unit < Tiles::kUnits; ++unit) {
        const uint32_t gathered = shuffle(of_quad, 4 * unit + index_in_quad());
        BS_UNROLL
        for (int half = 0; half < 2; ++half) {
          if (dropout_.keeps(own_hashes_[half] + gathered))
            kept |= 1u << Cell{unit, half, odd}.bit();
        }
      }
    }
    return kept;
  }

 private:
  BS_DEVICE uint32_t hash(const TokenMap& map, Owner side, int position) const {
    const uint32_t token = map.at(side, position);
    return side == Owner::kKeys ? dropout_.of_key(token) : dropout_.of_query(token);
  }

  const Sequence& sequence_;
  Dropout dropout_;
  uint32_t own_hashes_[2] = {};
};

// The weights of a long row would be denormal in float16, so they are lifted for their product with
// the output's gradient.
template <class T>
constexpr float kWeightLift = kDTypeOf<T> == DType::kFloat16 ? 16384 : 1;

// How far back a gradient goes: to the softmax's input, where the biases are added, or on to the
// scaled dot products.
enum class Through { kSoftmax, kCap };

// The step that all backward kernels share. From the dot products `x`, it turns the gradients `dx`
// of the weights after dropout into those of the scores. They are 0 where hidden. `x`
// becomes the weights; for the keys' kernel, 0 where hidden or dropped. statistics(cell) is of a
// cell's query.
template <Through kThrough = Through::kCap, class Tiles, class Statistics>
BS_DEVICE void to_score_gradients(Sums<Tiles::kWidth>& x, Sums<Tiles::kWidth>& dx,
                                  const View<Tiles::kUnits>& view, const Scoring<Tiles>& scoring,
                                  const DropoutDraws<Tiles>& dropout, Statistics statistics) {
  constexpr bool kOwnsKeys = Tiles::kOwner == Owner::kKeys;
  uint32_t kept = 0;
  if (dropout.is_on()) {
    kept = dropout.kept_cells(view);
    dx.keep(kept, 0);
  }
  const auto centre = [&](Cell cell, const QueryStatistics& query) {
    dx[cell] = dx[cell] * dropout.kept_factor() - query.mean;
  };
  const auto weigh = [&](Cell cell, float score, const QueryStatistics& query) {
    x[cell] = fast_exp2(QueryStatistics::exponent(score, query.lse_bits));
    dx[cell] *= x[cell];
  };
  if (kThrough == Through::kCap && scoring.is_plain()) {
    // The cap's slope, 1 - x^2, is a factor of the centred gradient. Moving the gradient towards
    // its mean does the same, and leaves one path for the rest.
    if (scoring.is_capped()) {
      const float to_uncentred = fast_quotient(1, dropout.kept_factor());
      x.for_each_cell([&](Cell cell) {
        x[cell] = scoring.capped(x[cell]);
        dx[cell] += x[cell] * x[cell] * (statistics(cell).mean * to_uncentred - dx[cell]);
      });
    }
    x.for_each_cell([&](Cell cell) {
      const QueryStatistics query = statistics(cell);
      centre(cell, query);
      weigh(cell, x[cell] * scoring.plain_factor(), query);
    });
  } else {
    scoring.apply_options(x, view, [&](Cell cell, float slope) {
      centre(cell, statistics(cell));
      if (kThrough == Through::kCap) dx[cell] *= slope;
    });
    x.for_each_cell([&](Cell cell) {
      const QueryStatistics query = statistics(cell);
      weigh(cell, x[cell], query);
      if (query.is_blind()) x[cell] = dx[cell] = 0;  // a spare seat's bias may be anything
    });
  }
  view.hide(dx, 0);
  if (!kOwnsKeys) return;
  view.hide(x, 0);
  if (dropout.is_on()) x.keep(kept, 0);
}

}  // namespace blocksparse::cuda
