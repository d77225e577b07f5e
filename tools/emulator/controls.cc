// The module `_emulator`, which lives in the same file as the emulated `_kernels`.
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include "emulator/device.h"
#include "emulator/planted.h"
#include "emulator/task_steps.h"
#include "ops/python_calls.h"

namespace emulator {

PYBIND11_MODULE(_emulator, module) {
  namespace py = pybind11;
  py::class_<Settings>(module, "Settings")
      .def(py::init())
      .def_readwrite("allow_tf32", &Settings::allow_tf32)
      .def_readwrite("reversed", &Settings::reversed)
      .def_readwrite("driver_version", &Settings::driver_version)
      .def_readwrite("compute_capability", &Settings::compute_capability)
      .def_readwrite("multiprocessors", &Settings::multiprocessors);
  py::class_<Counters>(module, "Counters")
      .def_readonly("launches", &Counters::launches)
      .def_readonly("thread_blocks", &Counters::thread_blocks)
      .def_readonly("most_shared_bytes", &Counters::most_shared_bytes)
      .def_readonly("matrix_instructions", &Counters::matrix_instructions)
      .def_readonly("matrix_flops", &Counters::matrix_flops)
      .def_readonly("fences", &Counters::fences)
      .def_readonly("bank_conflicts", &Counters::bank_conflicts)
      .def_readonly("global_bytes", &Counters::global_bytes)
      .def_readonly("narrow_accesses", &Counters::narrow_accesses);
  module.def("configure", [](const Settings& chosen) { settings() = chosen; });
  module.def("take_counters", [] { return std::exchange(counters(), {}); });
  module.def("run_planted", run_planted);
  module.def("run_planted_product", run_planted_product);
  module.def("sliced_tasks", sliced_tasks, py::arg("grid"), py::arg("most"), py::arg("every"),
             py::arg("last_heads") = 1, py::arg("first_parts") = 0);
  module.def("task_steps", [](std::string_view op, const py::dict& inputs,
                              const py::dict& attributes, bool is_key_pass) {
    return task_steps(blocksparse::python::call_of(op, inputs, attributes), is_key_pass);
  });
  module.def("can_launch", can_launch);
}

}  // namespace emulator
