// Lets XLA's CPU backend call a GPU's handler, with a stream and the mock GPU's memory.
#include <sys/mman.h>
#include <unistd.h>

#include <cstdio>
#include <cstdlib>
#include <list>
#include <string_view>
#include <vector>

#include "address.h"
#include "xla/ffi/api/c_api.h"

namespace {

XLA_FFI_Handler *cuda_handler, *graph_handler;
XLA_FFI_Handler_Register* real_register;

XLA_FFI_Api api_of_a_gpu(XLA_FFI_Api api) {
  api.XLA_FFI_Stream_Get = [](XLA_FFI_Stream_Get_Args* arguments) -> XLA_FFI_Error* {
    arguments->stream = reinterpret_cast<void*>(MOCK_STREAM);
    return nullptr;
  };
  api.XLA_FFI_DeviceMemory_Allocate = [](auto* arguments) -> XLA_FFI_Error* {
    arguments->data =
        device_address(std::aligned_alloc(arguments->alignment, (arguments->size / 16 + 1) * 16));
    return nullptr;
  };
  api.XLA_FFI_DeviceMemory_Free = [](auto* arguments) -> XLA_FFI_Error* {
    std::free(host_address(arguments->data));
    return nullptr;
  };
  return api;
}

bool may_be_captured(XLA_FFI_Handler* handler) {
  XLA_FFI_Metadata metadata{XLA_FFI_Metadata_STRUCT_SIZE};
  XLA_FFI_Metadata_Extension question{
      {XLA_FFI_Metadata_Extension_STRUCT_SIZE, XLA_FFI_Extension_Metadata, nullptr}, &metadata};
  XLA_FFI_CallFrame frame{XLA_FFI_CallFrame_STRUCT_SIZE, &question.extension_base};
  handler(&frame);
  return metadata.traits & XLA_FFI_HANDLER_TRAITS_COMMAND_BUFFER_COMPATIBLE;
}

XLA_FFI_Error* call_on_gpu(XLA_FFI_Handler* handler, XLA_FFI_CallFrame* on_host) {
  if (on_host->extension_start) return handler(on_host);
  std::list<XLA_FFI_Buffer> buffers;
  const auto moved = [&](void** originals, int64_t count) {
    std::vector<void*> pointers;
    for (int64_t at = 0; at < count; ++at) {
      auto& buffer = buffers.emplace_back(*static_cast<XLA_FFI_Buffer*>(originals[at]));
      buffer.data = device_address(buffer.data);
      pointers.push_back(&buffer);
    }
    return pointers;
  };
  XLA_FFI_CallFrame frame = *on_host;
  XLA_FFI_Api api = api_of_a_gpu(*frame.api);
  auto inputs = moved(frame.args.args, frame.args.size);
  auto outputs = moved(frame.rets.rets, frame.rets.size);
  if (may_be_captured(handler)) {  // a replay would use memory that has been freed
    api.XLA_FFI_DeviceMemory_Allocate = [](auto*) -> XLA_FFI_Error* { std::abort(); };
    std::puts("captured");
  }
  frame.api = &api;
  frame.args.args = inputs.data();
  frame.rets.rets = outputs.data();
  return handler(&frame);
}

}  // namespace

MOCK_EXPORT void set_cuda_handler(XLA_FFI_Handler* handler) { cuda_handler = handler; }
MOCK_EXPORT void set_graph_handler(XLA_FFI_Handler* handler) { graph_handler = handler; }

MOCK_EXPORT XLA_FFI_Error* call_cuda_handler(XLA_FFI_CallFrame* on_host) {
  return call_on_gpu(cuda_handler, on_host);
}
MOCK_EXPORT XLA_FFI_Error* call_graph_handler(XLA_FFI_CallFrame* on_host) {
  return call_on_gpu(graph_handler, on_host);
}

// From now on, the handler that XLA accepts for CUDA also takes the place of the one for the host.
MOCK_EXPORT void redirect_registrations(XLA_FFI_Api* api) {
  const uintptr_t page = getpagesize();
  const auto entry = reinterpret_cast<uintptr_t>(&api->XLA_FFI_Handler_Register);
  mprotect(reinterpret_cast<void*>(entry / page * page), page, PROT_READ | PROT_WRITE);
  real_register = api->XLA_FFI_Handler_Register;
  api->XLA_FFI_Handler_Register = [](XLA_FFI_Handler_Register_Args* arguments) {
    const std::string_view platform(arguments->platform.ptr, arguments->platform.len);
    if (platform == "Host") {
      // XLA asks a handler for its metadata at once, and the one for CUDA may come later.
      if (!cuda_handler) cuda_handler = arguments->bundle.execute;
      arguments->bundle.execute = call_cuda_handler;
    }
    XLA_FFI_Error* error = real_register(arguments);
    const std::string_view name(arguments->name.ptr, arguments->name.len);
    if (platform == "CUDA" && name == "blocksparse" && !error)
      cuda_handler = arguments->bundle.execute;
    return error;
  };
}
