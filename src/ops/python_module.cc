// blocksparse._kernels: the ops on raw addresses, for callers other than TensorFlow.

// Without NDEBUG, pybind11 would ask for the interpreter's lock at each change of a reference
// count.
#define PYBIND11_NO_ASSERT_GIL_HELD_INCREF_DECREF
#include <pybind11/functional.h>
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include "kernels/common/core/error.h"
#include "kernels/cpu/attention/tolerance/left_out.h"
#include "kernels/cpu/run.h"
#include "kernels/cpu/runtime/thread_executor.h"
#include "kernels/cuda/attention/kinds.h"
#include "kernels/cuda/run.h"
#include "ops/gpu/fallback.h"
#include "ops/python_lock.h"
#include "ops/python_places.h"
#include "ops/torch_runner.h"

namespace blocksparse::python {
namespace {

std::vector<std::pair<std::string, Shape>> infer(std::string_view op, const py::dict& inputs,
                                                 const py::dict& attributes,
                                                 const py::dict& labels) {
  std::vector<std::pair<std::string, Shape>> outputs;
  for (const Tensor& output : infer_outputs(call_of(op, inputs, attributes, labels))) {
    outputs.emplace_back(dtype_name(output.dtype), output.shape);
  }
  return outputs;
}

Call complete_call(std::string_view op, const py::dict& inputs, const py::dict& attributes,
                   const py::sequence& outputs) {
  Call call = call_of(op, inputs, attributes);
  for (py::handle view : as_tuple(outputs)) call.outputs.push_back(tensor_of(view));
  check_complete(call);
  require_memory(call);
  return call;
}

void run_cpu(std::string_view op, const py::dict& inputs, const py::dict& attributes,
             const py::sequence& outputs, int threads, const std::optional<std::string>& isa) {
  const Call call = complete_call(op, inputs, attributes, outputs);
  const WithoutPythonLock unlocked;
  cpu::ThreadExecutor executor(threads);
  cpu::run(call, isa ? cpu::instruction_set_named(*isa) : cpu::default_instruction_set(), executor);
}

void run_cuda(std::string_view op, const py::dict& inputs, const py::dict& attributes,
              const py::sequence& outputs, int device, uintptr_t stream, bool allow_tf32,
              const std::function<uintptr_t(int64_t)>& allocate) {
  const Call call = complete_call(op, inputs, attributes, outputs);
  cuda::set_device(device);
  cuda::run(call, {reinterpret_cast<void*>(stream), allow_tf32,
                   [&](int64_t bytes) { return reinterpret_cast<void*>(allocate(bytes)); }});
}

py::list describe(const std::vector<Operand>& operands) {
  py::list all;
  for (const auto& [name, type, axes, optional, may_have_strides] : operands) {
    const DType* fixed = std::get_if<DType>(&type);
    all.append(py::make_tuple(name, fixed ? dtype_name(*fixed) : std::get<std::string>(type), axes,
                              optional, may_have_strides));
  }
  return all;
}

py::list describe_ops() {
  py::list all;
  for (const Op& op : all_ops()) {
    std::vector<std::string> attributes;
    for (const Attribute& attribute : op.attributes) attributes.push_back(attribute.name);
    py::dict gradients;
    for (const auto& [name, outputs] : op.gradients) gradients[name.c_str()] = outputs;
    all.append(
        py::make_tuple(op.name, describe(op.inputs), describe(op.outputs), attributes, gradients));
  }
  return all;
}

std::vector<std::string> instruction_sets() {
  std::vector<std::string> names;
  for (const auto& set : cpu::available_instruction_sets()) names.push_back(set.name);
  return names;
}

void raise_as_python(std::exception_ptr thrown) {
  try {
    if (thrown) std::rethrow_exception(thrown);
  } catch (const Error& error) {
    const ErrorCode code = error.code();
    PyErr_SetString(code == ErrorCode::kBadValue      ? PyExc_ValueError
                    : code == ErrorCode::kBadType     ? PyExc_TypeError
                    : code == ErrorCode::kOutOfMemory ? PyExc_MemoryError
                                                      : PyExc_RuntimeError,
                    error.what());
  }
}

}  // namespace

PYBIND11_MODULE(_kernels, module) {
  using namespace py::literals;
  py::register_local_exception_translator(raise_as_python);
  module.attr("FORMAT_VERSION") = kFormatVersion;
  module.def("describe_ops", describe_ops);
  module.def("infer", infer, "op"_a, "inputs"_a, "attributes"_a, "labels"_a);
  module.def("run_cpu", run_cpu, "op"_a, "inputs"_a, "attributes"_a, "outputs"_a, "threads"_a,
             "isa"_a);
  module.def("run_cuda", run_cuda, "op"_a, "inputs"_a, "attributes"_a, "outputs"_a, "device"_a,
             "stream"_a, "allow_tf32"_a, "allocate"_a);
  module.def("are_plain", are_plain);
  py::class_<TorchRunner>(module, "TorchRunner", py::module_local())
      .def(py::init<std::string_view, const py::dict&, const py::dict&, const py::dict&, py::object,
                    bool>())
      .def("on_cpu", &TorchRunner::on_cpu)
      .def("on_cuda", &TorchRunner::on_cuda);
  module.def("check_side", check_known_side, "rows"_a, "limit"_a, "offsets"_a, "bounds"_a,
             "has_keys"_a, "has_layout"_a, "allows_negative_offsets"_a);
  module.def("check_pages", check_known_pages);
  module.def("cuda_obstacle", [] { return cuda::obstacle(); });
  module.def("allow_hopper_kernels", [](bool allowed) {
    cuda::hopper_override = allowed ? cuda::Override::kAllow : cuda::Override::kForbid;
  });
  module.def("hopper_launches", [] { return cuda::hopper_launches.load(); });
  module.def("keys_left_out", [] { return cpu::keys_left_out.load(); });
  module.def("falls_back", gpu::falls_back, "device"_a);
  module.def("instruction_sets", instruction_sets);
  module.def("default_instruction_set", [] { return cpu::default_instruction_set().name; });
}

}  // namespace blocksparse::python
