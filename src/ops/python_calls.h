// Translates between Python's values and the kernel library's. An eager call of one token spends
// much of its time here, so containers are read where they lie.
#pragma once

#include <pybind11/pybind11.h>

#include <algorithm>

#include "kernels/common/core/error.h"
#include "kernels/common/ops/op.h"

namespace blocksparse::python {

namespace py = pybind11;

inline int64_t integer_of(py::handle number) {
  static_assert(sizeof(long) == sizeof(int64_t));  // `PyLong_AsLongLong` is slow for an address
  const int64_t value = PyLong_AsLong(number.ptr());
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

inline py::object owned(py::handle x) { return py::reinterpret_borrow<py::object>(x); }

inline py::tuple as_tuple(py::handle sequence) { return owned(sequence); }

inline void read_sizes(py::handle sizes, Shape& shape) {
  const py::tuple all = as_tuple(sizes);
  shape.resize(all.size());
  std::transform(all.begin(), all.end(), shape.begin(), integer_of);
}

inline Shape shape_of(py::handle sizes) {
  Shape shape;
  read_sizes(sizes, shape);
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

inline AttributeValue attribute_of(py::handle value) {
  if (PyUnicode_Check(value.ptr())) return dtype_named(text_of(value));
  if (PyIndex_Check(value.ptr())) return integer_of(value);
  return static_cast<float>(py::float_(owned(value)));
}

inline const Operand& input_named(const Op& op, std::string_view name) {
  for (const Operand& operand : op.inputs) {
    if (operand.name == name) return operand;
  }
  fail(ErrorCode::kBadValue, op.name, " got an input that it does not take");
}

inline Call call_of(std::string_view op, const py::dict& inputs, const py::dict& attributes,
                    const py::dict& labels = {}) {
  Call call{&op_named(op), {}, {}, {}, {}};
  for (const auto& [name, view] : inputs) call.inputs[text_of(name)] = tensor_of(view);
  for (const auto& [name, label] : labels) call.labels[text_of(name)] = text_of(label);
  for (const auto& [name, x] : attributes) call.attributes[text_of(name)] = attribute_of(x);
  return call;
}

// A tensor whose storage has been freed keeps its shape.
inline void require_memory(const Call& call) {
  for (const auto& [name, input] : call.inputs) {
    if (!input.data) require(input.size() == 0, call.label(name), " has no memory");
  }
}

}  // namespace blocksparse::python
