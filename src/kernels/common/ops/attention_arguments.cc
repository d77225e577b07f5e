#include "kernels/common/ops/attention_arguments.h"

#include <algorithm>
#include <cmath>

#include "kernels/common/ops/bias_arguments.h"
#include "kernels/common/ops/layout_arguments.h"
#include "kernels/common/ops/sparsity_arguments.h"

namespace blocksparse {
namespace {

constexpr int64_t kAny = kUnknown;

bool has_layout(const Call& call) { return call.has("rows"); }

// `pattern.layout(256, 32)` sets k_len, though the 32 is often meant as the block size.
const char* block_size_advice(const Attention& op) {
  const int keys = op.keys.length;
  const bool is_block_size = keys == 8 || keys == 16 || keys == 32 || keys == 64;
  if (!is_block_size || keys == op.queries.length) return "";
  return "; the second argument of pattern.layout is k_len, so pass a block size as block_size=";
}

// The checks that depend on where the sequences lie. Returns their number.
int64_t check_samples(const Call& call, const Attention& op, const Shape& q, const Shape& k) {
  if (call.has("k_offset")) {
    require(call.has("q_offset"), "k_offset needs q_offset: the position of the first query");
    return k[0];
  }
  if (!has_layout(call)) {
    require(call.has("q_offset") || !call.flag("causal") || may_be(q[1], k[1], k[1]),
            "q_offset is required for ", q[1], " queries and ", k[1],
            " keys under a causal rule: give the position of the first query, even if it is 0");
    return k[0];
  }
  require(k[1] <= op.keys.length, "k may be at most as long as the layout's ", op.keys.length,
          " keys, got ", k[1], block_size_advice(op));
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
  const Shape pages = require_shape(call, "page_table", {q[0], kAny}, "[batch, pages of a sample]");
  return require_shape(call, "k_lengths", {pages[0]}, "[batch]")[0];
}

void check_rates(const Call& call) {
  const float softcap = call.real("softcap"), dropout = call.real("dropout");
  require(softcap == 0 || (softcap > 0 && std::isnormal(softcap)),
          "softcap must be positive and finite, got ", softcap);
  require(0 <= dropout && dropout < 1, "dropout must be at least 0 and below 1, got ", dropout);
  require(dropout == 0 || call.has("seed"), "dropout needs a seed, which you change at each step");
  require(dropout == 0 || !call.has("tolerance"), "tolerance cannot be combined with dropout");
}

void check_options(const Call& call, const Shape& q, const Shape& k, int64_t sequences) {
  require(call.has("q_segments") == call.has("k_segments"),
          "q_segments and k_segments go together");
  const auto check = [&](const char* input, std::initializer_list<int64_t> expected,
                         const char* meaning) {
    if (call.has(input)) require_shape(call, input, expected, meaning);
  };
  check("key_mask", {k[0], k[1]}, call.has("page_table") ? "[pages, page_size]" : "[batch, k_len]");
  check("text_mask", {k[0], k[1]}, "[batch, k_len]");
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
    return PerSequence{call.data<int64_t>(input), call.number_or<int64_t>(input, 0),
                       call.has(input), call.has(input) && call.input(input).shape[0] != 1};
  };
  op.q_side = {op.q.axis.length, op.queries.length, per_sequence("q_offset"),
               call.data<int64_t>("q_bounds"), nullptr};
  op.k_side = {op.k.axis.length, op.keys.length, per_sequence("k_offset"),
               call.data<int64_t>("k_bounds"), call.data<int64_t>("k_lengths")};
  op.rows_are_positions = !call.has("q_offset") && !call.has("q_bounds");  // the others need these
  if (!call.has("page_table")) return;
  op.pages = {call.data<int64_t>("page_table"), call.input("page_table").shape[1], k[0],
              op.k.axis.length};
  const int64_t in_pages = std::min(op.pages.per_sample, kMaxLength) * op.pages.size;
  op.k_side.limit = std::min<int64_t>(op.keys.length, in_pages);
}

// The tensors, and where the sequences lie in them. While tracing, any dimension may be kUnknown.
// An op that takes no values gives its keys for `values`.
Attention sequences_of(const Call& call, const char* values) {
  Attention op{};
  const int size = block_size_of(call);
  const Axis longest{kMaxLength, size, static_cast<int>(kMaxLength / size)};
  op.queries = has_layout(call) ? axis_of(call, "q_len") : longest;
  op.keys = has_layout(call) ? axis_of(call, "k_len") : longest;

  Shape q = call.input("q").shape;
  const bool is_paged = call.has("page_table"), is_packed = call.has("q_bounds");
  Shape k = require_shape(call, "k", {is_paged ? kAny : q[0], kAny, kAny, q[3]},
                          "[batch, k_len, kv_heads, d]");
  const Shape v =
      require_shape(call, values, {k[0], k[1], k[2], kAny}, "[batch, k_len, kv_heads, dv]");
  k = {v[0], v[1], v[2], k[3]};
  if (q[2] == 0 || k[2] == 0 || k[3] == 0 || v[3] == 0) {
    fail(ErrorCode::kBadValue, "heads and head sizes must be positive, got q ", to_string(q),
         " and v ", to_string(v));
  }
  require(q[2] <= INT32_MAX, "q may have at most ", INT32_MAX, " heads, got ", q[2]);
  require(q[2] == kUnknown || k[2] == kUnknown || q[2] % k[2] == 0,
          "the heads of k must divide the ", q[2], " of q, got ", k[2],
          "; tensors are [batch, length, heads, size]");
  require(is_packed || call.has("k_offset") || !has_layout(call) || q[1] <= op.queries.length,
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
  op.v = dense(values, v);
  op.out = Dense::contiguous({}, op.q.axis, q[2], v[3]);
  op.key_mask = call.data<uint8_t>(call.has("text_mask") ? "text_mask" : "key_mask");
  op.q_segments = call.data<int64_t>("q_segments");
  op.k_segments = call.data<int64_t>("k_segments");
  place_sequences(call, k, op);
  return op;
}

// Checks all that the fused ops share.
Attention parameters_of(const Call& call) {
  Attention op = sequences_of(call, "v");
  (has_layout(call) ? read_layout : call.has("blocks") ? read_selection : select_all)(call, op);
  op.mask = mask_of(call, op);
  check_rates(call);
  op.default_scale = call.number_or<float>("scale", 1 / std::sqrt(static_cast<double>(op.k.size)));
  // Over a larger cap a score would be denormal, which processors may flush. This one changes no
  // score below 2^88.
  const float softcap = std::min(call.real("softcap"), 0x1p100f);
  op.scores = {softcap, softcap == 0 ? 0 : 1 / softcap, call.data<float>("alibi_slopes"),
               biases_of(call, op)};
  op.dropout_rate = call.real("dropout");
  op.given_scale = call.data<float>("scale");
  op.constant_tolerance = call.number_or<float>("tolerance", 0);
  op.given_tolerance = call.data<float>("tolerance");
  op.seed = call.data<int64_t>("seed");
  op.constant_seed = call.number_or<int64_t>("seed", 0);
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
  // They take it only so that no binding can drop it, and get exact attention's gradient.
  require(!call.has("tolerance"), "attention with a tolerance is forward only");
  const Attention op = parameters_of(call);
  for (const char* input : {"out", "d_out"}) {
    require_shape(call, input, shape_of(op, op.out), "[batch, q_len, heads, dv]");
  }
  for (const char* input : {"lse", "d_lse"}) {
    require_shape(call, input, lse_shape(op), "[batch, q_len, heads]");
  }
  return op;
}

Attention choosing_parameters_of(const Call& call) {
  Attention op = sequences_of(call, "k");
  read_wanted_selection(call, op);
  require(!call.has("text_mask") || (op.selection.is_per_query && !call.has("key_mask")),
          "text_mask needs per_query, and takes the place of key_mask");
  require(!call.has("q_segments") || op.selection.is_per_query,
          "segment_ids cannot be given with per_query=False, since a block of queries may lie in "
          "several documents");
  return op;
}

enum GradOutput { kDq, kDk, kDv, kDScale, kDRelativeBias, kDAlibiSlopes };

bool gives_relative_grads(const Call& call) { return call.op->outputs.size() > kDRelativeBias; }

}  // namespace

std::vector<Shape> attention_shapes(const Call& call) {
  const Attention op = parameters_of(call);
  return {shape_of(op, op.out), lse_shape(op)};
}

std::vector<Shape> attention_grad_shapes(const Call& call) {
  const Attention op = backward_parameters_of(call);
  std::vector<Shape> shapes{shape_of(op, op.q), shape_of(op, op.k), shape_of(op, op.v),
                            lse_shape(op)};
  if (!gives_relative_grads(call)) return shapes;
  const int64_t distances = call.has("relative_bias") ? call.input("relative_bias").shape[1] : 0;
  shapes.push_back({op.batch, op.q.heads, distances});
  shapes.push_back({op.batch, op.q.heads});
  return shapes;
}

std::vector<Shape> bias_grad_shapes(const Call& call) {
  backward_parameters_of(call);
  return {call.input("bias").shape};
}

std::vector<Shape> top_blocks_shapes(const Call& call) {
  const Selection wanted = choosing_parameters_of(call).selection;
  return {{wanted.samples, wanted.rows, wanted.heads, wanted.count}};
}

TopBlocks top_blocks_of(const Call& call) {
  // Without a causal rule, no block comes first.
  const bool has_documents = call.has("q_segments") || call.has("q_bounds") ||
                             (call.has("text_mask") && call.flag("causal"));
  return {choosing_parameters_of(call), static_cast<uint32_t*>(call.outputs[0].data),
          has_documents};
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
  return {
      op,
      in_memory(op.out, call.input("d_out")),
      in_memory(op.q, call.outputs[kDq]),
      in_memory(op.k, call.outputs[kDk]),
      in_memory(op.v, call.outputs[kDv]),
      call.data<float>("d_lse"),
      floats(kDScale),
      gives_relative_grads(call) && call.has("relative_bias") ? floats(kDRelativeBias) : nullptr,
      gives_relative_grads(call) ? floats(kDAlibiSlopes) : nullptr};
}

BiasGrad bias_grad_of(const Call& call) {
  const Attention op = attention_of(call);
  return {op, in_memory(op.out, call.input("d_out")), call.data<float>("d_lse"),
          dense_bias_in(call.outputs[0])};
}

}  // namespace blocksparse
