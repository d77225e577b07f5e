// The handlers, by names that JAX can be given. Compiled on first use, against JAX's XLA header.
#include "ops/gpu/rehearsal.h"
#include "ops/xla/handler.h"

namespace blocksparse::ffi {
namespace {

// From words: the op, the values of its attributes, and each input's name, type, rank and sizes.
Call call_in(const char* description) {
  std::istringstream words(description);
  const auto next = [&](auto value) {
    words >> value;
    return value;
  };
  Call call{&op_named(next(std::string())), {}, {}, {}, {}};
  for (const auto& [name, kind] : call.op->attributes) {
    if (kind == AttributeKind::kInt) call.attributes[name] = next(int64_t{});
    if (kind == AttributeKind::kFloat) call.attributes[name] = next(float{});
  }
  for (std::string name; words >> name;) {
    Tensor& input = call.inputs[name] = {dtype_named(next(std::string())), Shape(next(size_t{}))};
    for (int64_t& size : input.shape) words >> size;
  }
  call.outputs = infer_outputs(call);
  return call;
}

}  // namespace
}  // namespace blocksparse::ffi

#pragma GCC visibility push(default)
extern "C" {

XLA_FFI_Error* blocksparse_on_cpu(XLA_FFI_CallFrame* frame) {
  return blocksparse::ffi::handle<blocksparse::ffi::OnCpu>(frame);
}
XLA_FFI_Error* blocksparse_on_gpu(XLA_FFI_CallFrame* frame) {
  return blocksparse::ffi::handle<blocksparse::ffi::OnGpu>(frame);
}
XLA_FFI_Error* blocksparse_in_graph(XLA_FFI_CallFrame* frame) {
  return blocksparse::ffi::handle<blocksparse::ffi::InGraph>(frame);
}

// In bytes, or 0 if the call cannot be part of a graph.
int64_t blocksparse_workspace_in_a_graph(const char* description, int allow_tf32) try {
  using namespace blocksparse;
  return gpu::workspace_in_a_graph(ffi::call_in(description), allow_tf32).value_or(0);
} catch (const std::exception&) {
  return 0;  // the other handler will report it
}
}
#pragma GCC visibility pop
