// The handlers, by names that JAX can be given. Compiled on first use, against JAX's XLA header.
#include "ops/xla/handler.h"

#pragma GCC visibility push(default)
extern "C" {

XLA_FFI_Error* blocksparse_on_cpu(XLA_FFI_CallFrame* frame) {
  return blocksparse::ffi::handle<false>(frame);
}
XLA_FFI_Error* blocksparse_on_gpu(XLA_FFI_CallFrame* frame) {
  return blocksparse::ffi::handle<true>(frame);
}
}
#pragma GCC visibility pop
