// Converters for PyArg_ParseTuple's "O&". Pointers arrive as integers, which Python has checked.
#pragma once

#include <Python.h>

#include <cstring>

#include "problem.h"

namespace hsic {

inline int to_pointer(PyObject* object, void* out) {
  void* const pointer = PyLong_AsVoidPtr(object);
  std::memcpy(out, &pointer, sizeof pointer);
  return pointer || !PyErr_Occurred();
}

inline int to_kernel(PyObject* object, void* out) {
  Kernel& k = *static_cast<Kernel*>(out);
  PyObject *factors, *owner;
  if (!PyArg_ParseTuple(object, "iiddO!(O&O&O&)O", &k.metric, &k.function, &k.halfway, &k.harmless,
                        &PyTuple_Type, &factors, to_pointer, &k.table.octaves, to_pointer,
                        &k.table.singles, to_pointer, &k.table.doubles, &owner))
    return 0;
  k.scales = int(std::min<Index>(PyTuple_Size(factors), kMostScales));
  for (int i = 0; i < k.scales; ++i) k.factors[i] = PyFloat_AsDouble(PyTuple_GetItem(factors, i));
  return !PyErr_Occurred();
}

inline int to_operand(PyObject* object, void* out) {
  Operand& x = *static_cast<Operand*>(out);
  return PyArg_ParseTuple(object, "iLLLLLLO&ipp", &x.type, &x.count, &x.n, &x.d, &x.batch_stride,
                          &x.row_stride, &x.col_stride, to_kernel, &x.kernel, &x.bandwidth,
                          &x.needs_grad, &x.needs_sigma_grad);
}

inline int to_problem(PyObject* object, void* out) {
  Problem& p = *static_cast<Problem*>(out);
  return PyArg_ParseTuple(object, "iO&O&ppLL", &p.mode, to_operand, &p.operands[0], to_operand,
                          &p.operands[1], &p.unbiased, &p.is_double, &p.tiles.part, &p.tiles.parts);
}

// Two of Data, from (x, sigma_x, y, sigma_y). A sigma is None, a float, the address of a tensor, or
// the addresses of a sample and its slots.
inline int to_data(PyObject* object, void* out) {
  for (int side = 0; side < 2; ++side) {
    Data& x = static_cast<Data*>(out)[side] = {};
    PyObject* const sigma = PyTuple_GetItem(object, 2 * side + 1);
    if (!sigma || !to_pointer(PyTuple_GetItem(object, 2 * side), &x.rows)) return 0;
    x.sample = x.rows;
    if (PyFloat_CheckExact(sigma)) {
      x.sigma = PyFloat_AsDouble(sigma);
    } else if (PyLong_CheckExact(sigma)) {
      if (!to_pointer(sigma, &x.sigmas)) return 0;
    } else if (sigma != Py_None) {
      if (!PyArg_ParseTuple(sigma, "O&O&", to_pointer, &x.sample, to_pointer, &x.slots)) return 0;
    }
  }
  return 1;
}

// Two of Gradient, from a list of the addresses for x, y, sigma_x and sigma_y.
inline int to_gradients(PyObject* object, void* out) {
  for (int side = 0; side < 2; ++side) {
    Gradient& to = static_cast<Gradient*>(out)[side];
    PyObject* const sigma = PyList_GetItem(object, 2 + side);
    if (!sigma || !to_pointer(sigma, &to.sigma)) return 0;
    if (!to_pointer(PyList_GetItem(object, side), &to.data)) return 0;
  }
  return 1;
}

// A compiled program travels through Python as its bytes.
template <class Program>
PyObject* from_program(const Program& program) {
  return PyBytes_FromStringAndSize(reinterpret_cast<const char*>(&program), sizeof program);
}

template <class Program>
int to_program(PyObject* object, void* out) {
  const char* const bytes = PyBytes_AsString(object);
  if (bytes) std::memcpy(out, bytes, sizeof(Program));
  return bytes != nullptr;
}

inline int to_bank(PyObject* object, void* out) {
  Bank& b = *static_cast<Bank*>(out);
  return PyArg_ParseTuple(object, "O&iLLLO&iiO&d", to_pointer, &b.queue, &b.type, &b.classes, &b.n,
                          &b.d, to_pointer, &b.gram_sum, &b.digits, &b.lowest, to_kernel, &b.kernel,
                          &b.inverse);
}

}  // namespace hsic
