// Lets other Python threads run while a kernel does.
#pragma once

#include <Python.h>
#include <unistd.h>

namespace blocksparse {

class WithoutPythonLock {
 public:
  WithoutPythonLock() : state_(PyEval_SaveThread()) {}
  WithoutPythonLock(const WithoutPythonLock&) = delete;

  // An interpreter that is exiting ends a daemon thread here by unwinding it, which would abort the
  // process. The thread sleeps instead.
  ~WithoutPythonLock() {
    try {
      PyEval_RestoreThread(state_);
    } catch (...) {
      for (;;) pause();
    }
  }

 private:
  PyThreadState* state_;
};

}  // namespace blocksparse
