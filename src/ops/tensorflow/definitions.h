// The signature and the shape function of each op.
#pragma once

#include <set>

#include "ops/tensorflow/calls.h"
#include "tensorflow/core/framework/op.h"
#include "tensorflow/core/framework/shape_inference.h"

namespace blocksparse::glue {

inline void infer_shapes(const Op& op, tf::shape_inference::InferenceContext& context) {
  Node node(op, context);
  require(context.num_inputs() == static_cast<int>(node.inputs.size()), "wrong number of inputs");
  for (int index = 0; index < context.num_inputs(); ++index) {
    const Operand& operand = *node.inputs[index];
    const auto handle = context.input(index);
    Shape shape(context.RankKnown(handle) ? context.Rank(handle) : operand.rank());
    for (size_t axis = 0; axis < shape.size(); ++axis) {
      shape[axis] = context.Value(context.Dim(handle, axis));
    }
    const auto* variable = std::get_if<std::string>(&operand.type);
    const DType dtype = variable ? dtype_of(attribute<tf::DataType>(context, *variable))
                                 : std::get<DType>(operand.type);
    node.call.inputs[operand.name] = {dtype, shape};
  }
  int index = 0;
  for (const Tensor& output : infer_outputs(node.call)) {
    std::vector<tf::shape_inference::DimensionHandle> dimensions;
    for (int64_t size : output.shape) dimensions.push_back(context.MakeDim(size));
    context.set_output(index++, context.MakeShape(dimensions));
  }
}

inline absl::Status define(const Op& op, tf::OpRegistrationData* definition) {
  tf::OpDefBuilder builder(op.name);
  std::set<std::string> variables;
  const auto declaration = [&](const Operand& operand) {
    const auto* variable = std::get_if<std::string>(&operand.type);
    if (variable) variables.insert(*variable);
    // The default lets a stored model lack an optional input that is added later.
    if (operand.optional) builder.Attr(count_attribute(operand) + ": int >= 0 = 0");
    return operand.name + ": " + (operand.optional ? count_attribute(operand) + " * " : "") +
           (variable ? *variable : tensorflow_name(std::get<DType>(operand.type)));
  };
  for (const Operand& input : op.inputs) builder.Input(declaration(input));
  for (const Operand& output : op.outputs) builder.Output(declaration(output));
  for (const std::string& name : variables) {
    const bool may_be_unbound = std::any_of(op.inputs.begin(), op.inputs.end(), [&](auto& input) {
      return input.optional && input.type == decltype(input.type)(name);
    });
    builder.Attr(name + ": {float, bfloat16, half}" + (may_be_unbound ? " = DT_FLOAT" : ""));
  }
  for (const auto& [name, kind] : op.attributes) {
    if (kind == AttributeKind::kInt) builder.Attr(name + ": int");
    if (kind == AttributeKind::kFloat) builder.Attr(name + ": float");
  }
  builder.SetShapeFn([&op](tf::shape_inference::InferenceContext* context) {
    return status_of([&] { infer_shapes(op, *context); });
  });
  return builder.Finalize(definition);
}

}  // namespace blocksparse::glue
