// Runs the model of export.py through TensorFlow's C API, with no Python in the process.
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <fstream>
#include <string>

#include "tensorflow/c/c_api.h"

namespace {

[[noreturn]] void fail(const std::string& message) {
  std::fprintf(stderr, "serve: %s\n", message.c_str());
  std::exit(1);
}

void check(const TF_Status* status) {
  if (TF_GetCode(status) != TF_OK) fail(TF_Message(status));
}

// Reads the next name of the form "operation:index".
TF_Output next_tensor(TF_Graph* graph, std::istream& names) {
  std::string operation;
  int index = 0;
  std::getline(names >> std::ws, operation, ':') >> index;
  const TF_Output tensor{TF_GraphOperationByName(graph, operation.c_str()), index};
  if (!names || !tensor.oper) fail("assets.extra/tensors.txt does not name the model's tensors");
  return tensor;
}

}  // namespace

int main(int argc, char** argv) {
  if (argc != 4) fail("usage: serve BLOCKSPARSE_LIBRARY MODEL TEXT");
  TF_Status* status = TF_NewStatus();
  TF_LoadLibrary(argv[1], status);  // registers the ops
  check(status);

  TF_Graph* graph = TF_NewGraph();
  const char* tag = "serve";
  TF_Session* session = TF_LoadSessionFromSavedModel(TF_NewSessionOptions(), nullptr, argv[2], &tag,
                                                     1, graph, nullptr, status);
  check(status);
  std::ifstream names(std::string(argv[2]) + "/assets.extra/tensors.txt");
  const TF_Output input = next_tensor(graph, names), output = next_tensor(graph, names);

  TF_TString string;
  TF_TString_Init(&string);
  TF_TString_AssignView(&string, argv[3], std::strlen(argv[3]));
  TF_Tensor* text = TF_NewTensor(
      TF_STRING, nullptr, 0, &string, sizeof string, [](void*, size_t, void*) {}, nullptr);
  TF_Tensor* encoding = nullptr;
  TF_SessionRun(session, nullptr, &input, &text, 1, &output, &encoding, 1, nullptr, 0, nullptr,
                status);
  check(status);

  const auto* values = static_cast<const float*>(TF_TensorData(encoding));
  for (int64_t at = 0; at < TF_TensorElementCount(encoding); ++at)
    std::printf("%s%.6f", at ? " " : "", values[at]);
  std::printf("\n");
  TF_DeleteSession(session, status);
}
