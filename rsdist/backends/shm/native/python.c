/* The core's functions for Python. backends/shm/core.pyi gives their arguments. */
#include <signal.h>
#include <stdlib.h>

#include "bindings.h"
#include "world.h"

static void free_rank(struct rank *rank) {
  PyBuffer_Release(&rank->memory);
  free(rank->call.endpoint), free(rank->transfers[0]), free(rank->transfers[1]);
  free(rank->mailbox), free(rank);
}

static void close_rank(PyObject *capsule) { free_rank(PyCapsule_GetPointer(capsule, NULL)); }

static PyObject *py_group_bytes(PyObject *, PyObject *args) {
  int size;
  if (!PARSE(args, "i", &size)) return NULL;
  return BUILD("n", channel_bytes(size) + channel_bytes(2 * size) + mailboxes_bytes(size));
}

static PyObject *py_open_rank(PyObject *, PyObject *args) {
  Py_buffer memory;
  int size, me, cores;
  if (!PARSE(args, "w*iii", &memory, &size, &me, &cores)) return NULL;
  struct rank *rank = malloc(sizeof *rank + size * sizeof(int));
  if (!rank) return PyBuffer_Release(&memory), PyErr_NoMemory();
  char *transfers = (char *)memory.buf + channel_bytes(size);
  rank->memory = memory, rank->cores = cores;
  rank->call = (struct call){open_endpoint(memory.buf, size, me), rank->members, size, me,
                             .waiter.oversubscribed = size > cores};
  for (int i = 0; i < size; i++) rank->members[i] = i;
  for (int i = 0; i < 2; i++) rank->transfers[i] = open_endpoint(transfers, 2 * size, 2 * me + i);
  rank->mailbox = open_mailbox(transfers + channel_bytes(2 * size), size, me);
  bool opened = rank->call.endpoint && rank->transfers[0] && rank->transfers[1] && rank->mailbox;
  return opened ? PyCapsule_New(rank, NULL, close_rank) : (free_rank(rank), PyErr_NoMemory());
}

/* The state of a thread that has given up the GIL, and what it calls while it waits. */
struct caller {
  PyThreadState *thread;
  PyObject *on_stall;
};

static bool gives_up(void *context, int member, bool first) {
  struct caller *caller = context;
  PyEval_RestoreThread(caller->thread);
  PyObject *result = _PyObject_CallFunction_SizeT(caller->on_stall, "ii", member, first);
  Py_DecRef(result);
  caller->thread = PyEval_SaveThread();
  return !result;
}

bool span_of(PyObject *array, int flags, struct span *span) {
  Py_buffer buffer = {0};
  if (array != &_Py_NoneStruct && PyObject_GetBuffer(array, &buffer, flags)) return false;
  *span = (struct span){buffer.buf, buffer.len};
  PyBuffer_Release(&buffer);
  return true;
}

static bool spans_of(PyObject *list, int flags, struct span *spans, int count) {
  for (int i = 0; i < count; i++) {
    PyObject *array = PyList_GetItem(list, i);
    if (!array || !span_of(array, flags, &spans[i])) return false;
  }
  return true;
}

PyObject *refuse(const char *why) {
  PyErr_SetString(PyExc_ValueError, why);
  return NULL;
}

enum status carry_out(struct call call, PyObject *on_stall, enum collective kind,
                      const struct span *in, const struct span *out, size_t setting) {
  struct caller caller = {PyEval_SaveThread(), on_stall};
  struct operand operand = {in[0].data, out[0].data, in[0].bytes};
  call.waiter.gives_up = gives_up, call.waiter.context = &caller;
  enum status status =
      kind == ALL_REDUCE       ? all_reduce(&call, &kernels[setting], &operand, 1)
      : kind == REDUCE_SCATTER ? reduce_scatter(&call, &kernels[setting], in, out[0].data)
      : kind == ALL_GATHER     ? all_gather(&call, in[0], out, setting)
                               : all_to_all(&call, in, out, setting);
  PyEval_RestoreThread(caller.thread);
  return status;
}

static PyObject *py_run(PyObject *, PyObject *args) {
  PyObject *capsule, *on_stall, *inputs, *outputs;
  ssize_t fingerprint, setting;
  enum collective kind;
  struct rank *rank;
  if (!PARSE(args, "OiOnOOn", &capsule, &kind, &on_stall, &fingerprint, &inputs, &outputs,
             &setting) || !(rank = PyCapsule_GetPointer(capsule, NULL)))
    return NULL;
  struct call call = rank->call;
  call.fingerprint = fingerprint;
  struct span in[call.size], out[call.size];
  bool reduces = kind == ALL_REDUCE || kind == REDUCE_SCATTER;
  bool scatters = kind == REDUCE_SCATTER || kind == ALL_TO_ALL;
  if (!spans_of(inputs, PyBUF_SIMPLE, in, scatters ? call.size : 1) ||
      !spans_of(outputs, PyBUF_WRITABLE, out, reduces ? 1 : call.size))
    return NULL;
  if (reduces && out[0].data && out[0].bytes != in[scatters ? call.rank : 0].bytes)
    return refuse("the result of a reduction must have its operand's size");
  enum status status = OUTDATED;
  /* A member that assumed something has given that up, and starts the call again. */
  while (status == OUTDATED) status = carry_out(call, on_stall, kind, in, out, setting);
  uint64_t waiting = take_waiting(&call);
  return status == ABORTED ? NULL : status == DONE ? PyLong_FromSize_t(waiting) : NONE;
}

static PyObject *py_transfer(PyObject *, PyObject *args) {
  PyObject *capsule, *on_stall, *array;
  int partner, receives;
  struct rank *rank;
  struct span in = {0}, outs[2] = {0};
  if (!PARSE(args, "OOipO", &capsule, &on_stall, &partner, &receives, &array) ||
      !(rank = PyCapsule_GetPointer(capsule, NULL)) ||
      !span_of(array, receives ? PyBUF_WRITABLE : PyBUF_SIMPLE, receives ? &outs[1] : &in))
    return NULL;
  int members[] = {2 * rank->call.rank + receives, 2 * partner + !receives};
  struct call call = {rank->transfers[receives], members, 2, 0,
                      .waiter.oversubscribed = 2 * rank->call.size > rank->cores};
  return carry_out(call, on_stall, ALL_GATHER, &in, outs, in.bytes + outs[1].bytes) ? NULL : NONE;
}

static PyObject *py_combine(PyObject *, PyObject *args) {
  PyObject *arrays, *result;
  int kernel;
  if (!PARSE(args, "iO!O", &kernel, &PyList_Type, &arrays, &result)) return NULL;
  int count = PyList_Size(arrays);
  struct span in[count], out;
  const char *parts[count];
  if (!span_of(result, PyBUF_WRITABLE, &out) || !spans_of(arrays, PyBUF_SIMPLE, in, count))
    return NULL;
  for (int i = 0; i < count; i++) {
    parts[i] = in[i].data;
    if (in[i].bytes != out.bytes) return refuse("the arrays of a reduction must have one size");
  }
  PyThreadState *thread = PyEval_SaveThread();
  fastest(&kernels[kernel])(out.data, NULL, parts, count, out.bytes);
  PyEval_RestoreThread(thread);
  return NONE;
}

static PyObject *py_channel_bytes(PyObject *, PyObject *args) {
  int members;
  return PARSE(args, "i", &members) ? BUILD("n", channel_bytes(members)) : NULL;
}

/* Takes over both. NULL after an error. */
static PyObject *append(PyObject *list, PyObject *item) {
  if (!list || !item || PyList_Append(list, item)) Py_DecRef(list), list = NULL;
  Py_DecRef(item);
  return list;
}

static PyObject *py_kernel_names(PyObject *, PyObject *) {
  PyObject *names = PyList_New(0);
  for (int i = 0; i < kernel_count; i++) names = append(names, BUILD("s", kernels[i].name));
  return names;
}

static PyObject *py_compiled_tallies(PyObject *, PyObject *) {
  PyObject *sums = PyList_New(0);
  for (struct tally *each = compiled_tallies; each < compiled_tallies + TALLY_KINDS; each++)
    sums = append(sums, BUILD("KKKK", each->calls, each->bytes, each->waiting, each->moving));
  return sums;
}

/* Compiled steps */

static Py_buffer world_memory;

static PyObject *py_open_world(PyObject *, PyObject *args) {
  int channels, oversubscribed;
  struct span sockets;
  struct range machine, process;
  if (!PARSE(args, "w*iy#(ii)(ii)p", &world_memory, &channels, &sockets.data, &sockets.bytes,
             &machine.first, &machine.count, &process.first, &process.count, &oversubscribed))
    return NULL;
  if (open_world(world_memory.buf, channels, (int *)sockets.data, sockets.bytes / sizeof(int),
                 machine, process, oversubscribed))
    return NONE;
  PyBuffer_Release(&world_memory);
  return PyErr_NoMemory();
}

static PyObject *py_fail_world(PyObject *, PyObject *args) {
  const char *message;
  if (!PARSE(args, "s", &message)) return NULL;
  fail_world(message);
  return NONE;
}

static PyObject *py_close_world(PyObject *, PyObject *) {
  PyThreadState *thread = PyEval_SaveThread();
  close_world();
  PyEval_RestoreThread(thread);
  PyBuffer_Release(&world_memory);
  return NONE;
}

static PyObject *py_stall(PyObject *, PyObject *args) {
  int port;
  struct stall stall;
  if (!PARSE(args, "i", &port)) return NULL;
  if (!copy_stall(port, &stall)) return NONE;
  PyObject *result = BUILD("Kiiy#y#", (unsigned long long)stall.serial, stall.state, stall.abandoned,
                           stall.description.data, (ssize_t)stall.description.bytes, stall.awaited,
                           (ssize_t)(stall.awaited_count * sizeof(int)));
  free(stall.awaited);
  return result;
}

/* Python runs a signal's handler only when the main thread is back in the interpreter. These let
 * another thread see a SIGINT while the main one is held in XLA. */

static void (*python_handler)(int);
static _Atomic bool interrupted;

static void on_interrupt(int number) {
  interrupted = true;
  python_handler(number);
}

static int acknowledge(void *) {
  interrupted = false;
  return 0;
}

static PyObject *py_was_interrupted(PyObject *, PyObject *args) {
  int watch;
  struct sigaction action;
  if (!PARSE(args, "p", &watch)) return NULL;
  sigaction(SIGINT, NULL, &action);
  bool is_function = action.sa_handler != SIG_DFL && action.sa_handler != SIG_IGN;
  if (watch && !python_handler && is_function && !(action.sa_flags & SA_SIGINFO))
    python_handler = action.sa_handler;
  /* Any other handler is some library's, and may itself call the one that it replaced. */
  if (python_handler && action.sa_handler == (watch ? python_handler : on_interrupt)) {
    action.sa_handler = watch ? on_interrupt : python_handler;
    sigaction(SIGINT, &action, NULL);
  }
  bool seen = interrupted;
  if (seen) Py_AddPendingCall(acknowledge, NULL);
  return PyBool_FromLong(seen && watch);
}

EXPORT int rsdist_add_functions(PyObject *module) {
  static PyMethodDef functions[] = {
      FUNCTION(channel_bytes, VARARGS),    FUNCTION(group_bytes, VARARGS),
      FUNCTION(open_rank, VARARGS),        FUNCTION(run, VARARGS),
      FUNCTION(transfer, VARARGS),         FUNCTION(combine, VARARGS),
      FUNCTION(kernel_names, VARARGS),     FUNCTION(compiled_tallies, VARARGS),
      FUNCTION(open_world, VARARGS),       FUNCTION(fail_world, VARARGS),
      FUNCTION(close_world, VARARGS),      FUNCTION(stall, VARARGS),
      FUNCTION(was_interrupted, VARARGS),  {0},
  };
  return PyModule_AddFunctions(module, functions) || PyModule_AddFunctions(module, repeating) ||
         PyModule_AddFunctions(module, mailing);
}
