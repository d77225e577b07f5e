#include "kernels/common/ops/attention.h"

#include <algorithm>

#include "kernels/common/ops/attention_arguments.h"

namespace blocksparse {
namespace {

// Where the sequences lie decides the names of some axes, and some inputs.
struct Arrangement {
  std::string queries, keys, sequences;  // the axes before the heads, and that of the offsets
  std::string bias;                      // its axes, and those of the mask
  std::vector<Operand> required;
  std::vector<std::string> without;
};

// What says which keys a query sees.
struct Sparsity {
  std::vector<Operand> required;
  std::vector<std::string> without;
  std::vector<Attribute> attributes;
};

bool has(const std::vector<std::string>& names, const std::string& name) {
  return std::count(names.begin(), names.end(), name);
}

Operand option(const char* name, DType type, const std::string& axes) {
  return Operand(name, type, axes.c_str(), true);
}

Op forward_op(const char* name, const Arrangement& at, const Sparsity& sparsity) {
  const auto dense = [](const char* name, const std::string& axes) {
    return Operand(name, "T", axes.c_str());
  };
  std::vector<Operand> inputs{dense("q", at.queries + " heads d").with_strides(),
                              dense("k", at.keys + " kv_heads d").with_strides(),
                              dense("v", at.keys + " kv_heads dv").with_strides()};
  inputs.insert(inputs.end(), sparsity.required.begin(), sparsity.required.end());
  inputs.insert(inputs.end(), at.required.begin(), at.required.end());
  for (const Operand& input :
       {option("mask_bits", DType::kUInt8, "_ _ _"), option("scale", DType::kFloat32, ""),
        option("key_mask", DType::kBool, at.keys), option("q_segments", DType::kInt64, at.queries),
        option("k_segments", DType::kInt64, at.keys),
        option("q_offset", DType::kInt64, at.sequences + "?"),
        option("alibi_slopes", DType::kFloat32, "heads"), option("seed", DType::kInt64, "_"),
        option("batch_indices", DType::kInt64, "batch"),
        option("heads_indices", DType::kInt64, "heads"),
        option("k_offset", DType::kInt64, at.sequences + "?"),
        option("relative_bias", DType::kFloat32, "heads? distances"),
        Operand("bias", "B", at.bias.c_str(), true).with_strides(),
        option("q_order", DType::kUInt32, "_"), option("k_order", DType::kUInt32, "_"),
        option("mask", DType::kBool, at.bias).with_strides(),
        option("tolerance", DType::kFloat32, "")}) {
    if (!has(at.without, input.name) && !has(sparsity.without, input.name)) inputs.push_back(input);
  }
  std::vector<Attribute> attributes{{"version", AttributeKind::kInt},
                                    {"block_size", AttributeKind::kInt}};
  attributes.insert(attributes.end(), sparsity.attributes.begin(), sparsity.attributes.end());
  attributes.push_back({"softcap", AttributeKind::kFloat});
  attributes.push_back({"dropout", AttributeKind::kFloat});
  return {OpKind::kAttention,
          name,
          inputs,
          {dense("out", at.queries + " heads dv"),
           {"lse", DType::kFloat32, (at.queries + " heads").c_str()}},
          attributes,
          attention_shapes};
}

Operand like(Operand operand, const char* name) {
  operand.name = name;
  operand.optional = operand.may_have_strides = false;
  return operand;
}

// Appends the op, and then its gradient ops. Stored programs hold the first of those, so further
// outputs come with further ops.
void add_with_gradients(Op forward, std::vector<Op>& ops) {
  std::vector<Operand> inputs = forward.inputs;
  const Operand &out = forward.outputs[0], &lse = forward.outputs[1];
  inputs.insert(inputs.begin() + 3,
                {out, lse, like(out, "d_out").with_strides(), like(lse, "d_lse")});
  const Operand& bias = *std::find_if(inputs.begin(), inputs.end(),
                                      [](const Operand& input) { return input.name == "bias"; });
  const std::string per_head = out.axes[0] + " heads";
  using Terms = std::vector<std::pair<std::string, Operand>>;  // with the inputs that they serve
  const Terms usual{{"q", like(inputs[0], "dq")},
                    {"k", like(inputs[1], "dk")},
                    {"v", like(inputs[2], "dv")},
                    {"scale", like(lse, "d_scale")}};
  Terms with_relative = usual;
  // Without a relative_bias, there are no distances.
  with_relative.emplace_back("relative_bias", Operand("d_relative_bias", DType::kFloat32,
                                                      (per_head + " distances").c_str()));
  with_relative.emplace_back("alibi_slopes",
                             Operand("d_alibi_slopes", DType::kFloat32, per_head.c_str()));
  Operand d_bias = like(bias, "d_bias");
  d_bias.type = DType::kFloat32;

  std::vector<Op> gradient_ops;
  const auto add = [&](const char* suffix, OpKind kind, const Terms& terms, auto shapes) {
    Op op{kind, forward.name + suffix, inputs, {}, forward.attributes, shapes};
    Gradient gradient{op.name, {}};
    for (const auto& [input, output] : terms) {
      op.outputs.push_back(output);
      gradient.outputs[input] = output.name;
    }
    forward.gradients.push_back(gradient);
    gradient_ops.push_back(op);
  };
  add("Grad", OpKind::kAttentionGrad, usual, attention_grad_shapes);
  add("TablesGrad", OpKind::kAttentionGrad, with_relative, attention_grad_shapes);
  add("BiasGrad", OpKind::kBiasGrad, {{"bias", d_bias}}, bias_grad_shapes);
  ops.push_back(forward);
  ops.insert(ops.end(), gradient_ops.begin(), gradient_ops.end());
}

// `text_mask` takes the place of `key_mask` where each query chooses as if what it hides were not
// there: the first block with a real key then comes first, and not block 0.
Op top_blocks_op(const char* name, const Arrangement& at) {
  std::vector<Operand> inputs{Operand("q", "T", (at.queries + " heads d").c_str()).with_strides(),
                              Operand("k", "T", (at.keys + " kv_heads d").c_str()).with_strides()};
  const std::string ids = inputs[0].axes[0] + " block_rows block_heads count";
  inputs.insert(inputs.end(), at.required.begin(), at.required.end());
  for (const Operand& input :
       {option("key_mask", DType::kBool, at.keys),
        option("q_offset", DType::kInt64, at.sequences + "?"),
        option("k_offset", DType::kInt64, at.sequences + "?"),
        option("text_mask", DType::kBool, at.keys), option("q_segments", DType::kInt64, at.queries),
        option("k_segments", DType::kInt64, at.keys)}) {
    if (!has(at.without, input.name)) inputs.push_back(input);
  }
  return {OpKind::kTopBlocks,
          name,
          inputs,
          {{"blocks", DType::kUInt32, ids.c_str()}},
          {{"version", AttributeKind::kInt},
           {"block_size", AttributeKind::kInt},
           {"causal", AttributeKind::kInt},
           {"per_query", AttributeKind::kInt},
           {"per_key_head", AttributeKind::kInt},
           {"count", AttributeKind::kInt}},
          top_blocks_shapes};
}

}  // namespace

std::vector<Op> attention_ops() {
  const Sparsity layout{{{"rows", DType::kUInt32, "heads? _ _"},
                         {"row_groups", DType::kUInt32, "heads? _ _"},
                         {"column_groups", DType::kUInt32, "heads? _ _"}},
                        {},
                        {{"q_len", AttributeKind::kInt}, {"k_len", AttributeKind::kInt}}};
  const Sparsity selection{{{"blocks", DType::kUInt32, "batch? block_rows block_heads? count"}},
                           {"mask_bits", "q_order", "k_order"},
                           {{"causal", AttributeKind::kInt}, {"per_query", AttributeKind::kInt}}};
  const Sparsity dense{{}, selection.without, {{"causal", AttributeKind::kInt}}};
  Sparsity packed_selection = selection;
  packed_selection.required = {{"blocks", DType::kUInt32, "pack block_rows block_heads? count"}};

  const Arrangement in_samples{
      "batch q_len", "batch k_len", "batch", "batch? heads? q_len? k_len", {}, {}};
  // Its one sample is not a batch that a binding could cut, or fold another axis into.
  const Arrangement packed{
      "pack q_len",
      "pack k_len",
      "sequences",
      "pack heads? q_len? k_len",
      {{"q_bounds", DType::kInt64, "bounds"}, {"k_bounds", DType::kInt64, "bounds"}},
      {"batch_indices", "k_offset", "q_order", "k_order"}};
  const Arrangement paged{
      "batch q_len",
      "pages page_size",
      "batch",
      "",
      {{"page_table", DType::kInt64, "batch table_len"}, {"k_lengths", DType::kInt64, "batch"}},
      {"q_segments", "k_segments", "k_offset", "bias", "mask", "q_order", "k_order"}};

  std::vector<Op> ops;
  add_with_gradients(forward_op("BlocksparseAttention", in_samples, layout), ops);
  add_with_gradients(forward_op("BlocksparsePackedAttention", packed, layout), ops);
  ops.push_back(forward_op("BlocksparsePagedAttention", paged, layout));
  add_with_gradients(forward_op("BlocksparseSelectedAttention", in_samples, selection), ops);
  ops.push_back(forward_op("BlocksparseSelectedPagedAttention", paged, selection));
  ops.push_back(top_blocks_op("BlocksparseTopBlocks", in_samples));
  add_with_gradients(forward_op("BlocksparseSelectedPackedAttention", packed, packed_selection),
                     ops);
  ops.push_back(top_blocks_op("BlocksparsePackedTopBlocks", packed));
  add_with_gradients(forward_op("BlocksparseDenseAttention", in_samples, dense), ops);
  add_with_gradients(forward_op("BlocksparseDensePackedAttention", packed, dense), ops);
  ops.push_back(forward_op("BlocksparseDensePagedAttention", paged, dense));
  return ops;
}

}  // namespace blocksparse
