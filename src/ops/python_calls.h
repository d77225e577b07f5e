// Translates between Python's values and the kernel library's. An eager call of one token spends
// much of its time here, so containers are read where they lie.
#pragma once

#include <pybind11/pybind11.h>

#include "kernels/common/core/error.h"
#include "kernels/common/ops/op.h"

namespace blocksparse::python {

namespace py = pybind11;

inline int64_t integer_of(py::handle number) {
  const int64_t value = PyLong_AsLongLong(number.ptr());
  if (value == -1 && PyErr_Occurred()) throw py::error_already_set();
  return value;
}

// Lasts as long as `text`.
inline std::string_view text_of(py::handle text) {
  Py_ssize_t size;
  const char* characters = PyUnicode_AsUTF8AndSize(text.ptr(), &size);
  if (!characters) throw py::error_already_set();
  return {characters, static_cast<size_t>(size)};
}

inline py::tuple as_tuple(py::handle sequence) {
  return py::reinterpret_borrow<py::object>(sequence);
}

inline Shape shape_of(py::handle sizes) {
  Shape shape;
  const py::tuple all = as_tuple(sizes);
  shape.reserve(all.size());
  for (py::handle size : all) shape.push_back(integer_of(size));
  return shape;
}

inline py::tuple tuple_of(const Shape& shape) {
  py::tuple sizes(shape.size());
  for (size_t axis = 0; axis < shape.size(); ++axis) sizes[axis] = shape[axis];
  return sizes;
}

// From (type, shape, address), which strides in elements may follow.
inline Tensor tensor_of(py::handle view) {
  const py::tuple parts = as_tuple(view);
  require(parts.size() == 3 || parts.size() == 4, "a view must have 3 or 4 parts");
  const auto part = parts.begin();
  return {dtype_named(text_of(part[0])), shape_of(part[1]),
          reinterpret_cast<void*>(integer_of(part[2])),
          parts.size() == 4 ? shape_of(part[3]) : Shape{}};
}

inline void add_attributes(Call& call, const py::dict& attributes) {
  for (const auto& [name, value] : attributes) {
    AttributeValue& attribute = call.attributes[text_of(name)];
    if (PyUnicode_Check(value.ptr())) {
      attribute = dtype_named(text_of(value));
    } else if (PyIndex_Check(value.ptr())) {
      attribute = integer_of(value);
    } else {
      attribute = static_cast<float>(py::float_(py::reinterpret_borrow<py::object>(value)));
    }
  }
}

inline Call call_of(std::string_view op, const py::dict& inputs, const py::dict& attributes,
                    const py::dict& labels = {}) {
  Call call{&op_named(op), {}, {}, {}, {}};
  for (const auto& [name, view] : inputs) call.inputs[text_of(name)] = tensor_of(view);
  for (const auto& [name, label] : labels) call.labels[text_of(name)] = text_of(label);
  add_attributes(call, attributes);
  return call;
}

// A tensor whose storage has been freed keeps its shape.
inline void require_memory(const Call& call) {
  for (const auto& [name, input] : call.inputs)
    require(input.data || input.size() == 0, call.label(name), " has no memory");
}

}  // namespace blocksparse::python
