// student_ext._native. Importing it registers the ops; it also tells Python their buffer's size.
#define PY_SSIZE_T_CLEAN
#include <Python.h>

#include "footprint.h"

namespace {

using namespace student;

// Takes the packed Numbers, D, the Dtypes of the means and the sums, whether the target is dense,
// whether the tensors are on a GPU, and its index. Returns the first eight fields of Footprint.
PyObject* footprint(PyObject*, PyObject* arguments) try {
  const char* packed;
  Py_ssize_t size, dim;
  int means, wide, dense, on_gpu, index;
  if (!PyArg_ParseTuple(arguments, "y#niippi", &packed, &size, &dim, &means, &wide, &dense, &on_gpu,
                        &index)) {
    return nullptr;
  }
  Numbers numbers{};
  memcpy(&numbers, packed, std::min(size_t(size), sizeof numbers));
  const auto of = [&](auto zero) {
    auto p = problem_from<decltype(zero)>(numbers, on_gpu);
    p.dim = dim;
    p.means.dtype = Dtype(means);
    p.dense.data = dense ? &zero : nullptr;  // only its presence counts
    return footprint_of(p, numbers, {bool(on_gpu), index});
  };
  const Footprint f = Dtype(wide) == Dtype::kF64 ? of(0.0) : of(0.0f);
  using Long = long long;
  return Py_BuildValue("LLLLLLLL", Long{f.fixed}, Long{f.per_row}, Long{f.per_label},
                       Long{f.per_class}, Long{f.step}, Long{f.cell_bytes}, Long{f.room},
                       Long{f.room_per_row});
} catch (const std::exception& error) {
  return PyErr_Format(PyExc_RuntimeError, "%s", error.what());
}

bool add(PyObject* module, const char* name, PyObject* value) {
  const int status = PyModule_AddObjectRef(module, name, value);
  Py_XDECREF(value);
  return status == 0;
}

PyMethodDef functions[] = {
    {"footprint", footprint, METH_VARARGS, nullptr},
#ifdef STUDENT_WITH_CUDA
    {"why_cuda_is_unusable",
     [](PyObject*, PyObject*) { return PyUnicode_FromString(cuda::why_unusable().c_str()); },
     METH_NOARGS, nullptr},
#endif
    {}};

}  // namespace

PyMODINIT_FUNC PyInit__native() {
  static PyModuleDef definition = {PyModuleDef_HEAD_INIT, "_native", nullptr, -1, functions};
  PyObject* module = PyModule_Create(&definition);
  if (module && add(module, "NAMES", PyUnicode_FromFormat("%s %s", kTermNames, kNumbersNames)) &&
      add(module, "NUMBERS_FORMAT", PyUnicode_FromString(kNumbersFormat))) {
    return module;
  }
  Py_XDECREF(module);
  return nullptr;
}
