#include "interpreter.h"

#include <dlfcn.h>
#include <signal.h>
#include <unistd.h>

#include <filesystem>
#include <optional>

#include "build_config.h"  // written by `lesioncap sdk`

namespace lesioncap {
namespace {

PyObject* bridge_module = nullptr;

std::filesystem::path library_with(const void* symbol) {
  Dl_info info{};
  return dladdr(symbol, &info) && info.dli_fname ? info.dli_fname : "";
}

// A device ships its environment as `python`, beside the library's folder. Otherwise it is the one that built this.
std::string find_python() {
  std::error_code ignored;
  auto library = std::filesystem::absolute(library_with(&bridge_module), ignored).lexically_normal();
  auto shipped = library.parent_path().parent_path() / "python/bin/python3";
  for (const std::string& path : {shipped.string(), std::string(LESIONCAP_PYTHON)}) {
    if (access(path.c_str(), X_OK) == 0) return path;
  }
  throw Failure{LESIONCAP_ENVIRONMENT_ERROR, "There is no Python at " + shipped.string() + " or " LESIONCAP_PYTHON "."};
}

void require(PyStatus status) {
  if (PyStatus_Exception(status)) {
    throw Failure{LESIONCAP_ENVIRONMENT_ERROR, std::string("Python did not start: ") + (status.err_msg ?: "no reason")};
  }
}

// An isolated interpreter reads no PYTHON* variable, and leaves the locale and C's streams alone.
void initialise() {
  const std::string python = find_python();
  // Extension modules expect Python's symbols to be global, which they are not when a host such as Mono loads us.
  dlopen(library_with(reinterpret_cast<void*>(&Py_IsInitialized)).c_str(), RTLD_NOW | RTLD_GLOBAL | RTLD_NOLOAD);
  PyPreConfig first;
  PyPreConfig_InitIsolatedConfig(&first);
  first.utf8_mode = 1;
  require(Py_PreInitialize(&first));

  PyConfig config;
  PyConfig_InitIsolatedConfig(&config);
  std::unique_ptr<PyConfig, void (*)(PyConfig*)> cleared(&config, PyConfig_Clear);
  config.isolated = 0;  // which would overrule the next
  config.user_site_directory = LESIONCAP_USER_SITE;
  require(PyConfig_SetBytesString(&config, &config.executable, python.c_str()));
  require(Py_InitializeFromConfig(&config));

  // Importing `signal` takes SIGINT whatever the configuration says, so that is done now, and undone.
  struct sigaction interrupt {};
  sigaction(SIGINT, nullptr, &interrupt);
  PyRun_SimpleString("import os, signal, sys; sys.stdout = sys.stderr = open(os.devnull, 'w', errors='ignore')");
  sigaction(SIGINT, &interrupt, nullptr);
  PyEval_SaveThread();
}

// Takes the exception that has been raised.
Object raised() {
  PyObject *type, *value, *traceback;
  PyErr_Fetch(&type, &value, &traceback);
  PyErr_NormalizeException(&type, &value, &traceback);
  Py_XDECREF(type);
  Py_XDECREF(traceback);
  return Object(value);
}

std::optional<Failure> start() try {
  if (!Py_IsInitialized()) initialise();  // the host may be a Python program itself
  std::optional<Failure> failure;
  const PyGILState_STATE state = PyGILState_Ensure();
  // OpenCV's loader changes this variable, and the host's child processes would inherit that.
  const char* name = "LD_LIBRARY_PATH";
  const auto before = getenv(name) ? std::optional<std::string>(getenv(name)) : std::nullopt;
  bridge_module = PyImport_ImportModule("lesioncap.sdk.native.bridge");
  before ? setenv(name, before->c_str(), 1) : unsetenv(name);
  if (!bridge_module) {
    const Object text(PyObject_Str(raised().get()));
    const char* reason = text ? PyUnicode_AsUTF8(text.get()) : nullptr;
    failure = {LESIONCAP_ENVIRONMENT_ERROR, std::string("Python cannot import lesioncap: ") + (reason ?: "no reason")};
    PyErr_Clear();
  }
  PyGILState_Release(state);
  return failure;
} catch (const Failure& failure) {
  return failure;
}

}  // namespace

Python::Python() {
  static const auto* failure = new std::optional<Failure>(start());  // never destroyed, as threads may outlive main
  if (*failure) throw **failure;
  state_ = PyGILState_Ensure();
}

PyObject* bridge() { return bridge_module; }

Object checked(PyObject* object) {
  if (object) return Object(object);
  const Object exception = raised();
  const Object described(PyObject_CallMethod(bridge_module, "describe", "(O)", exception ? exception.get() : Py_None));
  lesioncap_code code;
  const char* sentence;
  if (described && PyArg_ParseTuple(described.get(), "iy", &code, &sentence)) throw Failure{code, sentence};
  PyErr_Clear();
  throw Failure{LESIONCAP_INTERNAL_ERROR, "lesioncap failed, and could not say why."};
}

}  // namespace lesioncap
