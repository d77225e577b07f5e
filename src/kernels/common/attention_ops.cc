#include "kernels/common/attention_ops.h"

#include <algorithm>

#include "kernels/common/attention_arguments.h"

namespace blocksparse {
namespace {

// What sets the three forward ops apart: the names of some axes, and some inputs.
struct Arrangement {
  std::string name;
  std::string queries, keys, sequences;  // the axes before the heads, and that of the offsets
  std::vector<Operand> required;
  std::vector<std::string> without;
};

Op forward_op(const Arrangement& at) {
  const auto dense = [](const char* name, const std::string& axes) {
    return Operand(name, "T", axes.c_str());
  };
  const auto option = [](const char* name, DType type, const std::string& axes) {
    return Operand(name, type, axes.c_str(), true);
  };
  std::vector<Operand> inputs{dense("q", at.queries + " heads d").with_strides(),
                              dense("k", at.keys + " kv_heads d").with_strides(),
                              dense("v", at.keys + " kv_heads dv").with_strides(),
                              {"rows", DType::kUInt32, "heads? _ _"},
                              {"row_groups", DType::kUInt32, "heads? _ _"},
                              {"column_groups", DType::kUInt32, "heads? _ _"}};
  inputs.insert(inputs.end(), at.required.begin(), at.required.end());
  for (const Operand& input :
       {option("mask_bits", DType::kUInt8, "_ _ _"), option("scale", DType::kFloat32, ""),
        option("key_mask", DType::kBool, at.keys), option("q_segments", DType::kInt64, at.queries),
        option("k_segments", DType::kInt64, at.keys),
        option("q_offset", DType::kInt64, at.sequences + "?"),
        option("alibi_slopes", DType::kFloat32, "heads"), option("seed", DType::kInt64, "_"),
        option("batch_indices", DType::kInt64, "batch"),
        option("heads_indices", DType::kInt64, "heads"),
        option("k_offset", DType::kInt64, at.sequences + "?")}) {
    if (!std::count(at.without.begin(), at.without.end(), input.name)) inputs.push_back(input);
  }
  return {OpKind::kAttention,
          at.name,
          inputs,
          {dense("out", at.queries + " heads dv"),
           {"lse", DType::kFloat32, (at.queries + " heads").c_str()}},
          {{"version", AttributeKind::kInt},
           {"block_size", AttributeKind::kInt},
           {"q_len", AttributeKind::kInt},
           {"k_len", AttributeKind::kInt},
           {"softcap", AttributeKind::kFloat},
           {"dropout", AttributeKind::kFloat}},
          attention_shapes};
}

// Also notes it in `forward`.
Op gradient_op(Op& forward) {
  forward.gradient = {forward.name + "Grad",
                      {{"q", "dq"}, {"k", "dk"}, {"v", "dv"}, {"scale", "d_scale"}}};
  const auto like = [](Operand operand, const char* name) {
    operand.name = name;
    operand.may_have_strides = false;
    return operand;
  };
  std::vector<Operand> inputs = forward.inputs;
  const Operand &out = forward.outputs[0], &lse = forward.outputs[1];
  inputs.insert(inputs.begin() + 3,
                {out, lse, like(out, "d_out").with_strides(), like(lse, "d_lse")});
  return {
      OpKind::kAttentionGrad,
      forward.gradient->op,
      inputs,
      {like(inputs[0], "dq"), like(inputs[1], "dk"), like(inputs[2], "dv"), like(lse, "d_scale")},
      forward.attributes,
      attention_grad_shapes};
}

}  // namespace

std::vector<Op> attention_ops() {
  Op in_samples =
      forward_op({"BlocksparseAttention", "batch q_len", "batch k_len", "batch", {}, {}});
  // Its one sample is not a batch that a binding could cut, or fold another axis into.
  Op packed =
      forward_op({"BlocksparsePackedAttention",
                  "pack q_len",
                  "pack k_len",
                  "sequences",
                  {{"q_bounds", DType::kInt64, "bounds"}, {"k_bounds", DType::kInt64, "bounds"}},
                  {"batch_indices", "k_offset"}});
  const Op paged = forward_op(
      {"BlocksparsePagedAttention",
       "batch q_len",
       "pages page_size",
       "batch",
       {{"page_table", DType::kInt64, "batch table_len"}, {"k_lengths", DType::kInt64, "batch"}},
       {"q_segments", "k_segments", "k_offset"}});
  const Op in_samples_grad = gradient_op(in_samples), packed_grad = gradient_op(packed);
  return {in_samples, in_samples_grad, packed, packed_grad, paged};
}

}  // namespace blocksparse
