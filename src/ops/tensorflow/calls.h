// Translates between TensorFlow's types and the kernel library's.
#pragma once

#include <algorithm>

#include "kernels/common/core/error.h"
#include "kernels/common/ops/op.h"
#include "tensorflow/core/framework/op_kernel.h"

namespace blocksparse::glue {

namespace tf = ::tensorflow;

inline DType dtype_of(tf::DataType type) {
  if (type == tf::DT_FLOAT) return DType::kFloat32;
  if (type == tf::DT_HALF) return DType::kFloat16;
  return dtype_named(tf::DataTypeString(type));
}

inline std::string tensorflow_name(DType dtype) {
  return dtype == DType::kFloat32 ? "float" : dtype == DType::kFloat16 ? "half" : dtype_name(dtype);
}

// TensorFlow has no optional input, so each is a list of none or one, whose length has this name.
inline std::string count_attribute(const Operand& operand) { return operand.name + "_count"; }

// Carries a status of TensorFlow's own through the kernel library.
struct Failure {
  absl::Status status;
};

inline void check(const absl::Status& status) {
  if (!status.ok()) throw Failure{status};
}

// No exception may reach TensorFlow.
template <class Body>
absl::Status status_of(Body body) {
  try {
    body();
    return absl::OkStatus();
  } catch (const Failure& failure) {
    return failure.status;
  } catch (const Error& error) {
    if (error.code() == ErrorCode::kOutOfMemory) return absl::ResourceExhaustedError(error.what());
    if (error.code() == ErrorCode::kUnsupported) return absl::FailedPreconditionError(error.what());
    return absl::InvalidArgumentError(error.what());
  } catch (const std::bad_alloc&) {
    return absl::ResourceExhaustedError("out of memory in a blocksparse op");
  } catch (const std::exception& error) {
    return absl::InternalError(error.what());
  }
}

// From a kernel's construction or from a shape function's context.
template <class Value, class Context>
Value attribute(const Context& context, const std::string& name) {
  Value value{};
  check(context.GetAttr(name, &value));
  return value;
}

// What a graph node fixes: the attributes, and which inputs there are.
struct Node {
  Call call;
  std::vector<const Operand*> inputs;

  Node() = default;
  template <class Context>
  Node(const Op& op, const Context& context) {
    call.op = &op;
    for (const auto& [name, kind] : op.attributes) {
      if (kind == AttributeKind::kType) {
        call.attributes[name] = dtype_of(attribute<tf::DataType>(context, name));
      } else if (kind == AttributeKind::kFloat) {
        call.attributes[name] = attribute<float>(context, name);
      } else {
        call.attributes[name] = attribute<int64_t>(context, name);
      }
    }
    for (const Operand& input : op.inputs) {
      const int64_t count =
          input.optional ? attribute<int64_t>(context, count_attribute(input)) : 1;
      require(count <= 1, input.name, " takes at most one tensor, got ", count);
      if (count == 1) inputs.push_back(&input);
    }
  }

  int index_of(const std::string& input) const {
    return std::find_if(inputs.begin(), inputs.end(),
                        [&](const Operand* operand) { return operand->name == input; }) -
           inputs.begin();
  }
};

inline tf::TensorShape tensor_shape(const Shape& shape) {
  tf::TensorShape result;
  check(tf::TensorShape::BuildTensorShape(shape, &result));
  return result;
}

}  // namespace blocksparse::glue
