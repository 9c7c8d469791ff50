// The Python interpreter that the library hosts, and calls into bridge.py.
#pragma once

#define PY_SSIZE_T_CLEAN
#include <Python.h>

#include <memory>
#include <string>

#include "lesioncap.h"

namespace lesioncap {

struct Failure {
  lesioncap_code code;
  std::string sentence;
};

struct Release {
  void operator()(PyObject* object) const { Py_DECREF(object); }
};
using Object = std::unique_ptr<PyObject, Release>;

// Holds the GIL while it lives. The first one starts the interpreter, which then runs until the process ends.
class Python {
 public:
  Python();
  ~Python() { PyGILState_Release(state_); }
  Python(const Python&) = delete;
  Python& operator=(const Python&) = delete;

 private:
  PyGILState_STATE state_;
};

// Takes a new reference. For null, it throws the Failure that the raised exception stands for.
Object checked(PyObject* object);

PyObject* bridge();

// Calls a function of bridge.py, with arguments as Py_BuildValue takes them.
template <typename... Arguments>
Object call(const char* function, const char* format, Arguments... arguments) {
  return checked(PyObject_CallMethod(bridge(), function, format, arguments...));
}

}  // namespace lesioncap
