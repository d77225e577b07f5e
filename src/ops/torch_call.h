// A call on PyTorch's tensors that can be made again with other arguments of the same names.
// Its checks are repeated only if a type, a shape, a stride or an attribute has changed.
#pragma once

#include <optional>
#include <utility>

#include "ops/torch_tensors.h"

namespace blocksparse::python {

// A float may stand for the scale, and an int for an offset or a seed.
inline bool is_number(py::handle x) {
  return PyLong_CheckExact(x.ptr()) || PyFloat_CheckExact(x.ptr());
}

class TorchCall {
 public:
  // `shared` has the op, and the inputs and attributes that are not among the arguments.
  TorchCall(const Call& shared, AxisOrder order, const py::dict& inputs, const py::dict& attributes)
      : call_(shared), order_(order) {
    if (call_.op->kind == OpKind::kAttention && inputs.contains(kSinks)) {
      sinks_ = Call{&op_named("BlocksparseMergeSink"), {}, {}, {}, {}};
      sinks_->attributes["version"] = kFormatVersion;
      for (const Operand& operand : sinks_->op->inputs) sinks_->inputs[operand.name];
    }
    // All names come first, since a new one may move the others' values.
    for (const auto& [name, _] : inputs) taker_of(text_of(name)).inputs[text_of(name)];
    for (const auto& [name, _] : attributes) call_.attributes[text_of(name)];
    for (const auto& [key, _] : inputs) {
      const std::string_view name = text_of(key);
      Call& taker = taker_of(name);
      inputs_.push_back({owned(key), &input_named(*taker.op, name), &taker.inputs[name], {}});
    }
    for (const auto& [key, _] : attributes) {
      attributes_.push_back({owned(key), &call_.attributes[text_of(key)]});
    }
  }
  TorchCall(const TorchCall&) = delete;

  bool takes(const py::dict& inputs, const py::dict& attributes) const {
    return have_same_names(inputs_, inputs) && have_same_names(attributes_, attributes);
  }

  // For an input of `shared`.
  void move_input(std::string_view name, void* address) { call_.inputs[name].data = address; }

  // Reads and checks the arguments, after which the outputs need memory. What the kernels cannot
  // read where it lies is copied, and joins `copies`. After an error, the object is of no use.
  void read(const py::dict& inputs, const py::dict& attributes, std::vector<py::object>& copies) {
    bool has_changed = call_.outputs.empty();
    auto input = inputs_.begin();
    for (const auto& [_, x] : inputs) has_changed |= read(x, *input++, copies);
    auto attribute = attributes_.begin();
    for (const auto& [_, x] : attributes) {
      const AttributeValue value = attribute_of(x);
      has_changed |= std::exchange(*attribute++->value, value) != value;
    }
    require_memory(call_);
    if (has_changed) check();
    require(!sinks_ || sinks_->input(kSinks).data, kSinks, " has no memory");
  }

  size_t output_count() const { return outputs_.size(); }
  Tensor& output(size_t at) { return call_.outputs[at]; }
  const Allocation& allocation(size_t at) const { return outputs_[at]; }
  bool has_sinks() const { return sinks_.has_value(); }

  // Hands the call to `device`. Sinks then join its outputs in place, while those are in the cache.
  template <class Device>
  void run(Device device) {
    device(call_);
    if (!sinks_) return;
    sinks_->inputs["out_a"].data = sinks_->outputs[0].data = call_.outputs[0].data;
    sinks_->inputs["lse_a"].data = sinks_->outputs[1].data = call_.outputs[1].data;
    device(*sinks_);
  }

 private:
  static constexpr const char* kSinks = "sink_logits";

  struct Number {
    int64_t integer;
    float real;
  };
  struct Input {
    py::object name;
    const Operand* operand;
    Tensor* tensor;
    Number number;  // the tensor's memory, if a number was given
  };
  struct NamedAttribute {
    py::object name;
    AttributeValue* value;
  };

  template <class Named>
  static bool have_same_names(const std::vector<Named>& own, const py::dict& given) {
    if (own.size() != given.size()) return false;
    auto next = own.begin();
    for (const auto& [name, _] : given) {
      if (!name.equal(next++->name)) return false;
    }
    return true;
  }

  Call& taker_of(std::string_view input) { return sinks_ && input == kSinks ? *sinks_ : call_; }

  // Whether more than its memory has changed.
  bool read(py::handle x, Input& input, std::vector<py::object>& copies) {
    if (is_number(x)) {
      read_number(x, input);
    } else {
      Torch::get().read(x, *input.operand, order_, spare_, copies);
    }
    const Tensor& now = *input.tensor;
    std::swap(*input.tensor, spare_);
    return now.dtype != spare_.dtype || now.shape != spare_.shape || now.strides != spare_.strides;
  }

  void read_number(py::handle x, Input& input) {
    const std::string_view name = input.operand->name;
    require(name == "scale" || name == "q_offset" || name == "k_offset" || name == "seed" ||
                name == "tolerance",
            name, " must be a tensor");
    spare_.is_number = true;
    spare_.strides.clear();
    if (PyFloat_CheckExact(x.ptr())) {
      spare_.dtype = DType::kFloat32;
      spare_.shape.clear();
      spare_.data = &(input.number.real = PyFloat_AS_DOUBLE(x.ptr()));
    } else {
      spare_.dtype = DType::kInt64;
      spare_.shape = {1};
      spare_.data = &(input.number.integer = integer_of(x));
    }
  }

  void check() {
    std::vector<Tensor> outputs = infer_outputs(call_);
    outputs_.resize(outputs.size());
    for (size_t at = 0; at < outputs.size(); ++at) {
      outputs_[at] = Torch::get().allocation_of(outputs[at], order_.swaps(call_.op->outputs[at]));
    }
    call_.outputs = std::move(outputs);
    if (!sinks_) return;
    sinks_->inputs["out_a"] = call_.outputs[0];
    sinks_->inputs["lse_a"] = call_.outputs[1];
    sinks_->outputs = infer_outputs(*sinks_);
  }

  Call call_;
  std::optional<Call> sinks_;
  AxisOrder order_;
  std::vector<Input> inputs_;
  std::vector<NamedAttribute> attributes_;
  std::vector<Allocation> outputs_;
  Tensor spare_{};  // takes turns with the inputs, so that reading one allocates nothing
};

}  // namespace blocksparse::python
