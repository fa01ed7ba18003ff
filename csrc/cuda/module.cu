// The Python module, on the stable ABI and with a static CUDA runtime, so it loads without a
// driver.
//
// Each function whose first argument is a stream queues one whole pass on the current device, and
// returns without waiting. hsic_kernels has checked every pointer.
#include "../shared/python.h"
#include "bank.h"
#include "call.h"

namespace {

using namespace hsic;
using namespace hsic::gpu;

int to_resources(PyObject* object, void* out) {
  Resources& resources = *static_cast<Resources*>(out);
  return PyArg_ParseTuple(object, "LLL", &resources.budget, &resources.blocks, &resources.columns);
}

PyObject* none_or_error(cudaError_t status) {
  if (status == cudaSuccess) return Py_BuildValue("");
  return PyErr_Format(PyExc_RuntimeError, "CUDA error in hsic_kernels: %s (%s)",
                      cudaGetErrorString(status), cudaGetErrorName(status));
}

// Calls pass(launcher) with a launcher that only counts.
template <class F>
Index scratch_bytes(Resources resources, F pass) {
  Index bytes = 1;
  pass(Launcher(nullptr, resources, nullptr, &bytes));
  return bytes;
}

// Calls pass(launcher) without the GIL.
template <class F>
PyObject* launch(cudaStream_t stream, Resources resources, char* scratch, F pass) {
  Index bytes = 1;
  cudaError_t status = cudaSuccess;
  PyThreadState* const state = PyEval_SaveThread();
  try {
    pass(Launcher(stream, resources, scratch, &bytes));
  } catch (const Failure& failure) {
    status = failure.status;
  }
  HSIC_FENCE(scratch, bytes, bytes);
  PyEval_RestoreThread(state);
  return none_or_error(status);
}

// The first arguments of a pass that has no program, and so asks for its scratch as it goes.
struct Context {
  cudaStream_t stream;
  Resources resources;
  PyObject* allocate;  // From a number of bytes to an address.

  template <class F>
  PyObject* run(F pass) const {
    PyObject* const address = PyObject_CallFunction(allocate, "L", scratch_bytes(resources, pass));
    char* scratch = nullptr;
    const bool allocated = address && to_pointer(address, &scratch);
    Py_XDECREF(address);
    return allocated ? launch(stream, resources, scratch, pass) : nullptr;
  }
};

template <class... Rest>
bool parse(PyObject* arguments, Context& context, const char* format, Rest... rest) {
  char whole[32];
  PyOS_snprintf(whole, sizeof whole, "O&O&O%s", format);
  return PyArg_ParseTuple(arguments, whole, to_pointer, &context.stream, to_resources,
                          &context.resources, &context.allocate, rest...);
}

// Returns the program, and the bytes of its workspace and of its forward and its backward scratch.
PyObject* compile(PyObject*, PyObject* arguments) {
  Problem problem;
  Resources resources;
  if (!PyArg_ParseTuple(arguments, "O&O&", to_problem, &problem, to_resources, &resources))
    return nullptr;
  const Program program(problem, resources);
  // Counting follows no pointer, but null ones steer it.
  double* const any = reinterpret_cast<double*>(WorkspaceLayout::kAlignment);
  const Data data[2] = {};
  Gradient to[2];
  for (int side = 0; side < 2; ++side) {
    const Operand& x = problem.operands[side];
    to[side] = {x.needs_grad ? any : nullptr, x.needs_sigma_grad ? any : nullptr};
  }
  const Call call(program, any, data);
  const Index forward =
      scratch_bytes(resources, [&](Launcher to_count) { call.forward(any, to_count); });
  const Index backward = scratch_bytes(resources, [&](Launcher to_count) {
    if (problem.is_differentiated()) call.backward(any, to, to_count);
  });
  return Py_BuildValue("NLLL", from_program(program), program.layout.bytes, forward, backward);
}

// Backward if there are gradients, and then `output` is its own gradient.
PyObject* run_program(PyObject*, PyObject* arguments) {
  cudaStream_t stream;
  Program program;
  void *workspace, *output;
  Data data[2];
  char* scratch;
  Gradient gradients[2] = {};
  if (!PyArg_ParseTuple(arguments, "O&O&O&O&O&O&|O&", to_pointer, &stream, to_program<Program>,
                        &program, to_pointer, &workspace, to_data, data, to_pointer, &scratch,
                        to_pointer, &output, to_gradients, gradients))
    return nullptr;
  const Call call(program, workspace, data);
  const bool is_backward = gradients[0].wanted() || gradients[1].wanted();
  return launch(stream, program.resources, scratch, [&](const Launcher& launcher) {
    is_backward ? call.backward(output, gradients, launcher) : call.forward(output, launcher);
  });
}

PyObject* gram_block(PyObject*, PyObject* arguments) {
  Context context;
  Problem problem;
  Data data[2];
  Window w;
  if (!parse(arguments, context, "O&O&LLLLO&", to_problem, &problem, to_data, data, &w.top,
             &w.bottom, &w.left, &w.right, to_pointer, &w.numbers.data))
    return nullptr;
  w.numbers.is_double = problem.is_double;
  // A store would hold the whole matrix, so only a block that is all of it may take one.
  const bool is_whole = w.top == 0 && w.bottom == problem.n();
  const Program program(problem, context.resources, is_whole);
  return context.run([&](Launcher launcher) {
    char* const workspace = launcher.take<char>(program.layout.bytes);
    Call(program, workspace, data).gram_block(w, launcher);
  });
}

PyObject* rebuild(PyObject*, PyObject* arguments) {
  Context context;
  Bank bank;
  if (!parse(arguments, context, "O&", to_bank, &bank)) return nullptr;
  return context.run([&](const Launcher& launcher) { bank_rebuild(bank, launcher); });
}

PyObject* enqueue(PyObject*, PyObject* arguments) {
  Context context;
  Bank bank;
  Arrivals a{};
  if (!parse(arguments, context, "O&O&O&O&L", to_bank, &bank, to_pointer, &a.cursor, to_pointer,
             &a.rows, to_pointer, &a.labels, &a.count))
    return nullptr;
  return context.run([&](const Launcher& launcher) { bank_enqueue(bank, a, launcher); });
}

PyObject* mean(PyObject*, PyObject* arguments) {
  Context context;
  Bank bank;
  Index size;
  double* matrix;
  if (!parse(arguments, context, "O&LO&", to_bank, &bank, &size, to_pointer, &matrix))
    return nullptr;
  return context.run([&](const Launcher& launcher) { bank_mean(bank, size, matrix, launcher); });
}

// Raises unless there is a driver that is new enough, and code for the current device.
PyObject* probe(PyObject*, PyObject*) {
  cudaFuncAttributes attributes;
  return none_or_error(cudaFuncGetAttributes(&attributes, run<Read>));
}

PyObject* runtime_version(PyObject*, PyObject*) { return PyLong_FromLong(CUDART_VERSION); }

PyMethodDef methods[] = {
    {"compile", compile, METH_VARARGS, nullptr},
    {"run", run_program, METH_VARARGS, nullptr},
    {"gram_block", gram_block, METH_VARARGS, nullptr},
    {"bank_rebuild", rebuild, METH_VARARGS, nullptr},
    {"bank_enqueue", enqueue, METH_VARARGS, nullptr},
    {"bank_mean", mean, METH_VARARGS, nullptr},
    {"probe", probe, METH_NOARGS, nullptr},
    {"runtime_version", runtime_version, METH_NOARGS, nullptr},
    {},
};

}  // namespace

PyMODINIT_FUNC PyInit__cuda() {
  static PyModuleDef definition = {
      PyModuleDef_HEAD_INIT, "_cuda", nullptr, 0, methods, {}, {}, {}, {}};
  return PyModuleDef_Init(&definition);
}
