// The one description of each op, from which every binding is derived.
#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <string>
#include <string_view>
#include <variant>
#include <vector>

#include "kernels/common/core/by_name.h"
#include "kernels/common/core/tensor.h"

namespace blocksparse {

// Saved graphs hold op names, operands, attributes and tables. Every op carries this number as its
// `version` attribute; raise it when the meaning of any of those changes, and keep reading the old.
constexpr int64_t kFormatVersion = 1;

struct Operand {
  std::string name;
  // A fixed type, or the name of a variable that stands for one of the three float types. An
  // output's variable that no input binds is an attribute of the op.
  std::variant<DType, std::string> type;
  std::vector<std::string> axes;  // their names; "_" where none is given
  bool optional;
  bool may_have_strides = false;  // any that are not negative, and 1 along the last axis

  Operand(std::string name, std::variant<DType, std::string> type, int rank, bool optional = false);
  // Names between spaces. Axes of one name have one size, or also 1 where "?" follows the name.
  // Bindings take shapes, batching and sharding from them. Where a caller gives an input that names
  // none of its axes, such as a seed, results may go by an axis's indices. A binding that cuts or
  // folds that axis must then pass the original ones, as the input "<axis>_indices".
  Operand(std::string name, std::variant<DType, std::string> type, const char* axes,
          bool optional = false);

  int rank() const { return axes.size(); }
  Operand with_strides() const;
};

enum class AttributeKind { kInt, kFloat, kType };

struct Attribute {
  std::string name;
  AttributeKind kind;
};

using AttributeValue = std::variant<int64_t, float, DType>;

enum class OpKind {
  kNT,
  kNN,
  kTN,
  kSoftmax,
  kSoftmaxGrad,
  kAttention,
  kAttentionGrad,
  kBiasGrad,
  kTopBlocks,
  kMerge,
  kMergeGrad
};

struct Call;

// A gradient op takes the op's attributes, and those that it needs of its inputs, its outputs, and
// their gradients, which have "d_" before each output's name.
struct Gradient {
  std::string op;
  // By input, the output that holds its gradient, or terms of it: those along leading axes that
  // the input lacks, or has with size 1, are still to be summed.
  std::map<std::string, std::string> outputs;
};

struct Op {
  OpKind kind;
  std::string name;
  std::vector<Operand> inputs;  // the optional ones come last
  std::vector<Operand> outputs;
  std::vector<Attribute> attributes;
  // Checks attributes and dimensions, any of which may be kUnknown, and gives the outputs' shapes.
  std::vector<Shape> (*output_shapes)(const Call&);
  // The input whose memory the first output may take over, if it has the same type.
  std::optional<std::string> in_place_input = std::nullopt;
  // Where whole ops compute it. Of those that serve an input, the first is the cheapest.
  std::vector<Gradient> gradients = {};
};

// An op with its arguments. A binding fills in inputs and attributes, asks `infer_outputs`,
// allocates those, and hands the call to a device.
struct Call {
  const Op* op;
  ByName<Tensor> inputs;
  ByName<AttributeValue> attributes;
  ByName<std::string> labels;  // what the user calls an input, where that differs from its name
  std::vector<Tensor> outputs;

  bool has(std::string_view input) const { return inputs.find(input) != nullptr; }
  const Tensor& input(std::string_view name) const;
  const std::string& label(const std::string& input) const;
  bool has_nothing_to_write() const;
  int64_t integer(std::string_view attribute) const;
  bool flag(std::string_view attribute) const;  // an integer that must be 0 or 1
  float real(std::string_view attribute) const;

  // An input's memory on the device. Null if it was left out, or is a number.
  template <class T>
  const T* data(std::string_view name) const {
    const Tensor* found = inputs.find(name);
    return found && !found->is_number ? static_cast<const T*>(found->data) : nullptr;
  }
  // An input's value, if it is a number.
  template <class T>
  T number_or(std::string_view name, T otherwise) const {
    const Tensor* found = inputs.find(name);
    return found && found->is_number ? *static_cast<const T*>(found->data) : otherwise;
  }
};

const std::vector<Op>& all_ops();
const Op& op_named(std::string_view name);

// Checks all that can be checked without reading a tensor, and gives the outputs, without memory.
std::vector<Tensor> infer_outputs(const Call& call);

// For a call whose outputs someone else has made: checks as above, and that they are the right
// ones.
void check_complete(const Call& call);

// Whether a size, which may be unknown, can be one of two; the second may be unknown too.
inline bool may_be(int64_t size, int64_t a, int64_t b) {
  return size == kUnknown || b == kUnknown || size == a || size == b;
}

// Fails unless an input has the shape `expected`, whose axes `meaning` names. Unknown dimensions
// match any. Returns what the two shapes know together.
Shape require_shape(const Call& call, std::string_view input, Shape expected, const char* meaning);

}  // namespace blocksparse
