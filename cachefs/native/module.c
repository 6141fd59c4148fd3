/* The extension module. `_core.pyi` says what each function does. */
#define PY_SSIZE_T_CLEAN
#include <Python.h>

#include "feed.h"
#include "loop.h"
#include "waiting.h"

#define DEFINE_COLUMN(name, type, code) type *name;
#define DEFINE_NUMBER(name) uint32_t name;
#define DEFINE_FUNCTION(name, result, arguments) result(*name) arguments;
COLUMNS(DEFINE_COLUMN)
NUMBERS(DEFINE_NUMBER)
FUNCTIONS(DEFINE_FUNCTION)
const char *content_folders;

static PyObject *attached; /* keeps alive all that the globals point into */
static struct loop *loops[MOST_LOOPS];
static bool can_feed;

/* Each of these does nothing once an exception is set, so that a list needs one check. */

static PyObject *item(const char *name) {
    if (PyErr_Occurred())
        return NULL;
    PyObject *value = PyDict_GetItemString(attached, name);
    return value ? value : PyErr_Format(PyExc_KeyError, "%s", name);
}

static void *column(const char *name, char code) {
    PyObject *value = item(name);
    if (!value)
        return NULL;
    const Py_buffer *view = PyMemoryView_Check(value) ? PyMemoryView_GET_BUFFER(value) : NULL;
    if (!view || view->format[0] != code || !PyBuffer_IsContiguous(view, 'C'))
        return PyErr_Format(PyExc_TypeError, "%s is no column of type %c", name, code);
    return view->buf;
}

static unsigned long number(const char *name, unsigned long most) {
    PyObject *value = item(name);
    unsigned long result = value ? PyLong_AsUnsignedLong(value) : 0;
    if (result > most && !PyErr_Occurred())
        PyErr_Format(PyExc_OverflowError, "%s is too large", name);
    return result;
}

static void expect(const char *name, unsigned long compiled) {
    if (number(name, ULONG_MAX) != compiled && !PyErr_Occurred())
        PyErr_Format(PyExc_ValueError, "%s was compiled as %lu", name, compiled);
}

static PyObject *core_attach(PyObject *module, PyObject *values) {
    PyObject *copy = PyDict_Copy(values);
    if (!copy)
        return NULL;
    Py_XSETREF(attached, copy);
    close_segments();
#define TAKE_COLUMN(name, type, code) name = column(#name, code);
#define TAKE_NUMBER(name) name = (uint32_t)number(#name, UINT32_MAX);
#define TAKE_FUNCTION(name, result, arguments) name = (result(*) arguments)number(#name, ULONG_MAX);
#define EXPECT(name) expect(#name, name);
    COLUMNS(TAKE_COLUMN)
    NUMBERS(TAKE_NUMBER)
    FUNCTIONS(TAKE_FUNCTION)
    FIXED_NUMBERS(EXPECT)
    PyObject *folders = item("content_folders");
    if (!folders || !(content_folders = PyBytes_AsString(folders))) {
        Py_CLEAR(attached);
        return NULL;
    }
    Py_RETURN_NONE;
}

static bool require(bool condition, const char *complaint) {
    if (!condition)
        PyErr_SetString(PyExc_ValueError, complaint);
    return condition;
}

static PyObject *none_or_error(int error) {
    errno = error;
    return error ? PyErr_SetFromErrno(PyExc_OSError) : Py_NewRef(Py_None);
}

static PyObject *core_open_loops(PyObject *module, PyObject *fds) {
    Py_ssize_t count = PyList_Size(fds);
    if (count < 0 || !require(attached, "attach first") ||
        !require(count <= MOST_LOOPS && count * SLOTS_PER_SERVER == slot_count, "wrong count"))
        return NULL;
    int loads_fd = open_loads((unsigned)count);
    if (loads_fd < 0)
        return none_or_error(errno);
    for (unsigned loop = 0; loop < count; loop++) {
        int fd = PyObject_AsFileDescriptor(PyList_GET_ITEM(fds, loop));
        if (fd < 0)
            return NULL;
        if (!(loops[loop] = open_loop(loop, fd)) || !open_waiting(loop, fd, loads_fd))
            return none_or_error(errno);
    }
    Py_RETURN_NONE;
}

static PyObject *core_run_loop(PyObject *module, PyObject *which) {
    size_t loop = PyLong_AsSize_t(which);
    if (!require(attached && loop < MOST_LOOPS && loops[loop], "no such loop"))
        return NULL;
    PyThreadState *thread = PyEval_SaveThread();
    int error = run_loop(loops[loop]);
    PyEval_RestoreThread(thread);
    return none_or_error(error);
}

static PyObject *core_open_feed(PyObject *module, PyObject *device) {
    int fd = PyObject_AsFileDescriptor(device);
    if (fd < 0 || !require(attached, "attach first"))
        return NULL;
    can_feed = open_feed(fd);
    return none_or_error(can_feed ? 0 : ENOMEM);
}

static PyObject *core_start_batch(PyObject *module, PyObject *nodes) {
    Py_buffer view;
    if (!require(can_feed, "open the feed first") || PyObject_GetBuffer(nodes, &view, PyBUF_SIMPLE))
        return NULL;
    PyThreadState *thread = PyEval_SaveThread();
    size_t taken = start_batch(view.buf, (size_t)view.len / sizeof(uint32_t));
    PyEval_RestoreThread(thread);
    PyBuffer_Release(&view);
    return PyLong_FromSize_t(taken);
}

static PyObject *core_finish_batch(PyObject *module, PyObject *nothing) {
    PyThreadState *thread = PyEval_SaveThread();
    finish_batch();
    PyEval_RestoreThread(thread);
    Py_RETURN_NONE;
}

static PyObject *core_feed(PyObject *module, PyObject *which) {
    size_t node = PyLong_AsSize_t(which);
    if (!require(can_feed && node < rows, "no such node"))
        return NULL;
    PyThreadState *thread = PyEval_SaveThread();
    int error = feed((uint32_t)node);
    PyEval_RestoreThread(thread);
    return none_or_error(error);
}

static PyObject *core_decode(PyObject *module, PyObject *arguments) {
    static struct decoder decoder;
    struct span span = {0};
    const char *given;
    Py_ssize_t length;
    if (!PyArg_ParseTuple(arguments, "y#kkkkk", &given, &length, &span.stamp, &span.first,
                          &span.limit, &span.start, &span.stop) ||
        !require(attached, "attach first") ||
        !require(span.first <= span.start && span.start < span.stop && span.stop <= span.limit,
                 "not within the block"))
        return NULL;
    char *pieces = malloc((size_t)length); /* of the exact size, for the sanitizer to watch */
    if (!pieces)
        return PyErr_NoMemory();
    memcpy(pieces, given, span.extent.length = (size_t)length);
    rewind_decoder(&decoder);
    PyObject *result =
        decode(&decoder, &span, pieces) ? PyBytes_FromString("") : Py_NewRef(Py_None);
    for (int n = 1; result && result != Py_None && n < decoder.count; n++) {
        struct iovec part = decoder.parts[n];
        PyBytes_ConcatAndDel(&result,
                             PyBytes_FromStringAndSize(part.iov_base, (Py_ssize_t)part.iov_len));
    }
    close_decoder(&decoder);
    free(pieces);
    return result;
}

static PyObject *core_fence(PyObject *module, PyObject *nothing) {
    atomic_thread_fence(memory_order_seq_cst);
    Py_RETURN_NONE;
}

static PyMethodDef functions[] = {
    {"attach", core_attach, METH_O, NULL},
    {"open_loops", core_open_loops, METH_O, NULL},
    {"run_loop", core_run_loop, METH_O, NULL},
    {"open_feed", core_open_feed, METH_O, NULL},
    {"start_batch", core_start_batch, METH_O, NULL},
    {"finish_batch", core_finish_batch, METH_NOARGS, NULL},
    {"feed", core_feed, METH_O, NULL},
    {"decode", core_decode, METH_VARARGS, NULL},
    {"fence", core_fence, METH_NOARGS, NULL},
    {NULL, NULL, 0, NULL},
};

PyMODINIT_FUNC PyInit__core(void) {
    static struct PyModuleDef definition = {
        PyModuleDef_HEAD_INIT,
        .m_name = "cachefs.native._core",
        .m_size = -1,
        .m_methods = functions,
    };
    PyObject *module = PyModule_Create(&definition);
    if (module && PyModule_AddStringConstant(module, "SOURCE_DIGEST", SOURCE_DIGEST))
        Py_CLEAR(module);
    return module;
}
