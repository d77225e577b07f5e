// The XLA FFI handlers, which serve every op. TensorFlow and JAX each compile them against its own
// XLA header, since a runtime refuses a handler that is newer than itself.
//
// A call has the op's own attributes, and `op`, `inputs` (their names, between spaces) and
// `allow_tf32`.
#pragma once

#include <sstream>

#include "kernels/common/core/error.h"
#include "kernels/cpu/run.h"
#include "ops/gpu/arena.h"
#include "ops/gpu/run.h"
#include "ops/xla/resources.h"

namespace blocksparse::ffi {

inline Tensor tensor_of(const void* argument) {
  const auto& buffer = *static_cast<const XLA_FFI_Buffer*>(argument);
  Shape shape(buffer.dims, buffer.dims + buffer.rank);
  const auto typed = [&](DType dtype) { return Tensor{dtype, shape, buffer.data}; };
  switch (buffer.dtype) {
    case XLA_FFI_DataType_F32:
      return typed(DType::kFloat32);
    case XLA_FFI_DataType_BF16:
      return typed(DType::kBFloat16);
    case XLA_FFI_DataType_F16:
      return typed(DType::kFloat16);
    case XLA_FFI_DataType_PRED:
      return typed(DType::kBool);
    case XLA_FFI_DataType_U8:
      return typed(DType::kUInt8);
    case XLA_FFI_DataType_U32:
      return typed(DType::kUInt32);
    case XLA_FFI_DataType_S64:
      return typed(DType::kInt64);
    case XLA_FFI_DataType_S32:  // JAX has no int64 by default, and sends each as its two halves
      require(!shape.empty() && shape.back() == 2, "int32 operands must come in pairs");
      shape.pop_back();
      return typed(DType::kInt64);
    default:
      fail(ErrorCode::kBadType, "no kernel takes XLA's type ", buffer.dtype);
  }
}

class Attributes {
 public:
  explicit Attributes(const XLA_FFI_Attrs& attributes) : attributes_(attributes) {}

  std::string text(std::string_view name) const {
    const auto* span = static_cast<const XLA_FFI_ByteSpan*>(find(name, XLA_FFI_AttrType_STRING));
    return {span->ptr, span->len};
  }
  int64_t integer(std::string_view name) const {
    return scalar<int64_t>(name, XLA_FFI_DataType_S64);
  }
  float real(std::string_view name) const { return scalar<float>(name, XLA_FFI_DataType_F32); }

 private:
  const void* find(std::string_view name, XLA_FFI_AttrType type) const {
    for (int64_t at = 0; at < attributes_.size; ++at) {
      const std::string_view own(attributes_.names[at]->ptr, attributes_.names[at]->len);
      if (own == name && attributes_.types[at] == type) return attributes_.attrs[at];
    }
    fail(ErrorCode::kBadValue, "the custom call lacks the attribute ", name);
  }

  template <class T>
  T scalar(std::string_view name, XLA_FFI_DataType dtype) const {
    const auto* found = static_cast<const XLA_FFI_Scalar*>(find(name, XLA_FFI_AttrType_SCALAR));
    require(found->dtype == dtype, "the attribute ", name, " has the wrong type");
    return *static_cast<const T*>(found->value);
  }

  const XLA_FFI_Attrs& attributes_;
};

// The op's outputs are the first results.
inline Call call_of(const XLA_FFI_CallFrame& frame, int64_t outputs) {
  const Attributes attributes(frame.attrs);
  Call call{&op_named(attributes.text("op")), {}, {}, {}, {}};
  for (const auto& [name, kind] : call.op->attributes) {
    if (kind == AttributeKind::kInt) call.attributes[name] = attributes.integer(name);
    if (kind == AttributeKind::kFloat) call.attributes[name] = attributes.real(name);
    if (kind == AttributeKind::kType) call.attributes[name] = dtype_named(attributes.text(name));
  }
  std::istringstream names(attributes.text("inputs"));
  std::string name;
  for (int64_t at = 0; at < frame.args.size && names >> name; ++at)
    call.inputs[name] = tensor_of(frame.args.args[at]);
  for (int64_t at = 0; at < outputs; ++at) call.outputs.push_back(tensor_of(frame.rets.rets[at]));
  check_complete(call);
  return call;
}

inline XLA_FFI_Error* error_for(const XLA_FFI_CallFrame& frame, XLA_FFI_Error_Code code,
                                const char* message) {
  XLA_FFI_Error_Create_Args arguments{XLA_FFI_Error_Create_Args_STRUCT_SIZE, nullptr, message,
                                      code};
  return frame.api->XLA_FFI_Error_Create(&arguments);
}

inline bool allows_tf32(const XLA_FFI_CallFrame& frame) {
  return Attributes(frame.attrs).integer("allow_tf32") != 0;
}

struct OnCpu {
  static constexpr XLA_FFI_Handler_Traits kTraits = 0;

  static void run(const XLA_FFI_CallFrame& frame) {
    PoolExecutor executor(frame);
    cpu::run(call_of(frame, frame.rets.size), cpu::default_instruction_set(), executor);
  }
};

// It stays out of CUDA graphs, in which it could neither wait for a copy nor keep its workspace.
struct OnGpu {
  static constexpr XLA_FFI_Handler_Traits kTraits = 0;

  static void run(const XLA_FFI_CallFrame& frame) {
    DeviceMemory workspace(frame);
    gpu::run(call_of(frame, frame.rets.size),
             {stream_of(frame), allows_tf32(frame),
              [&](int64_t bytes) { return workspace.allocate(bytes); }});
  }
};

// For a call that `gpu::workspace_in_a_graph` has passed. Its workspace is one more result, whose
// address XLA keeps up to date in the graph. Allocating within the graph would not do: XLA clones
// what it has captured, and CUDA clones no graph that allocates.
struct InGraph {
  static constexpr XLA_FFI_Handler_Traits kTraits =
      XLA_FFI_HANDLER_TRAITS_COMMAND_BUFFER_COMPATIBLE;

  static void run(const XLA_FFI_CallFrame& frame) {
    const Call call = call_of(frame, frame.rets.size - 1);
    const Tensor buffer = tensor_of(frame.rets.rets[call.outputs.size()]);
    gpu::Arena workspace(reinterpret_cast<uintptr_t>(buffer.data), buffer.size());
    cuda::run(call, {stream_of(frame), allows_tf32(frame),
                     [&](int64_t bytes) { return workspace.allocate(bytes); }});
  }
};

template <class Handler>
XLA_FFI_Error* handle(XLA_FFI_CallFrame* frame) {
  if (frame->extension_start && frame->extension_start->type == XLA_FFI_Extension_Metadata) {
    XLA_FFI_Metadata& metadata =
        *reinterpret_cast<XLA_FFI_Metadata_Extension*>(frame->extension_start)->metadata;
    metadata.api_version = {XLA_FFI_Api_Version_STRUCT_SIZE, nullptr, XLA_FFI_API_MAJOR,
                            XLA_FFI_API_MINOR};
    metadata.traits = Handler::kTraits;
    return nullptr;
  }
  try {
    Handler::run(*frame);
    return nullptr;
  } catch (const Error& error) {
    return error_for(*frame,
                     error.code() == ErrorCode::kOutOfMemory ? XLA_FFI_Error_Code_RESOURCE_EXHAUSTED
                     : error.code() == ErrorCode::kUnsupported
                         ? XLA_FFI_Error_Code_FAILED_PRECONDITION
                         : XLA_FFI_Error_Code_INVALID_ARGUMENT,
                     error.what());
  } catch (const std::bad_alloc&) {
    return error_for(*frame, XLA_FFI_Error_Code_RESOURCE_EXHAUSTED,
                     "out of memory in a blocksparse op");
  } catch (const std::exception& error) {
    return error_for(*frame, XLA_FFI_Error_Code_INTERNAL, error.what());
  }
}

}  // namespace blocksparse::ffi
