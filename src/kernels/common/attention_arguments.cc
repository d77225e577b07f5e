#include "kernels/common/attention_arguments.h"

#include <algorithm>
#include <cmath>
#include <functional>
#include <numeric>

#include "kernels/common/layout_arguments.h"

namespace blocksparse {
namespace {

constexpr int64_t kAny = kUnknown;

bool may_be(int64_t size, int64_t a, int64_t b) {
  return size == kUnknown || b == kUnknown || size == a || size == b;
}

GroupTable table_of(const Call& call, const char* name, const Axis& lines, int members,
                    int64_t heads) {
  const Shape shape =
      require_shape(call, name, {kAny, kAny, 2 + members}, "[heads, records, 2 + members]");
  const int groups = ceil_div(lines.blocks, members);
  require(may_be(shape[0], 1, heads), "layout must have 1 head or the ", heads, " of q, got ",
          shape[0]);
  require(shape[1] == kUnknown || (groups <= shape[1] && shape[1] - groups <= kMaxBlocks), name,
          " must have ", groups, " records and at most ", kMaxBlocks, " more, got ", shape[1]);
  return {call.data<uint32_t>(name), shape[0], shape[1], groups, members};
}

// The checks that depend on where the sequences lie. Returns their number.
int64_t check_samples(const Call& call, const Attention& op, const Shape& q, const Shape& k) {
  if (call.has("k_offset")) {
    require(call.has("q_offset"), "k_offset needs q_offset: the position of the first query");
    return k[0];
  }
  require(k[1] <= op.keys.length, "k may be at most as long as the layout's ", op.keys.length,
          " keys, got ", k[1]);
  require(call.has("q_offset") || op.queries.length != op.keys.length || may_be(q[1], k[1], k[1]),
          "q_offset is required for ", q[1], " queries and ", k[1],
          " keys under a square layout: give the position of the first query, even if it is 0");
  return k[0];
}

int64_t check_packed(const Call& call, const Shape& k) {
  require(may_be(k[0], 1, 1), "cu_seqlens needs a batch of 1, with the sequences end to end, got ",
          k[0]);
  const int64_t bounds =
      require_shape(call, "k_bounds", call.input("q_bounds").shape, "[sequences + 1]")[0];
  require(bounds != 0, "cu_seqlens must start with 0, but it is empty");
  require(bounds <= kMaxLength + 1, "cu_seqlens may hold at most ", kMaxLength, " sequences");
  return bounds == kUnknown ? kUnknown : bounds - 1;
}

int64_t check_paged(const Call& call, const Attention& op, const Shape& q, const Shape& k) {
  require(call.has("q_offset"), "page_table needs q_offset: the position of the first query");
  require(k[1] == kUnknown || (k[1] > 0 && k[1] % op.block_size() == 0),
          "with page_table, k is [pages, page_size, kv_heads, d], and page_size must be a multiple "
          "of the block size ",
          op.block_size(), ", got ", k[1]);
  require(k[0] <= INT32_MAX, "k may have at most ", INT32_MAX, " pages, got ", k[0]);
  const Shape table = require_shape(call, "page_table", {q[0], kAny}, "[batch, pages of a sample]");
  return require_shape(call, "k_lengths", {table[0]}, "[batch]")[0];
}

void check_options(const Call& call, const Shape& q, const Shape& k, int64_t sequences) {
  const float softcap = call.real("softcap"), dropout = call.real("dropout");
  require(softcap == 0 || (softcap > 0 && std::isnormal(softcap)),
          "softcap must be positive and finite, got ", softcap);
  require(0 <= dropout && dropout < 1, "dropout must be at least 0 and below 1, got ", dropout);
  require(dropout == 0 || call.has("seed"), "dropout needs a seed, which you change at each step");
  require(call.has("q_segments") == call.has("k_segments"),
          "q_segments and k_segments go together");
  const auto check = [&](const char* input, std::initializer_list<int64_t> expected,
                         const char* meaning) {
    if (call.has(input)) require_shape(call, input, expected, meaning);
  };
  check("key_mask", {k[0], k[1]}, call.has("page_table") ? "[pages, page_size]" : "[batch, k_len]");
  check("q_segments", {q[0], q[1]}, "[batch, q_len]");
  check("k_segments", {k[0], k[1]}, "[batch, k_len]");
  check("batch_indices", {q[0]}, "[batch]");
  check("heads_indices", {q[2]}, "[heads]");
  check("alibi_slopes", {q[2]}, "[heads]");
  for (const auto& [input, most] :
       {std::pair{"q_offset", sequences}, {"k_offset", sequences}, {"seed", 2}}) {
    const int64_t count = call.has(input) ? call.input(input).shape[0] : 1;
    require(may_be(count, 1, most), input, " must be a scalar or have shape [", most, "], got [",
            count, "]");
  }
}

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

// The bias, or its gradient.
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

DenseBias dense_bias_of(const Call& call, const Shape& q, const Shape& k) {
  if (!call.has("bias")) return {};
  const Tensor& bias = call.input("bias");
  const DType of_q = call.input("q").dtype;
  if (bias.dtype != DType::kFloat32 && bias.dtype != of_q) {
    fail(ErrorCode::kBadType, "bias must be float32 or, like q, ", dtype_name(of_q), ", got ",
         dtype_name(bias.dtype));
  }
  const Shape& shape = bias.shape;
  if (!(may_be(shape[0], 1, q[0]) && may_be(shape[1], 1, q[2]) && may_be(shape[2], 1, q[1]) &&
        may_be(shape[3], k[1], k[1]))) {
    fail(ErrorCode::kBadValue,
         "bias must have shape [batch or 1, heads or 1, q_len or 1, k_len] = ",
         to_string({q[0], q[2], q[1], k[1]}), ", got ", to_string(shape));
  }
  return dense_bias_in(bias);
}

// Makes `axis`, which is of the tokens, that of the slots.
Order order_of(const Call& call, const char* input, Axis& axis) {
  const Order order{call.data<uint32_t>(input), axis.length};
  const int64_t given = call.input(input).shape[0];
  const int64_t slots = given == kUnknown ? round_up(axis.length, axis.block_size) : given;
  require(axis.length <= slots && slots <= kMaxLength && slots % axis.block_size == 0, input,
          " must have from ", axis.length, " to ", kMaxLength, " slots, in whole blocks, got ",
          slots);
  axis.length = slots;
  axis.blocks = slots / axis.block_size;
  return order;
}

void reorder(const Call& call, Attention& op) {
  if (!call.has("q_order") && !call.has("k_order")) return;
  require(call.has("q_order") && call.has("k_order"), "q_order and k_order go together");
  require(!call.has("q_offset"), "q_order cannot be given with q_offset");
  op.q_order = order_of(call, "q_order", op.queries);
  op.k_order = order_of(call, "k_order", op.keys);
}

// With the strides of `tensor`, which has the same shape.
Dense in_memory(const Dense& like, const Tensor& tensor) {
  Dense dense = like.in(tensor.elements());
  if (tensor.strides.empty()) return dense;
  // An axis of size 1 may have any stride, which must not look like a misalignment.
  const auto bytes = [&](int axis) {
    return tensor.shape[axis] > 1 ? tensor.strides[axis] * size_of(tensor.dtype) : 0;
  };
  dense.sample_bytes = bytes(0);
  dense.row_bytes = bytes(1);
  dense.head_bytes = bytes(2);
  return dense;
}

void place_sequences(const Call& call, const Shape& k, Attention& op) {
  const auto per_sequence = [&](const char* input) {
    return PerSequence{call.data<int64_t>(input),
                       call.has(input) && call.input(input).shape[0] != 1};
  };
  op.q_side = {op.q.axis.length, op.queries.length, per_sequence("q_offset"),
               call.data<int64_t>("q_bounds"), nullptr};
  op.k_side = {op.k.axis.length, op.keys.length, per_sequence("k_offset"),
               call.data<int64_t>("k_bounds"), call.data<int64_t>("k_lengths")};
  op.rows_are_positions = !call.has("q_offset") && !call.has("q_bounds");  // the others need these
  if (!call.has("page_table")) return;
  op.pages = {call.data<int64_t>("page_table"), call.input("page_table").shape[1], k[0],
              op.k.axis.length};
  const int64_t in_table = std::min(op.pages.per_sample, kMaxLength) * op.pages.size;
  op.k_side.limit = std::min<int64_t>(op.keys.length, in_table);
}

// Checks all that the ops share. While tracing, any dimension may be kUnknown.
Attention parameters_of(const Call& call) {
  Attention op{};
  op.queries = axis_of(call, "q_len");
  op.keys = axis_of(call, "k_len");
  const int size = op.block_size();

  Shape q = call.input("q").shape;
  const bool is_paged = call.has("page_table"), is_packed = call.has("q_bounds");
  Shape k = require_shape(call, "k", {is_paged ? kAny : q[0], kAny, kAny, q[3]},
                          "[batch, k_len, kv_heads, d]");
  const Shape v =
      require_shape(call, "v", {k[0], k[1], k[2], kAny}, "[batch, k_len, kv_heads, dv]");
  k = {v[0], v[1], v[2], k[3]};
  if (q[2] == 0 || k[2] == 0 || k[3] == 0 || v[3] == 0) {
    fail(ErrorCode::kBadValue, "heads and head sizes must be positive, got q ", to_string(q),
         " and v ", to_string(v));
  }
  require(q[2] == kUnknown || k[2] == kUnknown || q[2] % k[2] == 0,
          "the heads of k must divide the ", q[2], " of q, got ", k[2],
          "; tensors are [batch, length, heads, size]");
  require(is_packed || call.has("k_offset") || q[1] <= op.queries.length,
          "q may be at most as long as the layout's ", op.queries.length, " queries, got ", q[1]);
  op.sequences = is_paged    ? check_paged(call, op, q, k)
                 : is_packed ? check_packed(call, k)
                             : check_samples(call, op, q, k);
  require(std::max(q[1], k[1]) <= kMaxLength, "q and k may have at most ", kMaxLength,
          " rows, got ", q[1], " and ", k[1]);
  op.batch = q[0] = is_paged ? op.sequences : k[0];
  check_options(call, q, k, op.sequences);

  const auto dense = [&](const char* input, const Shape& shape) {
    const Axis axis{static_cast<int>(shape[1]), size, static_cast<int>(ceil_div(shape[1], size))};
    return in_memory(Dense::contiguous({}, axis, shape[2], shape[3]), call.input(input));
  };
  op.heads_per_key_head = q[2] / k[2];
  op.q = dense("q", {q[0], q[1], q[2], k[3]});
  op.k = dense("k", k);
  op.v = dense("v", v);
  op.out = Dense::contiguous({}, op.q.axis, q[2], v[3]);
  reorder(call, op);
  op.rows = table_of(call, "rows", op.queries, 1, q[2]);
  op.row_groups = table_of(call, "row_groups", op.queries, kGroupPositions / size, q[2]);
  op.column_groups = table_of(call, "column_groups", op.keys, kGroupPositions / size, q[2]);
  op.masks = mask_bits_of(call);
  place_sequences(call, k, op);

  op.default_scale = 1 / std::sqrt(static_cast<double>(k[3]));
  // Over a larger cap a score would be denormal, which processors may flush. This one changes no
  // score below 2^88.
  const float softcap = std::min(call.real("softcap"), 0x1p100f);
  op.scores = {softcap,
               softcap == 0 ? 0 : 1 / softcap,
               call.data<float>("alibi_slopes"),
               {relative_bias_of(call, q[2]), dense_bias_of(call, q, k)}};
  op.dropout_rate = call.real("dropout");
  op.given_scale = call.data<float>("scale");
  op.key_mask = call.data<uint8_t>("key_mask");
  op.q_segments = call.data<int64_t>("q_segments");
  op.k_segments = call.data<int64_t>("k_segments");
  op.seed = call.data<int64_t>("seed");
  op.batch_indices = call.data<int64_t>("batch_indices");
  op.heads_indices = call.data<int64_t>("heads_indices");
  op.seed_count = call.has("seed") ? call.input("seed").shape[0] : 0;
  return op;
}

Shape shape_of(const Attention& op, const Dense& dense) {
  return {op.batch, dense.axis.length, dense.heads, dense.size};
}

Shape lse_shape(const Attention& op) { return {op.batch, op.q.axis.length, op.q.heads}; }

// Also checks what every gradient op takes.
Attention backward_parameters_of(const Call& call) {
  const Attention op = parameters_of(call);
  for (const char* input : {"out", "d_out"}) {
    require_shape(call, input, shape_of(op, op.out), "[batch, q_len, heads, dv]");
  }
  for (const char* input : {"lse", "d_lse"}) {
    require_shape(call, input, lse_shape(op), "[batch, q_len, heads]");
  }
  return op;
}

enum GradOutput { kDq, kDk, kDv, kDScale, kDRelativeBias, kDAlibiSlopes };

bool gives_tables(const Call& call) { return call.op->outputs.size() > kDRelativeBias; }

}  // namespace

std::vector<Shape> attention_shapes(const Call& call) {
  const Attention op = parameters_of(call);
  return {shape_of(op, op.out), lse_shape(op)};
}

std::vector<Shape> attention_grad_shapes(const Call& call) {
  const Attention op = backward_parameters_of(call);
  std::vector<Shape> shapes{shape_of(op, op.q), shape_of(op, op.k), shape_of(op, op.v),
                            lse_shape(op)};
  if (!gives_tables(call)) return shapes;
  const int64_t distances = call.has("relative_bias") ? call.input("relative_bias").shape[1] : 0;
  shapes.push_back({op.batch, op.q.heads, distances});
  shapes.push_back({op.batch, op.q.heads});
  return shapes;
}

std::vector<Shape> bias_grad_shapes(const Call& call) {
  backward_parameters_of(call);
  return {call.input("bias").shape};
}

Attention attention_of(const Call& call) {
  Attention op = parameters_of(call);
  const bool forward = call.op->kind == OpKind::kAttention;
  op.out = in_memory(op.out, forward ? call.outputs[0] : call.input("out"));
  op.lse = static_cast<float*>((forward ? call.outputs[1] : call.input("lse")).data);
  return op;
}

AttentionGrad attention_grad_of(const Call& call) {
  const Attention op = attention_of(call);
  const auto floats = [&](GradOutput at) { return static_cast<float*>(call.outputs[at].data); };
  return {op,
          in_memory(op.out, call.input("d_out")),
          in_memory(op.q, call.outputs[kDq]),
          in_memory(op.k, call.outputs[kDk]),
          in_memory(op.v, call.outputs[kDv]),
          call.data<float>("d_lse"),
          floats(kDScale),
          gives_tables(call) && call.has("relative_bias") ? floats(kDRelativeBias) : nullptr,
          gives_tables(call) ? floats(kDAlibiSlopes) : nullptr};
}

BiasGrad bias_grad_of(const Call& call) {
  const Attention op = attention_of(call);
  return {op, in_memory(op.out, call.input("d_out")), call.data<float>("d_lse"),
          dense_bias_in(call.outputs[0])};
}

}  // namespace blocksparse
