#include "kernels/common/ops/bias_arguments.h"

#include <functional>
#include <numeric>

#include "kernels/common/core/error.h"

namespace blocksparse {
namespace {

RelativeBias relative_bias_of(const Call& call, int64_t heads) {
  if (!call.has("relative_bias")) return {};
  const Shape& shape = call.input("relative_bias").shape;
  if (!may_be(shape[0], 1, heads) || shape[1] % 2 == 0) {
    fail(ErrorCode::kBadValue, "relative_bias must have shape [heads or 1, 2 * R + 1], an odd ",
         "number of distances for each of ", heads, " heads, got ", to_string(shape));
  }
  require(shape[1] / 2 <= kMaxLength, "relative_bias may reach at most ", kMaxLength,
          " positions to each side, got ", shape[1] / 2);
  return {call.data<float>("relative_bias"), shape[0] == 1 ? 0 : shape[1],
          static_cast<int>(shape[1] / 2)};
}

// For an input that has an element for each score.
DenseBias by_scores(const Call& call, const char* input, const Attention& op) {
  const Shape& shape = call.input(input).shape;
  const Shape whole{op.batch, op.q.heads, op.q.axis.length, op.k.axis.length};
  if (!(may_be(shape[0], 1, whole[0]) && may_be(shape[1], 1, whole[1]) &&
        may_be(shape[2], 1, whole[2]) && may_be(shape[3], whole[3], whole[3]))) {
    fail(ErrorCode::kBadValue, input,
         " must have shape [batch or 1, heads or 1, q_len or 1, k_len] = ", to_string(whole),
         ", got ", to_string(shape));
  }
  return dense_bias_in(call.input(input));
}

DenseBias dense_bias_of(const Call& call, const Attention& op) {
  if (!call.has("bias")) return {};
  const DType of_bias = call.input("bias").dtype, of_q = call.input("q").dtype;
  if (of_bias != DType::kFloat32 && of_bias != of_q) {
    fail(ErrorCode::kBadType, "bias must be float32 or, like q, ", dtype_name(of_q), ", got ",
         dtype_name(of_bias));
  }
  return by_scores(call, "bias", op);
}

}  // namespace

Biases biases_of(const Call& call, const Attention& op) {
  return {relative_bias_of(call, op.q.heads), dense_bias_of(call, op)};
}

DenseBias mask_of(const Call& call, const Attention& op) {
  return call.has("mask") ? by_scores(call, "mask", op) : DenseBias{};
}

DenseBias dense_bias_in(const Tensor& tensor) {
  const Shape& shape = tensor.shape;
  const auto stride = [&](int axis) -> int64_t {
    if (shape[axis] == 1) return 0;
    if (!tensor.strides.empty()) return tensor.strides[axis];
    // Unsigned, since a shape that is only being checked need not fit any memory.
    return std::accumulate(shape.begin() + axis + 1, shape.end(), uint64_t{1},
                           std::multiplies<uint64_t>());
  };
  return {tensor.elements(), shape[0],  shape[1],  shape[2],
          shape[3],          stride(0), stride(1), stride(2)};
}

}  // namespace blocksparse
