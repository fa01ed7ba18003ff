// The Python module, on the stable ABI. setup.py compiles it once for each instruction set, into
// separate libraries, so that no linker can mix their code. HSIC_MODULE is the name of this one.
//
// Pointers arrive as integers, which hsic_kernels has checked.
#include "../shared/python.h"
#include "bank.h"
#include "call.h"
#include "linear_call.h"
#include "permuted.h"

#if defined(__linux__)
#include <sys/syscall.h>
#include <unistd.h>
#elif defined(__APPLE__)
#include <pthread.h>
#endif

namespace {

using namespace hsic;

// A workspace is the address of a tensor, or a capsule from `allocate`.
int to_workspace(PyObject* object, void* out) {
  if (PyLong_CheckExact(object)) return to_pointer(object, out);
  const auto* const memory =
      static_cast<MemoryPool::Memory*>(PyCapsule_GetPointer(object, nullptr));
  if (memory) *static_cast<void**>(out) = memory->data.get();
  return memory != nullptr;
}

int to_strip(PyObject* object, void* out) {
  Strip& strip = *static_cast<Strip*>(out);
  return PyArg_ParseTuple(object, "O&LL", to_pointer, &strip.rows, &strip.top, &strip.height);
}

bool is_main_thread() {
#if defined(__linux__)
  return syscall(SYS_gettid) == getpid();
#elif defined(__APPLE__)
  return pthread_main_np();
#else
  return false;
#endif
}

// For Interruption. No other thread than the main one would run a handler.
bool run_signal_handlers(void* state) {
  if (!is_main_thread()) return false;
  const FlushDenormals as_the_caller_had_it(caller_flushes);
  PyEval_RestoreThread(static_cast<PyThreadState*>(state));
  const bool raised = PyErr_CheckSignals() != 0;
  PyEval_SaveThread();
  return raised;
}

PyObject* out_of_memory() {
  PyErr_SetString(PyExc_MemoryError, "hsic_kernels could not allocate its scratch");
  return nullptr;
}

// Calls body() without the GIL. Returns None, or null with a Python exception set.
template <class F>
PyObject* run(F body) {
  bool done = false;
  PyThreadState* const state = PyEval_SaveThread();
  Interruption interruption(run_signal_handlers, state);
  const ThreadContext outer = this_thread;  // A signal handler may call the kernels too.
  try {
    this_thread = {0, &MemoryPool::of_thread(), &interruption};
    caller_flushes = FlushDenormals::is_on();
    const FlushDenormals flush(true);
    body();
    done = true;
  } catch (const Interrupted&) {
  } catch (const std::exception&) {  // Nothing else but allocation throws.
  }
  this_thread = outer;
  PyEval_RestoreThread(state);
  if (interruption.raised()) return nullptr;
  return done ? Py_BuildValue("") : out_of_memory();
}

// Returns the program, and the size of its workspace in bytes.
PyObject* compile(PyObject*, PyObject* arguments) {
  Problem problem;
  Index block, kept_bytes;
  if (!PyArg_ParseTuple(arguments, "O&LL", to_problem, &problem, &block, &kept_bytes))
    return nullptr;
  const Program program(problem, block, kept_bytes);
  return Py_BuildValue("NL", from_program(program), program.layout.bytes);
}

// The memory goes to the pool of whichever thread drops the capsule.
void release(PyObject* capsule) {
  const std::unique_ptr<MemoryPool::Memory> memory(
      static_cast<MemoryPool::Memory*>(PyCapsule_GetPointer(capsule, nullptr)));
  MemoryPool::of_thread().give(std::move(*memory));
}

PyObject* allocate(PyObject*, PyObject* size) {
  const std::size_t bytes = PyLong_AsSize_t(size);
  if (PyErr_Occurred()) return nullptr;
  try {
    auto memory = std::make_unique<MemoryPool::Memory>(MemoryPool::of_thread().take(bytes, 0));
    PyObject* const capsule = PyCapsule_New(memory.get(), nullptr, release);
    if (capsule) memory.release();
    return capsule;
  } catch (const std::bad_alloc&) {
    return out_of_memory();
  }
}

PyObject* forward(PyObject*, PyObject* arguments) {
  Program program;
  void *workspace, *output;
  Data data[2];
  int threads;
  if (!PyArg_ParseTuple(arguments, "O&O&O&iO&", to_program<Program>, &program, to_workspace,
                        &workspace, to_data, data, &threads, to_pointer, &output))
    return nullptr;
  return run([&] { Call(program, workspace, data, threads).forward(output); });
}

PyObject* backward(PyObject*, PyObject* arguments) {
  Program program;
  void *workspace, *grad_output;
  Data data[2];
  int threads;
  Gradient gradients[2];
  if (!PyArg_ParseTuple(arguments, "O&O&O&iO&O&", to_program<Program>, &program, to_workspace,
                        &workspace, to_data, data, &threads, to_pointer, &grad_output, to_gradients,
                        gradients))
    return nullptr;
  return run([&] { Call(program, workspace, data, threads).backward(grad_output, gradients); });
}

// Fills a vector from a list or a tuple, with a converter for each item.
template <class T, int (*Convert)(PyObject*, void*)>
int to_vector(PyObject* object, void* out) {
  auto& items = *static_cast<std::vector<T>*>(out);
  const Py_ssize_t size = PySequence_Size(object);
  if (size < 0) return 0;
  items.resize(size);
  for (Py_ssize_t i = 0; i < size; ++i) {
    PyObject* const item = PySequence_GetItem(object, i);
    const bool converted = item && Convert(item, &items[i]);
    Py_XDECREF(item);
    if (!converted) return 0;
  }
  return 1;
}

int to_layer(PyObject* object, void* out) {
  Layer& x = *static_cast<Layer*>(out);
  return PyArg_ParseTuple(object, "iLLLLLL", &x.type, &x.d, &x.row_stride, &x.col_stride, &x.tensor,
                          &x.offset, &x.gradient_offset);
}

int to_pair(PyObject* object, void* out) {
  LayerPairs::Pair& pair = *static_cast<LayerPairs::Pair*>(out);
  return PyArg_ParseTuple(object, "LL", &pair[0], &pair[1]);
}

constexpr auto to_pointers = to_vector<void*, to_pointer>;

int to_linear(PyObject* object, void* out) {
  return (*static_cast<void**>(out) = PyCapsule_GetPointer(object, nullptr)) != nullptr;
}

// Returns a capsule with a LinearProgram, and the size of its workspace in bytes.
PyObject* compile_linear(PyObject*, PyObject* arguments) try {
  std::vector<Layer> layers;
  std::vector<LayerPairs::Pair> pairs;
  Index n, each;
  int cka, unbiased, is_double, by_grams;
  if (!PyArg_ParseTuple(arguments, "O&O&LLpppp", to_vector<Layer, to_layer>, &layers,
                        to_vector<LayerPairs::Pair, to_pair>, &pairs, &n, &each, &cka, &unbiased,
                        &is_double, &by_grams))
    return nullptr;
  auto program = std::make_unique<LinearProgram>(
      LayerPairs(std::move(layers), pairs, n, each, cka, unbiased, is_double), by_grams);
  PyObject* const capsule = PyCapsule_New(program.get(), nullptr, [](PyObject* own) {
    delete static_cast<LinearProgram*>(PyCapsule_GetPointer(own, nullptr));
  });
  return capsule ? Py_BuildValue("NL", capsule, program.release()->workspace_bytes()) : nullptr;
} catch (const std::bad_alloc&) {
  return out_of_memory();
}

// Both passes return whether they were enough, as linear_call.h explains.
template <class F>
PyObject* run_linear(F pass) {
  bool enough = false;
  PyObject* const done = run([&] { enough = pass(); });
  Py_XDECREF(done);
  return done ? PyBool_FromLong(enough) : nullptr;
}

PyObject* linear_forward(PyObject*, PyObject* arguments) {
  const LinearProgram* program;
  void* workspace;
  std::vector<void*> tensors;
  int threads;
  LinearProgram::Results to;
  if (!PyArg_ParseTuple(arguments, "O&O&O&iO&O&O&", to_linear, &program, to_workspace, &workspace,
                        to_pointers, &tensors, &threads, to_pointer, &to.outputs, to_pointer,
                        &to.terms, to_pointer, &to.triangles))
    return nullptr;
  return run_linear([&] { return program->forward(workspace, tensors.data(), threads, to); });
}

PyObject* linear_backward(PyObject*, PyObject* arguments) {
  const LinearProgram* program;
  void *workspace, *grad_output;
  std::vector<void*> tensors, gradients;
  int threads;
  if (!PyArg_ParseTuple(arguments, "O&O&O&iO&O&", to_linear, &program, to_workspace, &workspace,
                        to_pointers, &tensors, &threads, to_pointer, &grad_output, to_pointers,
                        &gradients))
    return nullptr;
  return run_linear([&] {
    return program->backward(workspace, tensors.data(), threads, grad_output, gradients.data());
  });
}

PyObject* block_of_gram(PyObject*, PyObject* arguments) {
  Problem problem;
  Data data[2];
  int threads;
  Index top, bottom, left, right;
  void* out;
  if (!PyArg_ParseTuple(arguments, "O&O&iLLLLO&", to_problem, &problem, to_data, data, &threads,
                        &top, &bottom, &left, &right, to_pointer, &out))
    return nullptr;
  const Program program(problem, kTile, 0);
  const Block block{{top, bottom - top}, {left, right - left}, 0};
  return run([&] { Call(program, nullptr, data, threads).write_block(block, out); });
}

// The verdict of shared/accuracy.h, so that a test can hold it to the same rule in Python.
PyObject* judge(PyObject*, PyObject* arguments) {
  accuracy::Moments m;
  int cka;
  if (!PyArg_ParseTuple(arguments, "(dddddddddd)p", &m.n, &m.size, &m.cross, &m.centred[0],
                        &m.centred[1], &m.whole[0], &m.whole[1], &m.squared_terms, &m.roughness[0],
                        &m.roughness[1], &cka))
    return nullptr;
  const accuracy::Verdict holds = accuracy::judge(m, cka);
  return Py_BuildValue("ii", holds.value, holds.gradients);
}

PyObject* permuted_products(PyObject*, PyObject* arguments) {
  Strip k, l;
  Index n, count;
  const std::int32_t* permutations;
  int threads;
  double* totals;
  const float* means = nullptr;  // Only for a grid of bandwidths.
  if (!PyArg_ParseTuple(arguments, "O&O&LO&LiO&|O&", to_strip, &k, to_strip, &l, &n, to_pointer,
                        &permutations, &count, &threads, to_pointer, &totals, to_pointer, &means))
    return nullptr;
  if (means)
    return run([&] { add_permuted_grid(k, l, n, permutations, count, threads, totals, means); });
  return run([&] { add_permuted_products(k, l, n, permutations, count, threads, totals); });
}

PyObject* bank_rebuild(PyObject*, PyObject* arguments) {
  Bank bank;
  int threads;
  if (!PyArg_ParseTuple(arguments, "O&i", to_bank, &bank, &threads)) return nullptr;
  return run([&] { with_queues(bank, threads, [](const auto& queues) { queues.rebuild(); }); });
}

PyObject* bank_enqueue(PyObject*, PyObject* arguments) {
  Bank bank;
  int threads;
  std::int64_t *cursor, *labels;
  void* rows;
  Index count;
  if (!PyArg_ParseTuple(arguments, "O&iO&O&O&L", to_bank, &bank, &threads, to_pointer, &cursor,
                        to_pointer, &rows, to_pointer, &labels, &count))
    return nullptr;
  return run([&] {
    with_queues(bank, threads,
                [&](const auto& queues) { queues.enqueue(rows, labels, count, cursor); });
  });
}

PyObject* bank_mean(PyObject*, PyObject* arguments) {
  Bank bank;
  int threads;
  Index size;
  double* matrix;
  if (!PyArg_ParseTuple(arguments, "O&iLO&", to_bank, &bank, &threads, &size, to_pointer, &matrix))
    return nullptr;
  return run([&] {
    GramSum(bank).read(size, Estimator::of(size), ThreadPool::for_job(threads, 1, size, 0), matrix);
  });
}

// Which of the flags in setup.py this processor and its operating system can run, best first.
PyObject* instruction_sets(PyObject*, PyObject*) {
#if defined(__x86_64__)
  const bool avx2 = __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma");
  if (avx2 && __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512dq") &&
      __builtin_cpu_supports("avx512vl"))
    return Py_BuildValue("[sss]", "avx512", "avx2", "portable");
  if (avx2) return Py_BuildValue("[ss]", "avx2", "portable");
#endif
  return Py_BuildValue("[s]", "portable");
}

PyObject* threaded(PyObject*, PyObject*) {
#if defined(_OPENMP)
  return PyBool_FromLong(1);
#else
  return PyBool_FromLong(0);
#endif
}

PyMethodDef methods[] = {
    {"compile", compile, METH_VARARGS, nullptr},
    {"allocate", allocate, METH_O, nullptr},
    {"forward", forward, METH_VARARGS, nullptr},
    {"backward", backward, METH_VARARGS, nullptr},
    {"compile_linear", compile_linear, METH_VARARGS, nullptr},
    {"linear_forward", linear_forward, METH_VARARGS, nullptr},
    {"linear_backward", linear_backward, METH_VARARGS, nullptr},
    {"judge", judge, METH_VARARGS, nullptr},
    {"gram_block", block_of_gram, METH_VARARGS, nullptr},
    {"add_permuted_products", permuted_products, METH_VARARGS, nullptr},
    {"bank_rebuild", bank_rebuild, METH_VARARGS, nullptr},
    {"bank_enqueue", bank_enqueue, METH_VARARGS, nullptr},
    {"bank_mean", bank_mean, METH_VARARGS, nullptr},
    {"instruction_sets", instruction_sets, METH_NOARGS, nullptr},
    {"threaded", threaded, METH_NOARGS, nullptr},
    {},
};

}  // namespace

#define HSIC_QUOTE(name) #name
#define HSIC_DEFINE_MODULE(name) HSIC_DEFINE_EXPANDED(name)
#define HSIC_DEFINE_EXPANDED(name)                                                     \
  PyMODINIT_FUNC PyInit_##name() {                                                     \
    static PyModuleDef definition = {                                                  \
        PyModuleDef_HEAD_INIT, HSIC_QUOTE(name), nullptr, 0, methods, {}, {}, {}, {}}; \
    return PyModuleDef_Init(&definition);                                              \
  }

HSIC_DEFINE_MODULE(HSIC_MODULE)
