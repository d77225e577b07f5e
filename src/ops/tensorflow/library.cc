// Registers every op with TensorFlow when the library loads.
//
// This is compiled on the user's machine, against the TensorFlow that is installed there. It is one
// translation unit because TensorFlow's headers take seconds to parse.
#include "ops/tensorflow/definitions.h"
#include "ops/tensorflow/kernels.h"
#include "ops/tensorflow/xla_kernel.h"
#include "tensorflow/core/util/port.h"

namespace blocksparse::glue {
namespace {

template <class Kernel>
void register_kernel(const Op& op, const char* device) {
  tf::kernel_factory::OpKernelRegistrar(
      tf::KernelDefBuilder(op.name.c_str()).Device(device).Build(), op.name,
      [](tf::OpKernelConstruction* context) -> tf::OpKernel* { return new Kernel(context); });
}

[[maybe_unused]] const bool registered = [] {
  for (const Op& op : all_ops()) {
    tf::OpRegistry::Global()->Register(
        [&op](tf::OpRegistrationData* definition) { return define(op, definition); });
    register_kernel<CpuKernel>(op, tf::DEVICE_CPU);
    // Another maker's device may be called GPU too. With no kernel for it, the op goes to the CPU.
    if (tf::IsGoogleCudaEnabled()) register_kernel<GpuKernel>(op, tf::DEVICE_GPU);
    register_kernel<XlaKernel<false>>(op, "XLA_CPU_JIT");
    register_kernel<XlaKernel<true>>(op, "XLA_GPU_JIT");
  }
  // A model that was exported from JAX calls the handlers without any of these ops.
  try {
    register_handlers(/*on_gpu=*/false);
    if (tf::IsGoogleCudaEnabled()) register_handlers(/*on_gpu=*/true);
  } catch (const std::exception&) {
    // The ops work without XLA. One that is compiled tries again, and reports the cause.
  }
  return true;
}();

}  // namespace
}  // namespace blocksparse::glue
