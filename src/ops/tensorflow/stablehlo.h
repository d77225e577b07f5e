// A call, as a StableHLO module that hands it to the FFI handler.
#pragma once

#include <cstring>
#include <optional>

#include "ops/tensorflow/calls.h"

namespace blocksparse::glue {

constexpr char kCustomCall[] = "blocksparse", kCustomCallInGraph[] = "blocksparse_in_graph";

template <class Items, class Text>
std::string joined(const Items& items, Text text, const char* separator = ", ") {
  std::string all;
  for (const auto& item : items) all += (all.empty() ? "" : separator) + text(item);
  return all;
}

inline std::string type_text(const Tensor& tensor) {
  constexpr const char* kNames[] = {"f32", "bf16", "f16", "i1", "ui8", "ui32", "i64"};  // as DType
  std::string text = "tensor<";
  for (int64_t size : tensor.shape) text += std::to_string(size) + "x";
  return text + kNames[static_cast<int>(tensor.dtype)] + ">";
}

// Row-major. Without it, XLA may choose any order.
inline std::string layout_text(const Tensor& tensor) {
  std::vector<int> axes;
  for (int axis = tensor.shape.size(); axis-- > 0;) axes.push_back(axis);
  const std::string list = joined(axes, [](int axis) { return std::to_string(axis); });
  return "dense<" + (axes.empty() ? "" : "[" + list + "]") + "> : tensor<" +
         std::to_string(axes.size()) + "xindex>";
}

inline std::string attribute_text(const AttributeValue& value) {
  if (const auto* dtype = std::get_if<DType>(&value))
    return '"' + std::string(dtype_name(*dtype)) + '"';
  if (const auto* integer = std::get_if<int64_t>(&value))
    return std::to_string(*integer) + " : i64";
  uint32_t bits;
  std::memcpy(&bits, &std::get<float>(value), sizeof bits);
  char text[24];
  std::snprintf(text, sizeof text, "0x%08X : f32", bits);
  return text;
}

// `operands` is the order of the module's arguments. With bytes of `workspace`, the call may be
// part of a CUDA graph.
inline std::string module_text(const Call& call, const std::vector<const Operand*>& operands,
                               bool allow_tf32, std::optional<int64_t> workspace) {
  std::vector<Tensor> inputs;
  for (const Operand* operand : operands) inputs.push_back(call.input(operand->name));
  const auto value = [](const Operand* operand) { return "%" + operand->name; };
  const auto argument = [&](const Operand* operand) {
    return value(operand) + ": " + type_text(call.input(operand->name));
  };
  const std::string results =
      joined(call.op->outputs, [](const Operand& output) { return "%result_" + output.name; });
  const std::string result_types = joined(call.outputs, type_text);
  std::vector<Tensor> written = call.outputs;
  if (workspace) written.push_back({DType::kUInt8, {*workspace}});
  std::ostringstream text;
  text << "module { func.func public @main(" << joined(operands, argument) << ") -> ("
       << result_types << ") {\n"
       << results << (workspace ? ", %workspace" : "") << " = stablehlo.custom_call @"
       << (workspace ? kCustomCallInGraph : kCustomCall) << "(" << joined(operands, value) << ") {"
       << "api_version = 4 : i32, backend_config = {op = \"" << call.op->name << "\", inputs = \""
       << joined(
              operands, [](const Operand* operand) { return operand->name; }, " ")
       << "\", allow_tf32 = " << allow_tf32 << " : i64, "
       << joined(call.attributes,
                 [](const auto& item) { return item.first + " = " + attribute_text(item.second); })
       << "}, operand_layouts = [" << joined(inputs, layout_text) << "], result_layouts = ["
       << joined(written, layout_text) << "]} : (" << joined(inputs, type_text) << ") -> ("
       << joined(written, type_text) << ")\n"
       << "return " << results << " : " << result_types << " } }";
  return text.str();
}

}  // namespace blocksparse::glue
