// _machine: the interpreter and its device, for Python.
#include <pybind11/functional.h>
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include "machine_code/device.h"

namespace machine {

namespace py = pybind11;

PYBIND11_MODULE(_machine, module) {
  py::register_exception<Fault>(module, "Fault");
  py::class_<LaunchShape>(module, "LaunchShape")
      .def(py::init<uint32_t, uint32_t, uint32_t>())
      .def_readonly("blocks", &LaunchShape::blocks)
      .def_readonly("threads", &LaunchShape::threads)
      .def_readonly("shared_bytes", &LaunchShape::shared_bytes);
  py::class_<Kernel>(module, "Kernel")
      .def(py::init<int, const std::vector<std::string>&, Kernel::Parameters, const std::string&>())
      .def("launch", [](const Kernel& kernel, LaunchShape shape, uintptr_t arguments) {
        const Counts counts =
            launch(kernel, shape, reinterpret_cast<void**>(arguments), device().memory);
        return py::make_tuple(counts.in_loop, counts.outside, counts.matrix_flops);
      });
  module.def("configure", [](int chip, decltype(Device::on_launch) on_launch) {
    device().chip = chip;
    device().on_launch = std::move(on_launch);
  });
  module.def("allocate", [](const std::string& name, std::string_view contents, bool is_writable) {
    const std::vector<char> aligned(contents.begin(), contents.end());
    return device().memory.allocate(name, aligned.size(), aligned.data(), is_writable);
  });
  module.def("read", [](uint64_t address, size_t bytes) {
    return py::bytes(reinterpret_cast<const char*>(device().memory.read(address, bytes)), bytes);
  });
}

}  // namespace machine
