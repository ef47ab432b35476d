// student_ext._native. Importing it registers the ops; it also tells Python how to size buffers.
#define PY_SSIZE_T_CLEAN
#include <Python.h>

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
  return Py_BuildValue("{sLsLsLsLsLsLsL}", "part", Long{Bytes::part}, "found", Long{Bytes::found},
                       "padding", Long{Bytes::message_fixed}, "row", Long{Bytes::row}, "slot",
                       Long{Bytes::slot}, "class", Long{Bytes::per_class}, "fixed",
                       Long{Bytes::fixed});
}

bool add(PyObject* module, const char* name, PyObject* value) {
  const int status = PyModule_AddObjectRef(module, name, value);
  Py_XDECREF(value);
  return status == 0;
}

PyMethodDef functions[] = {
#ifdef STUDENT_WITH_CUDA
    {"why_cuda_is_unusable",
     [](PyObject*, PyObject*) {
       return PyUnicode_FromString(student::cuda::why_unusable().c_str());
     },
     METH_NOARGS, nullptr},
    {"most_flash_dim",
     [](PyObject*, PyObject* device) -> PyObject* {
       try {
         return PyLong_FromLong(student::cuda::most_flash_dim(int(PyLong_AsLong(device))));
       } catch (const std::exception& error) {
         return PyErr_Format(PyExc_RuntimeError, "%s", error.what());
       }
     },
     METH_O, nullptr},
#endif
    {}};

}  // namespace

PyMODINIT_FUNC PyInit__native() {
  static PyModuleDef definition = {PyModuleDef_HEAD_INIT, "_native", nullptr, -1, functions};
  PyObject* module = PyModule_Create(&definition);
  if (module && add(module, "FLOAT", bytes_of<float>()) &&
      add(module, "DOUBLE", bytes_of<double>()) &&
      add(module, "TERMS", PyUnicode_FromString(student::kTermNames)) &&
      add(module, "NUMBERS", PyUnicode_FromString(student::kSpecNames)) &&
      add(module, "NUMBERS_FORMAT", PyUnicode_FromString(student::kNumbersFormat)) &&
      add(module, "PITCH", PyLong_FromLongLong(student::kPitch)) &&
      add(module, "CUDA_SPARE_ROWS", PyLong_FromLongLong(student::kCudaSpareRows))) {
    return module;
  }
  Py_XDECREF(module);
  return nullptr;
}
