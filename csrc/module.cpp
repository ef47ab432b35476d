// student_ext._native. Importing it registers the ops; it also tells Python how to size buffers,
// and has the step of a small head.
#define PY_SSIZE_T_CLEAN
#include <Python.h>

#include <exception>
#include <string>

#include "cpu/small_products.h"
#include "cpu/step.h"
#include "layout.h"
#include "numbers.h"
#ifdef STUDENT_WITH_CUDA
#include "cuda/kernels.h"
#endif

namespace {

template <class T>
PyObject* bytes_of() {
  using Bytes = student::Bytes<T>;
  using Long = long long;
  return Py_BuildValue("LLLLLLL", Long{Bytes::part}, Long{Bytes::found}, Long{Bytes::message_fixed},
                       Long{Bytes::row}, Long{Bytes::slot}, Long{Bytes::per_class},
                       Long{Bytes::fixed});
}

bool add(PyObject* module, const char* name, PyObject* value) {
  const int status = PyModule_AddObjectRef(module, name, value);
  Py_XDECREF(value);
  return status == 0;
}

// step(integers, reals, (B, K, D, T), addresses): the seven inputs, the loss, the three gradients,
// with 0 for an absent one. As an op, its dispatch would take a third of its time.
PyObject* step(PyObject*, PyObject* arguments) {
  using namespace student;
  const char *integers, *reals;
  Py_ssize_t integer_bytes, real_bytes;
  long long batch, classes, dim;
  int given;
  void* at[11];
  PyObject* addresses;
  if (!PyArg_ParseTuple(arguments, "y#y#(LLLi)O!", &integers, &integer_bytes, &reals, &real_bytes,
                        &batch, &classes, &dim, &given, &PyList_Type, &addresses)) {
    return nullptr;
  }
  for (int i = 0; i < 11; ++i) {
    PyObject* address = PyList_GetItem(addresses, i);
    if (!address || (!(at[i] = PyLong_AsVoidPtr(address)) && PyErr_Occurred())) return nullptr;
  }
  const auto floats = [&](int i) { return static_cast<float*>(at[i]); };
  const auto rows = [&](int i, int64_t width) { return Matrix{at[i], Dtype::kF32, width}; };

  std::string error;
  PyThreadState* python = PyEval_SaveThread();
  try {
    const int64_t* n = reinterpret_cast<const int64_t*>(integers);
    Problem<float> p = problem_from<float>(n, integer_bytes / 8,
                                           reinterpret_cast<const double*>(reals), real_bytes / 8);
    p.batch = batch, p.classes = classes, p.dim = dim, p.given = given;
    p.features = rows(0, dim);
    p.means = rows(1, dim);
    p.dof = floats(2);
    p.labels = static_cast<int64_t*>(at[3]);
    if (p.labels) {
      p.weights = floats(4);
    } else {
      p.dense = rows(4, classes);
    }
    p.class_weight = floats(5);
    p.uniforms = floats(6);
    p.loss = floats(7);
    cpu::step(p, {nullptr, rows(8, dim), rows(9, dim), floats(10)}, n[kScratch]);
  } catch (const std::exception& exception) {
    error = exception.what();
  }
  PyEval_RestoreThread(python);
  if (!error.empty()) return PyErr_Format(PyExc_RuntimeError, "%s", error.c_str());
  return Py_BuildValue("");
}

PyMethodDef functions[] = {{"step", step, METH_VARARGS, nullptr},
#ifdef STUDENT_WITH_CUDA
                           {"why_cuda_is_unusable",
                            [](PyObject*, PyObject*) {
                              return PyUnicode_FromString(student::cuda::why_unusable().c_str());
                            },
                            METH_NOARGS, nullptr},
#endif
                           {}};

}  // namespace

PyMODINIT_FUNC PyInit__native() {
  static PyModuleDef definition = {PyModuleDef_HEAD_INIT, "_native", nullptr, -1, functions};
  PyObject* module = PyModule_Create(&definition);
  if (module && add(module, "FLOAT_BYTES", bytes_of<float>()) &&
      add(module, "DOUBLE_BYTES", bytes_of<double>()) &&
      add(module, "SMALL_WORK", PyLong_FromLongLong(student::cpu::kSmallWork)) &&
      add(module, "PITCH", PyLong_FromLongLong(student::kPitch)) &&
      add(module, "CUDA_SPARE_ROWS", PyLong_FromLongLong(student::kCudaSpareRows))) {
    return module;
  }
  Py_XDECREF(module);
  return nullptr;
}
