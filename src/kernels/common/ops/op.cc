#include "kernels/common/ops/op.h"

#include <algorithm>
#include <sstream>

#include "kernels/common/core/error.h"

namespace blocksparse {
namespace {

template <class Value>
Value attribute_of(const Call& call, std::string_view name) {
  const Value* found = std::get_if<Value>(call.attributes.find(name));
  require(found, call.op->name, " needs the attribute ", name);
  return *found;
}

void require_float(const std::string& label, DType dtype) {
  if (is_float(dtype)) return;
  fail(ErrorCode::kBadType, label, " must be float32, bfloat16 or float16, got ",
       dtype_name(dtype));
}

// The first input that binds a type variable, if any does.
const Operand* binder_of(const Op& op, const Operand& operand) {
  const auto found = std::find_if(op.inputs.begin(), op.inputs.end(),
                                  [&](const Operand& input) { return input.type == operand.type; });
  return found == op.inputs.end() ? nullptr : &*found;
}

DType type_of(const Call& call, const Operand& operand) {
  if (const DType* fixed = std::get_if<DType>(&operand.type)) return *fixed;
  const Operand* binder = binder_of(*call.op, operand);
  const std::string& variable = std::get<std::string>(operand.type);
  const DType dtype = binder ? call.input(binder->name).dtype : attribute_of<DType>(call, variable);
  require_float(binder ? call.label(binder->name) : variable, dtype);
  return dtype;
}

void check_operand(const Call& call, const Operand& operand) {
  const Tensor& tensor = call.input(operand.name);
  const std::string& label = call.label(operand.name);
  const DType expected = type_of(call, operand);
  if (tensor.dtype != expected) {
    const bool fixed = std::holds_alternative<DType>(operand.type);
    const std::string like = fixed ? "" : " like " + call.label(binder_of(*call.op, operand)->name);
    fail(ErrorCode::kBadType, label, " must be ", dtype_name(expected), like, ", got ",
         dtype_name(tensor.dtype));
  }
  if (static_cast<int>(tensor.shape.size()) != operand.rank()) {
    fail(ErrorCode::kBadValue, label, " must have ", operand.rank(), " dimensions, got shape ",
         to_string(tensor.shape));
  }
  const Shape& strides = tensor.strides;
  if (strides.empty()) return;
  const bool is_readable = operand.may_have_strides && strides.size() == tensor.shape.size() &&
                           *std::min_element(strides.begin(), strides.end()) >= 0 &&
                           (strides.back() == 1 || tensor.shape.back() <= 1);
  if (!is_readable) {
    fail(ErrorCode::kBadValue, label, " cannot be read with the strides ", to_string(strides));
  }
}

}  // namespace

Operand::Operand(std::string name, std::variant<DType, std::string> type, int rank, bool optional)
    : name(std::move(name)), type(std::move(type)), axes(rank, "_"), optional(optional) {}

Operand::Operand(std::string name, std::variant<DType, std::string> type, const char* axes,
                 bool optional)
    : Operand(std::move(name), std::move(type), 0, optional) {
  std::istringstream names(axes);
  for (std::string axis; names >> axis;) this->axes.push_back(axis);
}

Operand Operand::with_strides() const {
  Operand strided = *this;
  strided.may_have_strides = true;
  return strided;
}

const Tensor& Call::input(std::string_view name) const {
  const Tensor* found = inputs.find(name);
  require(found, op->name, " needs the input ", name);
  return *found;
}

const std::string& Call::label(const std::string& input) const {
  const std::string* found = labels.find(input);
  return found ? *found : input;
}

bool Call::has_nothing_to_write() const {
  return std::all_of(outputs.begin(), outputs.end(),
                     [](const Tensor& output) { return output.size() == 0; });
}

int64_t Call::integer(std::string_view attribute) const {
  return attribute_of<int64_t>(*this, attribute);
}

bool Call::flag(std::string_view attribute) const {
  const int64_t value = integer(attribute);
  require(value == 0 || value == 1, attribute, " must be 0 or 1, got ", value);
  return value;
}

float Call::real(std::string_view attribute) const { return attribute_of<float>(*this, attribute); }

std::vector<Tensor> infer_outputs(const Call& call) {
  const int64_t version = call.integer("version");
  require(version == kFormatVersion, "version must be ", kFormatVersion, ", got ", version,
          "; if a newer blocksparse saved this model, upgrade from this project's source");
  size_t known_inputs = 0;
  for (const Operand& operand : call.op->inputs) {
    if (operand.optional && !call.has(operand.name)) continue;
    check_operand(call, operand);
    ++known_inputs;
  }
  require(known_inputs == call.inputs.size(), call.op->name, " got an input that it does not take");

  std::vector<Tensor> outputs;
  outputs.reserve(call.op->outputs.size());
  for (Shape& shape : call.op->output_shapes(call)) {
    outputs.push_back({type_of(call, call.op->outputs[outputs.size()]), std::move(shape)});
  }
  return outputs;
}

void check_complete(const Call& call) {
  for (const auto& [name, input] : call.inputs) {
    for (int64_t size : input.shape) require(size >= 0, name, " has an unknown dimension");
  }
  const std::vector<Tensor> expected = infer_outputs(call);
  const auto alike = [](const Tensor& a, const Tensor& b) {
    return a.dtype == b.dtype && a.shape == b.shape && b.strides.empty();
  };
  require(
      std::equal(expected.begin(), expected.end(), call.outputs.begin(), call.outputs.end(), alike),
      call.op->name, " got outputs of the wrong number, type or shape");
}

Shape require_shape(const Call& call, std::string_view input, Shape expected, const char* meaning) {
  const Shape& actual = call.input(input).shape;
  for (size_t axis = 0; axis < expected.size(); ++axis) {
    if (actual[axis] != kUnknown && expected[axis] != kUnknown && expected[axis] != actual[axis]) {
      fail(ErrorCode::kBadValue, call.label(std::string(input)), " must have shape ", meaning,
           " = ", to_string(expected), ", got ", to_string(actual));
    }
  }
  for (size_t axis = 0; axis < expected.size(); ++axis) {
    if (actual[axis] != kUnknown) expected[axis] = actual[axis];
  }
  return expected;
}

}  // namespace blocksparse
