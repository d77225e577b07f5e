// Runs an op on PyTorch's tensors: one call reads them, checks them, allocates and computes.
#pragma once

#include <forward_list>

#include "kernels/cpu/run.h"
#include "kernels/cpu/runtime/thread_executor.h"
#include "kernels/cuda/run.h"
#include "ops/python_lock.h"
#include "ops/torch_tensors.h"

namespace blocksparse::python {

// A float may stand for the scale, and an int for an offset or a seed.
inline bool is_number(py::handle x) {
  return PyLong_CheckExact(x.ptr()) || PyFloat_CheckExact(x.ptr());
}

// Whether PyTorch's dispatcher would have nothing to do for these inputs.
inline bool are_plain(py::handle inputs, py::handle device, bool may_require_grad) {
  const Torch& torch = Torch::get();
  for (py::handle x : inputs) {
    if (is_number(x)) continue;
    if (!torch.is_plain(x, device) || (!may_require_grad && torch.requires_grad(x))) return false;
  }
  return true;
}

// It keeps the inputs and attributes that all its calls share. Every tensor must be on its device.
class TorchRunner {
 public:
  TorchRunner(std::string_view op, const py::dict& shared_inputs, const py::dict& shared_attributes,
              const py::dict& labels, py::object device)
      : shared_(call_of(op, {}, shared_attributes, labels)), device_(std::move(device)) {
    for (const auto& [name, x] : shared_inputs) {
      std::vector<py::object> read{py::reinterpret_borrow<py::object>(x)};  // and any copy of it
      shared_.inputs[text_of(name)] = Torch::get().read(x, operand_named(text_of(name)), read);
      kept_[text_of(name)] = read.back();
    }
  }

  // Gives the first `wanted` outputs. The others go to scratch memory.
  py::list on_cpu(const py::dict& inputs, const py::dict& attributes, size_t wanted,
                  int threads) const {
    Temporaries temporaries;
    Call call = checked(inputs, attributes, temporaries);
    cpu::ThreadExecutor executor(threads);
    py::list outputs;
    for (Tensor& output : call.outputs) {
      if (outputs.size() < wanted) {
        outputs.append(Torch::get().allocate(output, device_));
      } else {
        output.data = executor.allocate(output.size() * size_of(output.dtype));
      }
    }
    {
      const WithoutPythonLock unlocked;
      cpu::run(call, cpu::default_instruction_set(), executor);
    }
    return outputs;
  }

  // The stream must be PyTorch's current one, for which its allocator orders the reuse of memory.
  py::list on_cuda(const py::dict& inputs, const py::dict& attributes, int device, uintptr_t stream,
                   bool allow_tf32) const {
    Temporaries temporaries;
    Call call = checked(inputs, attributes, temporaries);
    py::list outputs;
    for (Tensor& output : call.outputs) outputs.append(Torch::get().allocate(output, device_));
    cuda::set_device(device);
    cuda::run(call, {reinterpret_cast<void*>(stream), allow_tf32, [&](int64_t bytes) {
                       Tensor workspace{DType::kUInt8, {bytes}};
                       temporaries.tensors.push_back(Torch::get().allocate(workspace, device_));
                       return workspace.data;
                     }});
    return outputs;
  }

 private:
  struct Number {
    int64_t integer;
    float real;

    Tensor holding(std::string_view name, py::handle value) {
      require(name == "scale" || name == "q_offset" || name == "k_offset" || name == "seed" ||
                  name == "tolerance",
              name, " must be a tensor");
      if (PyFloat_CheckExact(value.ptr())) {
        real = PyFloat_AS_DOUBLE(value.ptr());
        return {DType::kFloat32, {}, &real, {}, true};
      }
      integer = integer_of(value);
      return {DType::kInt64, {1}, &integer, {}, true};
    }
  };

  // The memory that a call points to, besides its caller's.
  struct Temporaries {
    std::vector<py::object> tensors;
    std::forward_list<Number> numbers;
  };

  const Operand& operand_named(std::string_view name) const {
    for (const Operand& operand : shared_.op->inputs) {
      if (operand.name == name) return operand;
    }
    fail(ErrorCode::kBadValue, shared_.op->name, " got an input that it does not take");
  }

  // Its outputs have no memory yet.
  Call checked(const py::dict& inputs, const py::dict& attributes, Temporaries& temporaries) const {
    Call call{};
    call.inputs.reserve(shared_.inputs.size() + inputs.size());
    call.attributes.reserve(shared_.op->attributes.size());
    call = shared_;
    // A tensor's memory can move, as it does in `share_memory_`.
    for (const auto& [name, x] : kept_) call.inputs[name].data = Torch::get().address(x);
    for (const auto& [key, x] : inputs) {
      const std::string_view name = text_of(key);
      Tensor& input = call.inputs[name];
      input = is_number(x) ? temporaries.numbers.emplace_front().holding(name, x)
                           : Torch::get().read(x, operand_named(name), temporaries.tensors);
    }
    require_memory(call);
    add_attributes(call, attributes);
    call.outputs = infer_outputs(call);
    return call;
  }

  Call shared_;
  ByName<py::object> kept_;  // the tensors of its inputs
  py::object device_;
};

}  // namespace blocksparse::python
