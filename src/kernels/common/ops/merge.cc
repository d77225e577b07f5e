#include "kernels/common/ops/merge.h"

namespace blocksparse {
namespace {

Operand like_out(const std::string& name) { return {name, "T", "batch rows heads dv"}; }
Operand like_lse(const std::string& name) { return {name, DType::kFloat32, "batch rows heads"}; }

std::vector<Shape> merge_shapes(const Call& call) {
  Shape out(4, kUnknown);
  for (const Operand& input : call.op->inputs) {
    if (input.rank() == 4) {
      out = require_shape(call, input.name, out, "[batch, q_len, heads, dv]");
    } else if (input.rank() == 3) {
      require_shape(call, input.name, {out[0], out[1], out[2]}, "[batch, q_len, heads]");
    } else {
      require_shape(call, input.name, {out[2]}, "[heads]");
    }
  }
  std::vector<Shape> shapes;
  for (const Operand& output : call.op->outputs)
    shapes.emplace_back(out.begin(), out.begin() + output.rank());
  return shapes;
}

// Appends the op, and then its gradient ops. The first of those serves the outs alone and does not
// read them, so that they need not be kept unless an lse has a gradient.
void add_with_gradients(const std::string& name, std::vector<Operand> outs,
                        std::vector<Operand> lses, std::vector<Op>& ops) {
  const auto joined = [](std::vector<Operand> first, const std::vector<Operand>& second) {
    first.insert(first.end(), second.begin(), second.end());
    return first;
  };
  const std::vector<Attribute> attributes{{"version", AttributeKind::kInt}};
  const std::vector<Operand> all = joined(outs, lses);
  Op forward{OpKind::kMerge, name,        all, {like_out("out"), like_lse("lse")},
             attributes,     merge_shapes};
  const auto gradient_op = [&](const char* suffix, const std::vector<Operand>& inputs,
                               const std::vector<Operand>& served) {
    Op op{OpKind::kMergeGrad, name + suffix, inputs, {}, attributes, merge_shapes};
    Gradient gradient{op.name, {}};
    for (const Operand& input : served) {
      op.outputs.push_back((input.rank() == 4 ? like_out : like_lse)("d_" + input.name));
      gradient.outputs[input.name] = op.outputs.back().name;
    }
    forward.gradients.push_back(gradient);
    return op;
  };
  const Op of_outs = gradient_op("Grad", joined({like_out("d_out")}, lses), outs);
  const Op of_all =
      gradient_op("LseGrad", joined({like_out("d_out"), like_lse("d_lse")}, all), all);
  ops.insert(ops.end(), {forward, of_outs, of_all});
}

// Without data if the op has no such input or output.
Elements elements_of(const Call& call, std::string_view name) {
  if (const Tensor* input = call.inputs.find(name)) return {input->data, input->dtype};
  for (size_t at = 0; at < call.outputs.size(); ++at) {
    if (call.op->outputs[at].name == name) return {call.outputs[at].data, call.outputs[at].dtype};
  }
  return {};
}

float* floats_of(const Call& call, std::string_view name) {
  return static_cast<float*>(elements_of(call, name).data);
}

std::string name_of_lse_b(const Call& call) {
  return call.has("sink_logits") ? "sink_logits" : "lse_b";
}

MergedParts parts_of(const Call& call) {
  return {call.input("lse_a").size(),
          call.outputs[0].shape[3],
          call.input(name_of_lse_b(call)).size(),
          elements_of(call, "out_a"),
          elements_of(call, "out_b"),
          floats_of(call, "lse_a"),
          floats_of(call, name_of_lse_b(call))};
}

}  // namespace

std::vector<Op> merge_ops() {
  std::vector<Op> ops;
  add_with_gradients("BlocksparseMerge", {like_out("out_a"), like_out("out_b")},
                     {like_lse("lse_a"), like_lse("lse_b")}, ops);
  add_with_gradients("BlocksparseMergeSink", {like_out("out_a")},
                     {like_lse("lse_a"), {"sink_logits", DType::kFloat32, "heads"}}, ops);
  return ops;
}

Merge merge_of(const Call& call) {
  return {parts_of(call), elements_of(call, "out"), floats_of(call, "lse")};
}

MergeGrad merge_grad_of(const Call& call) {
  return {parts_of(call),
          elements_of(call, "d_out"),
          elements_of(call, "d_out_a"),
          elements_of(call, "d_out_b"),
          floats_of(call, "d_lse"),
          floats_of(call, "d_lse_a"),
          floats_of(call, "d_" + name_of_lse_b(call))};
}

}  // namespace blocksparse
