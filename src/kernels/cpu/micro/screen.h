// The screen of `tolerance`: bounds of each run's softmax weight, from integer dot products.
//
// Scores are in bits, so q below is the query times the scale and log2(e). |x| is the L2 norm.
//
// 1. Rounding. A run has a center m, which is its mean rounded to 8 bits. What is left of key j is
//    rounded with one step for the run, and the query with a step of its own:
//
//      k_j = m + r_j + e_j      q = p + f      where r_j and p are a step times small integers
//
//    So q·k_j = q·m + p·r_j + (q·e_j + f·r_j). The first two terms are the estimate x_j, and by
//    Cauchy-Schwarz the rest is at most
//
//      margin = |q| max|e_j| + |f| max|r_j|
//
//    The norms are those of the actual errors, so coarse digits make the margin large, never wrong.
//
// 2. Other errors. For q·m the query gets a second set of digits, which leaves an error of at most
//    |q| |m| sqrt(d) / (4 L²) for digits up to L. Integer sums are exact. Each rounding in float32,
//    here or in a float32 dot product, changes a score by at most 2^-24 |q| (|m| + max|r_j|), and
//    there are fewer than 2 d + 128 of them. `error` includes both terms. Norms are summed in units
//    of the step, where nothing overflows or matters if it underflows, and are raised by kSlack.
//    Steps are at least 2^-50, so that no product of two underflows.
//
// 3. Options. The soft cap moves two scores no further apart, and the biases move both alike, so
//    the margin also holds after them. Their rounding adds 2^-20 of the score, and as much of its
//    largest term, which may be far greater where a bias cancels ALiBi.
//
// 4. A run's weight is thus within a factor 2^margin of the sum of 2^x_j. The powers are overstated
//    by at most 0.0861 bits, and the sum's logarithm is understated by at most as much, so one more
//    kLineBits on each side gives an upper bound U and a lower bound.
//
// 5. The lower bounds, and the exact weights of the runs that were not judged, add up to S, which
//    is at most the softmax sum. A query drops runs whose U add up to at most t S. So the weight
//    that it drops is at most the share t. Each term of those two sums may lose 2^-21 of the total
//    to rounding, by which t is lowered. A term that is kWeightlessBits below the top loses
//    nothing.
//
// A NaN or an infinity in a query, a key, a value or a bias leaves the run unjudged, and so kept.
//
// `Digits` is an instruction set's way to multiply: its kPacking digits to a word, the queries'
// kLevels, the kKeyOffset that makes the keys' digits unsigned, the type of its Sums, and
// add(sums, a word of a key in each lane, a word of each lane's query).
#pragma once

#include "kernels/cpu/attention/tolerance/microkernels.h"
#include "kernels/cpu/micro/register_tile.h"
#include "kernels/cpu/micro/weights.h"

namespace blocksparse::cpu {
namespace {

// For any processor. Whole numbers are exact in float32 too.
struct FloatDigits : FusedMultiply {
  using Sums = Floats;
  static constexpr int kPacking = 1, kLevels = 127, kKeyOffset = 0;
};

constexpr int kKeyLevels = 127;
constexpr float kLeastStep = 0x1p-50f, kSlack = 0x1p-10f, kLineBits = 0.087f;
constexpr float kHugeMargin = 0x1p20f;  // below this, no estimate overflows
// Biases that differ by more within a run serve as a mask, which the query sees only in part.
constexpr float kWidestBiases = 1000;
// A run this far below a query's top has a weight of 0, as padding under a finite bias does.
constexpr float kWeightlessBits = 1000;

BS_INLINE Floats magnitude(Floats x) { return bit_cast<Floats>(bit_cast<Words>(x) & 0x7fffffff); }

// At least the norm, from the sum of the squares in units of `step`. NaN stays NaN.
BS_INLINE float norm_from(float squares, float step) {
  return (__builtin_sqrtf(squares) * (1 + kSlack) + kSlack) * step;
}

// The nearest whole number within the levels, for NaN too.
BS_INLINE Floats digit_of(Floats x, float levels) {
  constexpr float kRounder = 0x1.8p23f;
  return (-max(-max(x, splat(-levels)), splat(-levels)) + kRounder) - kRounder;
}

// One word of digits for each lane, and their sum so far.
template <class Digits>
struct QueryWord {
  Words word{};
  Integers total{};

  BS_INLINE void push(Floats digit) {
    const Integers whole = __builtin_convertvector(digit, Integers);
    total += whole;
    word =
        Digits::kPacking == 1 ? bit_cast<Words>(digit) : word >> 8 | bit_cast<Words>(whole) << 24;
  }
  BS_INLINE Integers start() const { return total * -Digits::kKeyOffset; }
};

template <class Digits>
void round_queries(const float* transposed, int64_t columns, float factor, RoundedQueries& to) {
  constexpr float kLevels = Digits::kLevels;
  columns = round_up(columns, kLanes);
  for (int lane = 0; lane < kGroupPositions; lane += kLanes) {
    const auto query = [&](int64_t c) {
      return load(transposed + c * kGroupPositions + lane) * factor;
    };
    Floats largest{};
    for (int64_t c = 0; c < columns; ++c) largest = max(magnitude(query(c)), largest);
    const Floats step = max(largest / kLevels, splat(kLeastStep)), inverse = 1 / step;
    QueryWord<Digits> coarse, fine;
    Floats squares{}, errors{};
    for (int64_t c = 0; c < columns; ++c) {
      const Floats x = query(c) * inverse, digit = digit_of(x, kLevels), error = x - digit;
      squares += x * x;
      errors += error * error;
      coarse.push(digit);
      fine.push(digit_of(error * (2 * kLevels), kLevels));
      const int64_t at = c / Digits::kPacking * kGroupPositions + lane;
      write(to.digits + at, coarse.word);
      write(to.fine_digits + at, fine.word);
    }
    write(to.start + lane, coarse.start());
    write(to.fine_start + lane, fine.start());
    store(to.step + lane, step);
    squares = max(splat(kLevels * kLevels), squares);  // as step 2 assumes, for a tiny query too
    for (int n = 0; n < kLanes; ++n) {
      to.size[lane + n] = norm_from(squares[n], step[n]);
      to.error[lane + n] = norm_from(errors[n], step[n]);
    }
  }
}

struct RoundedRows {
  float step, size, error;  // as in RoundedRun
};

// Rounds some rows with one step, and leaves in them what their digits stand for.
template <class Digits>
BS_INLINE RoundedRows round_rows(Tile rows, int count, int64_t columns, float* digits) {
  using Bytes = uint8_t __attribute__((vector_size(kLanes)));
  Floats largest{};
  for (int r = 0; r < count; ++r) {
    for (int64_t c = 0; c < columns; c += kLanes)
      largest = max(magnitude(load(rows.data + r * rows.stride + c)), largest);
  }
  const float step = max(largest_lane(largest) / kKeyLevels, splat(kLeastStep))[0];
  const float inverse = 1 / step;
  Floats most_squares{}, most_errors{};
  for (int r = 0; r < count; ++r) {
    Floats squares{}, errors{};
    for (int64_t c = 0; c < columns; c += kLanes, digits += kLanes / Digits::kPacking) {
      float* at = rows.data + r * rows.stride + c;
      const Floats x = load(at) * inverse, digit = digit_of(x, kKeyLevels), error = x - digit;
      squares += digit * digit;
      errors += error * error;
      store(at, digit * step);
      if constexpr (Digits::kPacking == 1) {
        store(digits, digit);
      } else {
        const Integers whole = __builtin_convertvector(digit, Integers) + Digits::kKeyOffset;
        write(digits, __builtin_convertvector(whole, Bytes));
      }
    }
    most_squares = max(sum_of_lanes(squares), most_squares);
    most_errors = max(sum_of_lanes(errors), most_errors);
  }
  return {step, norm_from(most_squares[0], step), norm_from(most_errors[0], step)};
}

// 0 if all of the rows is finite, else NaN.
BS_INLINE float zero_if_finite(Tile rows, int count, int64_t columns) {
  Floats zero{};
  for (int r = 0; r < count; ++r) {
    Floats of_row{};
    for (int64_t c = 0; c < columns; c += kLanes)
      of_row += load(rows.data + r * rows.stride + c) * 0;
    zero += of_row;
  }
  return sum_of_lanes(zero)[0];
}

template <class Digits>
void round_run(Tile keys, Tile values, int count, int64_t key_columns, int64_t value_columns,
               RoundedRun* to) {
  const int64_t columns = round_up(key_columns, kLanes), words = columns / Digits::kPacking;
  float* digits = reinterpret_cast<float*>(to + 1);
  float* center = keys.data + count * keys.stride;
  for (int64_t c = 0; c < columns; c += kLanes) {
    Floats sum{};
    for (int r = 0; r < count; ++r) sum += load(keys.data + r * keys.stride + c);
    store(center + c, sum / float(count));
  }
  const RoundedRows mean = round_rows<Digits>({center, 0}, 1, columns, digits + kRunKeys * words);
  for (int r = 0; r < count; ++r) {
    for (int64_t c = 0; c < columns; c += kLanes) {
      float* at = keys.data + r * keys.stride + c;
      store(at, load(at) - load(center + c));
    }
  }
  const float poison =
      zero_if_finite(keys, count, columns) + zero_if_finite(values, count, value_columns);
  const RoundedRows rest = round_rows<Digits>(keys, count, columns, digits);
  const float of_fine_digits =
      __builtin_sqrtf(key_columns) / (4 * Digits::kLevels * Digits::kLevels) * mean.size;
  const float of_floats = (2 * key_columns + 128) * 0x1p-24f * (mean.size + rest.size);
  *to = {rest.step, mean.step, rest.size, rest.error + of_fine_digits + of_floats + poison};
}

// The bits of a float32 rise almost as its logarithm does. For x up to 0, this is from 2^x to
// 2^(x + 0.0861), but at least 2^-126. It takes x * kBitUnit + kBitsOfOne.
constexpr float kBitUnit = 0x1p23f, kBitsOfOne = 127 * kBitUnit;
BS_INLINE Floats power_by_line(Floats bits) {
  return bit_cast<Floats>(
      __builtin_convertvector(max(bits, in_register(splat(kBitUnit))), Integers));
}
// From log2(x) - 0.0861 to log2(x).
BS_INLINE Floats logarithm_by_line(Floats x) {
  return VectorMath::real(bit_cast<Integers>(x)) * (1 / kBitUnit) - 127;
}

// The estimates of a run's scores for a vector of queries: base + step * dots[j].
struct Estimates {
  Floats base, step;
  const Floats* dots;
  int count;
};

// These two estimate the log2 of the run's weight.
BS_INLINE Floats plain_weight(const Estimates& run, Floats top_dot) {
  const Floats step = run.step * kBitUnit;
  Floats sums[2] = {};
  for (int first = 0; first < run.count; first += kUnit) {
    BS_UNROLL
    for (int j = 0; j < kUnit; ++j)
      sums[j % 2] += power_by_line((run.dots[first + j] - top_dot) * step + kBitsOfOne);
  }
  return run.base + run.step * top_dot + logarithm_by_line(sums[0] + sums[1]);
}

// NaN where the biases rule it out. Also writes the magnitude of the largest term of a score.
BS_INLINE Floats weight_under_options(const Estimates& run, const RunInPanel& place,
                                      const ScoreRule& rule, int lane, float* largest_term) {
  const ScorePanel& panel = *place.panel;
  const Integers tokens = query_tokens(panel, lane);
  Floats scores[kRunKeys], top = splat(kLowest), poison{}, largest{};
  Floats highest = splat(-kInfinity), lowest = splat(kInfinity);
  for (int j = 0; j < run.count; ++j) {
    Floats score = rule.score<VectorMath>(run.base + run.step * run.dots[j], tokens,
                                          key_token(panel, place.first_key + j))
                       .in_bits;
    largest = max(magnitude(score), largest);
    if (place.biases) {
      const Floats bias = load(place.biases + (place.first_row + j) * panel.width + lane);
      highest = max(bias, highest), lowest = -max(-bias, -lowest);
      score = with_bias(score, bias);
    }
    poison += score * 0;
    top = max(scores[j] = score, top);
  }
  if (place.biases) largest = max(max(highest, -lowest) * kLog2E, largest);
  store(largest_term, largest);
  Floats sum{};
  for (int j = 0; j < run.count; ++j)
    sum += power_by_line((scores[j] - top) * kBitUnit + kBitsOfOne);
  return highest - lowest > kWidestBiases ? splat(__builtin_nanf(""))
                                          : top + logarithm_by_line(sum) + poison;
}

// Adds 2^bits to the lower bounds of the lanes that are `judged`.
BS_INLINE void add_lower_bound(LowerBounds& lower, int lane, Floats bits, Integers judged) {
  bits = judged ? bits : splat(-kInfinity);
  const Floats top = load(lower.top + lane), sum = load(lower.sum + lane);
  const Floats ratio = exp2(-magnitude(bits - top));
  store(lower.sum + lane, bits > top ? sum * ratio + 1 : sum + ratio);
  store(lower.top + lane, max(bits, top));
  store(lower.runs + lane, load(lower.runs + lane) + (judged ? splat(1) : Floats{}));
}

// Calls visit(row, vector, dot products) for kRows rows of the keys' digits and kVectors vectors of
// the queries'.
template <class Digits, int kRows, int kVectors, class Visit>
BS_INLINE void multiply_digits(const float* keys, int64_t words, const float* queries,
                               const float* start, Visit visit) {
  using Sums = typename Digits::Sums;
  Sums sums[kRows][kVectors];
  BS_UNROLL
  for (int r = 0; r < kRows; ++r) {
    BS_UNROLL
    for (int v = 0; v < kVectors; ++v) sums[r][v] = read<Sums>(start + v * kLanes);
  }
  const float* const end = keys + words;
  do {
    Sums row[kVectors];
    BS_UNROLL
    for (int v = 0; v < kVectors; ++v) row[v] = read<Sums>(queries + v * kLanes);
    BS_UNROLL
    for (int r = 0; r < kRows; ++r) {
      const Sums key = bit_cast<Sums>(Words{} + read<uint32_t>(keys + r * words));
      BS_UNROLL
      for (int v = 0; v < kVectors; ++v) sums[r][v] = Digits::add(sums[r][v], key, row[v]);
    }
    queries += kGroupPositions;
  } while (++keys < end);
  BS_UNROLL
  for (int r = 0; r < kRows; ++r) {
    BS_UNROLL
    for (int v = 0; v < kVectors; ++v) visit(r, v, __builtin_convertvector(sums[r][v], Floats));
  }
}

// The log2 of the run's weight for kVectors vectors of queries from lane `first` on, as far as they
// have `wanted` lanes. Under options, it also writes their `largest_terms`.
template <class Digits, int kVectors>
BS_INLINE void estimate(const RoundedQueries& queries, const RoundedRun& run, int64_t words,
                        const RunInPanel& place, const ScoreRule& rule, int first, uint64_t wanted,
                        float* weights, float* largest_terms) {
  constexpr int kKeys = 4;
  const float *keys = reinterpret_cast<const float*>(&run + 1), *center = keys + kRunKeys * words;
  const float *digits = queries.digits + first, *start = queries.start + first;
  const int count = place.keys;
  Floats dots[kVectors][kRunKeys], tops[kVectors], centers[kVectors];
  multiply_digits<Digits, 1, kVectors>(center, words, digits, start,
                                       [&](int, int v, Floats dot) { centers[v] = dot; });
  multiply_digits<Digits, 1, kVectors>(
      center, words, queries.fine_digits + first, queries.fine_start + first,
      [&](int, int v, Floats dot) { centers[v] += dot * (0.5f / Digits::kLevels); });
  for (Floats& top : tops) top = splat(kLowest);
  for (int key = 0; key < count; key += kKeys) {
    multiply_digits<Digits, kKeys, kVectors>(
        keys + key * words, words, digits, start,
        [&](int r, int v, Floats dot) { tops[v] = max(dots[v][key + r] = dot, tops[v]); });
  }
  for (int v = 0, lane = first; v < kVectors; ++v, lane += kLanes) {
    if (!(wanted >> lane & first_bits(kLanes))) continue;
    const Floats step = load(queries.step + lane);
    const Estimates estimates{step * run.center_step * centers[v], step * run.step, dots[v], count};
    store(weights + lane, rule.is_plain() ? plain_weight(estimates, tops[v])
                                          : weight_under_options(estimates, place, rule, lane,
                                                                 largest_terms + lane));
  }
}

template <class Digits>
uint64_t judge(const RoundedQueries& queries, const RoundedRun* run, int64_t columns,
               const RunInPanel& place, const ScoreRule& rule, uint64_t wanted, float* upper,
               LowerBounds& lower) {
  constexpr int kVectors = kRegisters / 8;
  const int64_t words = round_up(columns, kLanes) / Digits::kPacking;
  alignas(kCacheLine) float weights[kGroupPositions], largest_terms[kGroupPositions];
  for (int lane = 0; lane < kGroupPositions; lane += kLanes) {
    store(weights + lane, Floats{});
    store(largest_terms + lane, Floats{});
  }
  for (int first = 0; first < kGroupPositions; first += kVectors * kLanes) {
    if (wanted >> first & first_bits(kVectors * kLanes))
      estimate<Digits, kVectors>(queries, *run, words, place, rule, first, wanted, weights,
                                 largest_terms);
  }
  uint64_t judged = 0;
  const float size = run->size, error = run->error;
  _Pragma("GCC unroll 4") for (int lane = 0; lane < kGroupPositions; lane += kLanes) {
    const Floats weight = load(weights + lane);
    Floats margin = load(queries.size + lane) * error + load(queries.error + lane) * size;
    margin += load(largest_terms + lane) * 0x1p-20f;
    const Integers is_judged =
        where_bits(wanted >> lane, margin + weight * 0, kInfinity, Lanes{}) < kHugeMargin;
    margin += magnitude(weight) * 0x1p-20f + kLineBits;
    store(upper + lane, is_judged ? weight + margin : splat(kInfinity));
    add_lower_bound(lower, lane, weight - margin, is_judged);
    judged |= uint64_t{bits_of(is_judged)} << lane;
  }
  return judged;
}

// Calls visit(vector, its first lane) for the vectors from lane `first` on that go side by side.
constexpr int kChoosingVectors = 4;
template <class Visit>
BS_INLINE void side_by_side(int first, Visit visit) {
  BS_UNROLL
  for (int v = 0; v < kChoosingVectors; ++v) visit(v, first + v * kLanes);
}

void choose(float* upper, int64_t runs, const LowerBounds& lower, float tolerance, float least_runs,
            float least_share, uint64_t* dropping) {
  // A query has at most 2^21 runs, so it can always drop those below 2^-24 of its budget.
  constexpr int kRangeBits = 24, kBisections = 8;
  float* const end = upper + runs * kGroupPositions;
  for (int64_t n = 0; n < runs; ++n) dropping[n] = 0;
  for (int first = 0; first < kGroupPositions; first += kChoosingVectors * kLanes) {
    // The judged runs that have some weight. Only they count, so that padding has no say.
    Integers weighty[kChoosingVectors] = {};
    for (const float* row = upper; row < end; row += kGroupPositions) {
      side_by_side(first, [&](int v, int lane) {
        const Floats bits = load(row + lane) - load(lower.top + lane);
        weighty[v] -= (bits > -kWeightlessBits) & (bits < kInfinity);
      });
    }

    // From here on, each upper bound is a share of its query's budget t S.
    Floats budgets[kChoosingVectors];
    side_by_side(first, [&](int v, int lane) {
      const Floats top = load(lower.top + lane), sum = load(lower.sum + lane);
      Floats rest;
      for (int n = 0; n < kLanes; ++n) rest[n] = __builtin_log2f(tolerance * sum[n]);
      budgets[v] =
          top + rest - (magnitude(top) + VectorMath::real(weighty[v]) * 2) * 0x1p-20f - kSlack;
    });
    for (float* row = upper; row < end; row += kGroupPositions) {
      side_by_side(first, [&](int v, int lane) {
        const Floats bits = load(row + lane) - budgets[v];
        store(row + lane, bits < 0 ? exp2(bits) : splat(2));
      });
    }

    // The largest threshold at which the shares below it add up to at most 1.
    Integers thresholds[kChoosingVectors];
    side_by_side(first,
                 [&](int v, int) { thresholds[v] = Integers{} + ((127 - kRangeBits) << 23); });
    for (int round = 1; round <= kBisections; ++round) {
      const int step = kRangeBits << 23 >> round;
      Floats sums[kChoosingVectors] = {};
      for (const float* row = upper; row < end; row += kGroupPositions) {
        side_by_side(first, [&](int v, int lane) {
          const Floats share = load(row + lane);
          sums[v] += share < bit_cast<Floats>(thresholds[v] + step) ? share : Floats{};
        });
      }
      side_by_side(first, [&](int v, int) { thresholds[v] += (sums[v] <= 1) & step; });
    }

    Integers counts[kChoosingVectors] = {};
    for (int64_t n = 0; n < runs; ++n) {
      side_by_side(first, [&](int v, int lane) {
        const Integers drops =
            load(upper + n * kGroupPositions + lane) < bit_cast<Floats>(thresholds[v]);
        counts[v] -= drops;
        dropping[n] |= uint64_t{bits_of(drops)} << lane;
      });
    }
    uint64_t keeping_all = 0;
    side_by_side(first, [&](int v, int lane) {
      const Floats counted = VectorMath::real(weighty[v]);
      const Floats dropped = VectorMath::real(counts[v]) - (load(lower.runs + lane) - counted);
      const Integers too_few = (counted < least_runs) | (dropped < counted * least_share);
      keeping_all |= uint64_t{bits_of(too_few)} << lane;
    });
    for (int64_t n = 0; n < runs; ++n) dropping[n] &= ~keeping_all;
  }
}

template <class Digits>
constexpr ScreenKernels kScreenWith{
    kLanes, Digits::kPacking, round_queries<Digits>, round_run<Digits>, judge<Digits>, choose};

}  // namespace
}  // namespace blocksparse::cpu
