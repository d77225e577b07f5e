// Runs an op on PyTorch's tensors: one call reads them, checks them, allocates and computes.
#pragma once

#include <memory>

#include "kernels/cpu/run.h"
#include "kernels/cpu/runtime/thread_executor.h"
#include "kernels/cuda/run.h"
#include "ops/python_lock.h"
#include "ops/torch_call.h"

namespace blocksparse::python {

// Whether PyTorch's dispatcher would have nothing to do for these inputs.
inline bool are_plain(py::handle inputs, py::handle device, bool may_require_grad) {
  const Torch& torch = Torch::get();
  for (py::handle x : inputs) {
    if (is_number(x)) continue;
    if (!torch.is_plain(x, device) || (!may_require_grad && torch.requires_grad(x))) return false;
  }
  return true;
}

// It keeps the inputs and attributes that all its calls share. Every tensor must be on the device
// on which empty(shape, strides, dtype) allocates.
class TorchRunner {
 public:
  TorchRunner(std::string_view op, const py::dict& shared_inputs, const py::dict& shared_attributes,
              const py::dict& labels, py::object empty, bool has_heads_first)
      : shared_(call_of(op, {}, shared_attributes, labels)),
        empty_(std::move(empty)),
        order_{has_heads_first} {
    for (const auto& [key, x] : shared_inputs) {
      const std::string_view name = text_of(key);
      std::vector<py::object> read{owned(x)};  // and any copy of it
      Torch::get().read(x, input_named(*shared_.op, name), order_, shared_.inputs[name], read);
      kept_[name] = read.back();
    }
  }

  // Gives the first `wanted` outputs. The others go to scratch memory. Here the fused op also takes
  // `sink_logits`.
  py::list on_cpu(const py::dict& inputs, const py::dict& attributes, size_t wanted, int threads) {
    std::vector<py::object> temporaries;
    std::unique_ptr<TorchCall> call = checked(inputs, attributes, temporaries);
    cpu::ThreadExecutor executor(threads);
    py::list outputs = allocate(*call, std::min(wanted, call->output_count()));
    for (size_t at = wanted; at < call->output_count(); ++at) {
      Tensor& output = call->output(at);
      output.data = executor.allocate(output.size() * size_of(output.dtype));
    }
    {
      const WithoutPythonLock unlocked;
      call->run([&](const Call& op) { cpu::run(op, cpu::default_instruction_set(), executor); });
    }
    last_ = std::move(call);
    return outputs;
  }

  // The stream must be PyTorch's current one, for which its allocator orders the reuse of memory.
  py::list on_cuda(const py::dict& inputs, const py::dict& attributes, int device, uintptr_t stream,
                   bool allow_tf32) {
    std::vector<py::object> temporaries;
    std::unique_ptr<TorchCall> call = checked(inputs, attributes, temporaries);
    // The threads that share a row would read its lse while one of them writes it.
    require(!call->has_sinks(), "on a GPU, sinks cannot join in place");
    py::list outputs = allocate(*call, call->output_count());
    const auto workspace = [&](int64_t bytes) {
      const Torch& torch = Torch::get();
      Tensor tensor{DType::kUInt8, {bytes}};
      temporaries.push_back(torch.allocate(empty_, torch.allocation_of(tensor, false), tensor));
      return tensor.data;
    };
    cuda::set_device(device);
    call->run([&](const Call& op) {
      cuda::run(op, {reinterpret_cast<void*>(stream), allow_tf32, workspace});
    });
    last_ = std::move(call);
    return outputs;
  }

 private:
  // It takes the last call for itself, since other threads may come before it has finished.
  std::unique_ptr<TorchCall> checked(const py::dict& inputs, const py::dict& attributes,
                                     std::vector<py::object>& copies) {
    std::unique_ptr<TorchCall> call = std::move(last_);
    if (!call || !call->takes(inputs, attributes)) {
      call = std::make_unique<TorchCall>(shared_, order_, inputs, attributes);
    }
    // A tensor's memory can move, as it does in `share_memory_`.
    for (const auto& [name, x] : kept_) call->move_input(name, Torch::get().address(x));
    call->read(inputs, attributes, copies);
    return call;
  }

  py::list allocate(TorchCall& call, size_t count) const {
    py::list outputs(count);
    for (size_t at = 0; at < count; ++at) {
      outputs[at] = Torch::get().allocate(empty_, call.allocation(at), call.output(at));
    }
    return outputs;
  }

  Call shared_;
  ByName<py::object> kept_;  // the tensors of its inputs
  py::object empty_;
  AxisOrder order_;
  std::unique_ptr<TorchCall> last_;
};

}  // namespace blocksparse::python
