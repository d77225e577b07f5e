#include "kernels/common/ops/chain.h"

#include <algorithm>

#include "kernels/common/ops/layout_arguments.h"

namespace blocksparse {
namespace {

constexpr int64_t kMaxHeads = (int64_t{1} << 31) - 1;

// While tracing, `lut_heads` and `blocks` may be kUnknown.
Layout layout_of(const Call& call) {
  const Shape nt = require_shape(call, "nt_lut", {kUnknown, kUnknown, 2}, "[lut_heads, blocks, 2]");
  const Layout layout{block_size_of(call),
                      bounded_attribute(call, "heads", kMaxHeads),
                      nt[0],
                      nt[1],
                      axis_of(call, "q_len"),
                      axis_of(call, "k_len"),
                      call.data<uint32_t>("nt_lut"),
                      call.data<uint32_t>("nn_lut"),
                      call.data<uint32_t>("tn_lut")};
  require(layout.lut_heads == kUnknown || layout.lut_heads == 1 || layout.lut_heads == layout.heads,
          "nt_lut must have 1 or ", layout.heads, " heads, got ", layout.lut_heads);
  require(layout.blocks <= kMaxBlocks, "nt_lut may have at most ", kMaxBlocks, " blocks, got ",
          layout.blocks);
  const auto line_table = [&](const Axis& lines) {
    return Shape{nt[0], nt[1] == kUnknown ? kUnknown : lines.blocks + nt[1], 2};
  };
  require_shape(call, "nn_lut", line_table(layout.queries), "[lut_heads, q_blocks + blocks, 2]");
  require_shape(call, "tn_lut", line_table(layout.keys), "[lut_heads, k_blocks + blocks, 2]");
  return layout;
}

Shape packed_shape(const Layout& layout, int64_t batch) {
  return {batch, layout.heads, layout.blocks, layout.block_size, layout.block_size};
}

Shape require_packed(const Call& call, const char* input, const Layout& layout, int64_t batch) {
  return require_shape(call, input, packed_shape(layout, batch),
                       "[batch, heads, blocks, block_size, block_size]");
}

Shape require_dense(const Call& call, const std::string& input, const Layout& layout,
                    const Shape& expected) {
  const Shape shape = require_shape(call, input, expected, "[batch, length, heads * size]");
  require(shape[2] == kUnknown || (shape[2] > 0 && shape[2] % layout.heads == 0),
          "the last dimension of ", call.label(input), " must be a positive multiple of the ",
          layout.heads, " heads, got ", shape[2]);
  return shape;
}

std::vector<Shape> sampled_product_shapes(const Call& call) {
  const Layout layout = layout_of(call);
  const Shape a = require_dense(call, "a", layout, {kUnknown, layout.queries.length, kUnknown});
  const Shape b = require_dense(call, "b", layout, {a[0], layout.keys.length, a[2]});
  return {packed_shape(layout, b[0])};
}

std::vector<Shape> sparse_product_shapes(const Call& call) {
  const Layout layout = layout_of(call);
  const bool transposed = call.op->kind == OpKind::kTN;
  const Axis& summed = transposed ? layout.queries : layout.keys;
  const Axis& kept = transposed ? layout.keys : layout.queries;
  const Shape a = require_packed(call, "a", layout, kUnknown);
  const Shape b = require_dense(call, "b", layout, {a[0], summed.length, kUnknown});
  return {{b[0], kept.length, b[2]}};
}

std::vector<Shape> softmax_shapes(const Call& call) {
  const Layout layout = layout_of(call);
  const Shape x = require_packed(call, "x", layout, kUnknown);
  require(call.has("mask_ids") == call.has("mask_bits"), "mask_ids and mask_bits go together");
  if (call.has("mask_ids")) {
    require_shape(call, "mask_ids", {layout.lut_heads, layout.blocks}, "[lut_heads, blocks]");
    mask_bits_of(call);
  }
  if (call.has("key_mask")) {
    require_shape(call, "key_mask", {x[0], layout.keys.length}, "[batch, k_len]");
  }
  return {x};
}

std::vector<Shape> softmax_grad_shapes(const Call& call) {
  const Layout layout = layout_of(call);
  return {require_packed(call, "y", layout, require_packed(call, "dy", layout, kUnknown)[0])};
}

// Adds what all the ops share. Each takes all three tables, since its gradient needs the others.
Op with_layout(Op op) {
  const auto optional = std::find_if(op.inputs.begin(), op.inputs.end(),
                                     [](const Operand& input) { return input.optional; });
  op.inputs.insert(optional, {{"nt_lut", DType::kUInt32, 3},
                              {"nn_lut", DType::kUInt32, 3},
                              {"tn_lut", DType::kUInt32, 3}});
  for (const char* name : {"version", "block_size", "heads", "q_len", "k_len"}) {
    op.attributes.push_back({name, AttributeKind::kInt});
  }
  return op;
}

Dense dense_of(const Tensor& tensor, const Layout& layout, const Axis& axis) {
  return Dense::contiguous(tensor.elements(), axis, layout.heads, tensor.shape[2] / layout.heads);
}

}  // namespace

std::vector<Op> chain_ops() {
  const Attribute dtype{"dtype", AttributeKind::kType};
  const Operand scale{"scale", DType::kFloat32, 0};
  const auto sparse_product = [](OpKind kind, const char* name) {
    return with_layout(
        {kind, name, {{"a", "A", 5}, {"b", "T", 3}}, {{"c", "T", 3}}, {}, sparse_product_shapes});
  };
  return {
      with_layout({OpKind::kNT,
                   "BlocksparseNT",
                   {{"a", "T", 3}, {"b", "T", 3}},
                   {{"c", "dtype", 5}},
                   {dtype},
                   sampled_product_shapes}),
      sparse_product(OpKind::kNN, "BlocksparseNN"),
      sparse_product(OpKind::kTN, "BlocksparseTN"),
      with_layout({OpKind::kSoftmax,
                   "BlocksparseSoftmax",
                   {{"x", "T", 5},
                    scale,
                    {"mask_ids", DType::kUInt32, 2, true},
                    {"mask_bits", DType::kUInt8, 3, true},
                    {"key_mask", DType::kBool, 2, true},
                    {"autoregress_at_key", DType::kInt64, 0, true}},
                   {{"y", "dtype", 5}},
                   {dtype},
                   softmax_shapes,
                   "x"}),
      with_layout({OpKind::kSoftmaxGrad,
                   "BlocksparseSoftmaxGrad",
                   {{"dy", "T", 5}, {"y", "T", 5}, scale},
                   {{"dx", "dtype", 5}},
                   {dtype},
                   softmax_grad_shapes,
                   "dy"}),
  };
}

SampledProduct sampled_product_of(const Call& call) {
  const Layout layout = layout_of(call);
  const Tensor& c = call.outputs[0];
  return {layout, c.shape[0], dense_of(call.input("a"), layout, layout.queries),
          dense_of(call.input("b"), layout, layout.keys), c.elements()};
}

SparseProduct sparse_product_of(const Call& call) {
  const Layout layout = layout_of(call);
  const Tensor& c = call.outputs[0];
  const bool transposed = call.op->kind == OpKind::kTN;
  return {layout,
          c.shape[0],
          transposed,
          call.input("a").elements(),
          dense_of(call.input("b"), layout, transposed ? layout.queries : layout.keys),
          dense_of(c, layout, transposed ? layout.keys : layout.queries)};
}

Softmax softmax_of(const Call& call) {
  const Tensor& y = call.outputs[0];
  const Masks masks{call.data<uint32_t>("mask_ids"), mask_bits_of(call),
                    call.data<uint8_t>("key_mask"), call.data<int64_t>("autoregress_at_key")};
  return {layout_of(call), y.shape[0], call.data<float>("scale"), masks, call.input("x").elements(),
          y.elements()};
}

SoftmaxGrad softmax_grad_of(const Call& call) {
  const Tensor& dx = call.outputs[0];
  return {layout_of(call),
          dx.shape[0],
          call.data<float>("scale"),
          call.input("dy").elements(),
          call.input("y").elements(),
          dx.elements()};
}

}  // namespace blocksparse
