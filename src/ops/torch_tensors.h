// Reads and makes PyTorch's tensors through their Python methods, and so needs none of its headers.
#pragma once

#include "ops/python_calls.h"

namespace blocksparse::python {

// Of the queries, keys and values, and of all that has their type. The ops' order is
// [batch, length, heads, size], and PyTorch's own attention swaps the middle two.
struct AxisOrder {
  bool has_heads_first;

  bool swaps(const Operand& operand) const {
    const std::string* variable = std::get_if<std::string>(&operand.type);
    return has_heads_first && variable && *variable == "T";
  }
};

// The arguments of `torch.empty_strided`.
struct Allocation {
  py::tuple shape, strides;
  py::handle dtype;
};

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
  void read(py::handle x, const Operand& operand, AxisOrder order, Tensor& tensor,
            std::vector<py::object>& copies) const {
    tensor.dtype = dtype_of(x, operand);
    tensor.is_number = false;
    read_sizes(py::getattr(x, shape_), tensor.shape);
    tensor.strides.clear();
    const bool swaps = order.swaps(operand) && tensor.shape.size() == 4;
    if (swaps || !is_true(call(x, is_contiguous_))) {
      read_sizes(call(x, stride_), tensor.strides);
      if (swaps) swap_middle(tensor.shape, tensor.strides);
      const bool has_whole_rows = tensor.strides.back() == 1 || tensor.shape.back() == 1;
      if (is_row_major(tensor)) {
        tensor.strides.clear();
      } else if (!operand.may_have_strides || !has_whole_rows) {
        x = copies.emplace_back(call(swaps ? x.attr("transpose")(1, 2) : owned(x), contiguous_));
        tensor.strides.clear();
      }
    }
    tensor.data = address(x);
  }

  // Of an op's output, which is int32 in the place of uint32.
  Allocation allocation_of(const Tensor& tensor, bool swaps) const {
    Shape shape = tensor.shape, strides(shape.size());
    uint64_t stride = 1;  // unsigned: an empty tensor's other dimensions may overflow
    for (size_t axis = shape.size(); axis-- > 0; stride *= std::max<int64_t>(shape[axis], 1)) {
      strides[axis] = stride;
    }
    if (swaps) swap_middle(shape, strides);
    return {tuple_of(shape), tuple_of(strides),
            tensor.dtype == DType::kUInt32 ? int32_ : dtypes_[static_cast<int>(tensor.dtype)]};
  }

  // Gives `tensor` the memory of the result of empty(shape, strides, dtype).
  py::object allocate(py::handle empty, const Allocation& allocation, Tensor& tensor) const {
    PyObject* arguments[] = {allocation.shape.ptr(), allocation.strides.ptr(),
                             allocation.dtype.ptr()};
    py::object x = result(PyObject_Vectorcall(empty.ptr(), arguments, 3, nullptr));
    tensor.data = address(x);
    return x;
  }

 private:
  explicit Torch(const py::module_& torch)
      : tensor_type_(torch.attr("Tensor")),
        parameter_type_(torch.attr("nn").attr("Parameter")),
        int32_(torch.attr("int32")) {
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

  static void swap_middle(Shape& shape, Shape& strides) {
    std::swap(shape[1], shape[2]);
    std::swap(strides[1], strides[2]);
  }

  static bool is_row_major(const Tensor& tensor) {
    if (tensor.size() == 0) return true;
    int64_t stride = 1;
    for (size_t axis = tensor.shape.size(); axis-- > 0; stride *= tensor.shape[axis]) {
      if (tensor.shape[axis] > 1 && tensor.strides[axis] != stride) return false;
    }
    return true;
  }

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

  py::object tensor_type_, parameter_type_, int32_;
  std::vector<py::object> dtypes_;  // in the order of DType
  py::object contiguous_ = name("contiguous"), data_ptr_ = name("data_ptr"),
             device_ = name("device"), dtype_ = name("dtype"),
             is_contiguous_ = name("is_contiguous"), is_neg_ = name("is_neg"),
             requires_grad_ = name("requires_grad"), shape_ = name("shape"),
             stride_ = name("stride");
};

}  // namespace blocksparse::python
