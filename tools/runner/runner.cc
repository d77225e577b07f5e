// Runs the ops that arrive on standard input, so that the Python tests can check the kernels under
// a sanitizer or on an emulated processor. program.py is the other end.
#include <iostream>
#include <list>

#include "kernels/common/core/error.h"
#include "kernels/cpu/run.h"
#include "kernels/cpu/runtime/thread_executor.h"

namespace blocksparse {
namespace {

template <class T>
T next() {
  T value{};
  std::cin >> value;
  return value;
}

Shape next_shape() {
  Shape shape(next<int>());
  for (int64_t& size : shape) size = next<int64_t>();
  return shape;
}

int64_t bytes_of(const Tensor& tensor) { return tensor.size() * size_of(tensor.dtype); }

void serve(const std::string& op) {
  std::list<std::vector<char>> memory;  // of exact sizes, so that an overrun shows
  const auto allocate = [&](int64_t bytes) { return memory.emplace_back(bytes).data(); };
  Call call{&op_named(op), {}, {}, {}, {}};
  const auto isa = next<std::string>();
  cpu::ThreadExecutor executor(next<int>());
  for (int count = next<int>(); count > 0; --count) {
    AttributeValue& value = call.attributes[next<std::string>()];
    const auto kind = next<std::string>();
    if (kind == "int") value = next<int64_t>();
    if (kind == "float") value = std::stof(next<std::string>());
    if (kind == "str") value = dtype_named(next<std::string>());
  }
  for (int count = next<int>(); count > 0; --count) {
    Tensor& input = call.inputs[next<std::string>()];
    input.dtype = dtype_named(next<std::string>());
    input.shape = next_shape();
    input.strides = next_shape();
    const int64_t bytes = next<int64_t>() * size_of(input.dtype);
    input.data = allocate(bytes);
    std::cin.ignore().read(static_cast<char*>(input.data), bytes);
  }
  call.outputs = infer_outputs(call);
  for (Tensor& output : call.outputs) output.data = allocate(bytes_of(output));
  cpu::run(call, cpu::instruction_set_named(isa), executor);
  std::cout << call.outputs.size() << '\n';
  for (const Tensor& output : call.outputs) {
    std::cout << dtype_name(output.dtype) << ' ' << to_string(output.shape) << '\n';
    std::cout.write(static_cast<char*>(output.data), bytes_of(output));
  }
}

}  // namespace
}  // namespace blocksparse

int main() {
  for (const auto& set : blocksparse::cpu::available_instruction_sets())
    std::cout << set.name << ' ';
  std::cout << std::endl;
  for (std::string op; std::cin >> op; std::cout.flush()) {
    try {
      blocksparse::serve(op);
    } catch (const blocksparse::Error& error) {
      std::cout << "refused: " << error.what() << '\n';
    }
  }
}
