// Reads and makes PyTorch's tensors through their Python methods, and so needs none of its headers.
#pragma once

#include "ops/python_calls.h"

namespace blocksparse::python {

class Torch {
 public:
  // Only with the interpreter's lock. Never destroyed, since the interpreter may end first.
  static const Torch& get() {
    static const Torch* torch = nullptr;
    if (!torch) torch = new Torch(py::module_::import("torch"));
    return *torch;
  }

  // Of no subclass, on `device`, and with its values in its memory. A lazy negation, a lazy zero
  // and a wrapper that a transform has left behind are not.
  bool is_plain(py::handle x, py::handle device) const {
    const py::handle type = py::type::handle_of(x);
    if (!type.is(tensor_type_) && !type.is(parameter_type_)) return false;
    if (!py::getattr(x, device_).equal(device) || is_true(call(x, is_neg_))) return false;
    try {
      return address(x) != nullptr;
    } catch (const py::error_already_set& error) {
      if (error.matches(PyExc_RuntimeError)) return false;
      throw;
    }
  }

  bool requires_grad(py::handle x) const { return is_true(py::getattr(x, requires_grad_)); }

  void* address(py::handle x) const {
    return reinterpret_cast<void*>(integer_of(call(x, data_ptr_)));
  }

  // If the kernels cannot read `x` where it lies, they read a copy, which joins `copies`.
  Tensor read(py::handle x, const Operand& operand, std::vector<py::object>& copies) const {
    Tensor tensor{dtype_of(x, operand), shape_of(py::getattr(x, shape_))};
    if (!is_true(call(x, is_contiguous_))) {
      Shape strides = shape_of(call(x, stride_));
      if (operand.may_have_strides && (strides.back() == 1 || tensor.shape.back() == 1)) {
        tensor.strides = std::move(strides);
      } else {
        x = copies.emplace_back(call(x, contiguous_));
      }
    }
    tensor.data = address(x);
    return tensor;
  }

  // Gives `tensor` the memory of the result, which is int32 in the place of uint32.
  py::object allocate(Tensor& tensor, py::handle device) const {
    const py::tuple shape = tuple_of(tensor.shape);
    const py::handle dtype =
        tensor.dtype == DType::kUInt32 ? int32_ : dtypes_[static_cast<int>(tensor.dtype)];
    PyObject* arguments[] = {shape.ptr(), dtype.ptr(), device.ptr()};
    py::object x = result(PyObject_Vectorcall(empty_.ptr(), arguments, 0, empty_keywords_.ptr()));
    tensor.data = address(x);
    return x;
  }

 private:
  explicit Torch(const py::module_& torch)
      : tensor_type_(torch.attr("Tensor")),
        parameter_type_(torch.attr("nn").attr("Parameter")),
        int32_(torch.attr("int32")),
        empty_(torch.attr("empty")) {
    for (int dtype = 0; dtype <= static_cast<int>(DType::kInt64); ++dtype) {
      dtypes_.push_back(torch.attr(dtype_name(static_cast<DType>(dtype))));
    }
  }

  static py::object result(PyObject* made) {
    if (!made) throw py::error_already_set();
    return py::reinterpret_steal<py::object>(made);
  }
  static py::object name(const char* text) { return result(PyUnicode_InternFromString(text)); }
  static py::object call(py::handle x, py::handle method) {
    return result(PyObject_CallMethodNoArgs(x.ptr(), method.ptr()));
  }
  static bool is_true(py::handle flag) { return flag.ptr() == Py_True; }

  // A uint32 operand may come as int32 with the same bits.
  DType dtype_of(py::handle x, const Operand& operand) const {
    const py::object dtype = py::getattr(x, dtype_);
    for (size_t at = 0; at < dtypes_.size(); ++at) {
      if (dtype.is(dtypes_[at])) return static_cast<DType>(at);
    }
    const DType* fixed = std::get_if<DType>(&operand.type);
    if (dtype.is(int32_) && fixed && *fixed == DType::kUInt32) return *fixed;
    return dtype_named(text_of(py::str(dtype).attr("removeprefix")("torch.")));  // which fails
  }

  py::object tensor_type_, parameter_type_, int32_, empty_;
  std::vector<py::object> dtypes_;  // in the order of DType
  py::object contiguous_ = name("contiguous"), data_ptr_ = name("data_ptr"),
             device_ = name("device"), dtype_ = name("dtype"),
             is_contiguous_ = name("is_contiguous"), is_neg_ = name("is_neg"),
             requires_grad_ = name("requires_grad"), shape_ = name("shape"),
             stride_ = name("stride");
  py::tuple empty_keywords_ = py::make_tuple(name("size"), dtype_, device_);
};

}  // namespace blocksparse::python
