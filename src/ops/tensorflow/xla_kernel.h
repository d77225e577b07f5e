// Puts any op into an XLA computation, as a call of the FFI handler.
//
// REGISTER_XLA_OP would be the usual way, but its kernel is missing if any op ran before the
// library loaded, and its headers do not compile on every TensorFlow. An ordinary kernel on XLA's
// compilation devices has neither fault. It makes TensorFlow's own XlaCallModule kernel, and lets
// that do the work.
#pragma once

#include <dlfcn.h>

#include "ops/gpu/rehearsal.h"
#include "ops/tensorflow/kernels.h"
#include "ops/tensorflow/stablehlo.h"
#include "ops/xla/handler.h"
#include "tensorflow/core/framework/node_def_util.h"
#include "tensorflow/core/public/version.h"

namespace blocksparse::glue {

// Looked up, not linked, so that the library also loads in a TensorFlow without XLA.
inline const XLA_FFI_Api& xla_api() {
  void* library = dlopen("libtensorflow_cc.so.2", RTLD_LAZY | RTLD_NOLOAD);
  void* get = dlsym(library ? library : RTLD_DEFAULT, "_ZN3xla3ffi12GetXlaFfiApiEv");
  if (!get)
    fail(ErrorCode::kUnsupported,
         "this TensorFlow does not export XLA's FFI; set jit_compile=False");
  return *reinterpret_cast<const XLA_FFI_Api* (*)()>(get)();
}

template <class Handler>
void register_handler(std::string_view name, std::string_view platform) {
  [[maybe_unused]] static const bool done = [&] {
    XLA_FFI_Handler_Register_Args arguments{};
    arguments.struct_size = XLA_FFI_Handler_Register_Args_STRUCT_SIZE;
    arguments.name = {name.data(), name.size()};
    arguments.platform = {platform.data(), platform.size()};
    arguments.bundle.execute = ffi::handle<Handler>;
    const XLA_FFI_Api& api = xla_api();
    if (!ffi::succeeded(api, api.XLA_FFI_Handler_Register(&arguments))) {
      fail(ErrorCode::kUnsupported, "XLA refused blocksparse's handler; set jit_compile=False");
    }
    return true;
  }();
}

inline void register_handlers(bool on_gpu) {
  if (on_gpu) {
    register_handler<ffi::OnGpu>(kCustomCall, "CUDA");
    register_handler<ffi::InGraph>(kCustomCallInGraph, "CUDA");
  } else {
    register_handler<ffi::OnCpu>(kCustomCall, "Host");
  }
}

template <bool kOnGpu>
class XlaKernel final : public NodeKernel {
  using NodeKernel::NodeKernel;

  void compute(tf::OpKernelContext& context) const override {
    register_handlers(kOnGpu);
    const Call call = describe(context);
    const bool allow_tf32 = tf::tensor_float_32_execution_enabled();
    const auto workspace = kOnGpu ? gpu::workspace_in_a_graph(call, allow_tf32) : std::nullopt;
    std::vector<tf::TensorShape> shapes;
    for (const Tensor& output : call.outputs) shapes.push_back(tensor_shape(output.shape));

    tf::NodeDef node;
    node.set_name(name());
    node.set_op("XlaCallModule");
    for (const Operand* input : node_.inputs) node.add_input(input->name);
    tf::AddNodeAttr("version", 9, &node);
    tf::AddNodeAttr("module", module_text(call, node_.inputs, allow_tf32, workspace), &node);
    tf::AddNodeAttr("platforms", std::vector<std::string>{kOnGpu ? "CUDA" : "CPU"}, &node);
    tf::AddNodeAttr("Tin", input_types(), &node);
    tf::AddNodeAttr("Tout", output_types(), &node);
    tf::AddNodeAttr("Sout", shapes, &node);
    const tf::OpDef* definition = nullptr;
    check(tf::OpRegistry::Global()->LookUpOpDef(node.op(), &definition));
    tf::AddDefaultsToNodeDef(*definition, &node);

    absl::Status status;
    const auto delegate =
        tf::CreateOpKernel(tf::DeviceType(kOnGpu ? "XLA_GPU_JIT" : "XLA_CPU_JIT"), context.device(),
                           context.device()->GetAllocator({}), node, TF_GRAPH_DEF_VERSION, &status);
    check(status);
    delegate->Compute(&context);
  }
};

}  // namespace blocksparse::glue
