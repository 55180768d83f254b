/* A ring carries a stream of bytes through shared memory, from one writer to one reader.
 *
 * Invariants:
 * - Bytes are copied in before `written` says that they are there, and copied out before `consumed` says that they are
 *   gone. So an end that dies at any instruction leaves the other with a prefix of the stream.
 * - An end that wants to sleep sets its flag, and then looks at the other's counter again. The other stores its
 *   counter, and then looks at the flag. All four are sequentially consistent, which is a full fence between the store
 *   and the load on x86 and on Arm alike. So at least one end sees the other, and no wake-up is lost.
 * - Nothing in shared memory is trusted. Each end has its own position, and every offset is masked.
 */
#ifndef RING_WITHOUT_PYTHON /* The sanitizers' test program includes only the ring itself. */
#include <Python.h>
#endif
#include <linux/futex.h>
#include <pthread.h>
#include <sched.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <stdint.h>
#include <string.h>
#include <sys/syscall.h>
#include <unistd.h>

_Static_assert(ATOMIC_LLONG_LOCK_FREE == 2, "a lock inside the C library would not be shared between processes");

enum { HEADER_BYTES = 4096, REWIND_BYTES = 16384, DAMAGED = -1 };

/* The padding gives each end's fields cache lines of their own. A new ring is all zeros. */
typedef struct {
    _Atomic uint64_t written;
    _Atomic uint32_t origin; /* This position is at offset 0. */
    char padding_1[116];
    _Atomic uint64_t consumed;
    char padding_2[120];
    _Atomic uint32_t reader_sleeps, writer_sleeps;
} Header;

typedef struct {
    Header *header;
    char *data;
    uint32_t capacity; /* It is a power of two. */
    uint32_t position, origin;
    _Atomic bool is_interrupted;
} End;

/* A counter is a position, which wraps at 4 GB, and a checksum of it. A wrong one could replay old frames. */
static uint64_t sealed(uint32_t position) { return position | (uint64_t)(position * 0x9E3779B1u) << 32; }

static int64_t distance(const End *end, uint64_t counter, uint32_t bytes) {
    return counter == sealed((uint32_t)counter) && bytes <= end->capacity ? (int64_t)bytes : DAMAGED;
}

static int64_t readable(const End *end) {
    uint64_t written = atomic_load(&end->header->written);
    return distance(end, written, (uint32_t)written - end->position);
}

static int64_t unconsumed(const End *end) {
    uint64_t consumed = atomic_load(&end->header->consumed);
    return distance(end, consumed, end->position - (uint32_t)consumed);
}

static uint32_t offset(const End *end) { return (end->position - end->origin) & (end->capacity - 1); }

static uint32_t least(uint64_t one, uint64_t other) { return (uint32_t)(one < other ? one : other); }

/* Gives the number of bytes that fitted. */
static int64_t write_some(End *end, const char *bytes, size_t size) {
    int64_t used = unconsumed(end);
    if (used == DAMAGED) return DAMAGED;
    uint32_t count = least(size, end->capacity - used);
    if (!count) return 0;
    /* An empty ring starts again at offset 0, so that light traffic touches only a few pages, which stay cached. */
    if (!used && offset(end) >= REWIND_BYTES) atomic_store(&end->header->origin, end->origin = end->position);
    uint32_t first = least(count, end->capacity - offset(end));
    memcpy(end->data + offset(end), bytes, first);
    memcpy(end->data, bytes + first, count - first);
    atomic_store(&end->header->written, sealed(end->position += count));
    return count;
}

/* The writer calls it after writing. It gives true once for each time that the reader has gone to sleep. */
static bool must_wake_reader(End *end) {
    return atomic_load(&end->header->reader_sleeps) && atomic_exchange(&end->header->reader_sleeps, 0);
}

static void wake_writer(End *end) {
    atomic_store(&end->header->writer_sleeps, 0);
    syscall(SYS_futex, &end->header->writer_sleeps, FUTEX_WAKE, 1, NULL, NULL, 0);
}

/* `count` is what `readable` gave, and is above 0. Gives false if the header is damaged. */
static bool read_all(End *end, char *bytes, uint32_t count) {
    uint32_t origin = atomic_load(&end->header->origin);
    if (origin != end->origin && origin != end->position) return false;
    end->origin = origin;
    uint32_t first = least(count, end->capacity - offset(end));
    memcpy(bytes, end->data + offset(end), first);
    memcpy(bytes + first, end->data, count - first);
    atomic_store(&end->header->consumed, sealed(end->position += count));
    if (atomic_load(&end->header->writer_sleeps)) wake_writer(end);
    return true;
}

/* Gives false if the reader must not sleep, because there is something to read. */
static bool announce_sleep(End *end) {
    atomic_store(&end->header->reader_sleeps, 1);
    return !readable(end);
}

static void announce_waking(End *end) { atomic_store_explicit(&end->header->reader_sleeps, 0, memory_order_relaxed); }

/* The writer sleeps on a futex. Its socket would not do, because another thread reads that. */
static void wait_for_room(End *end) {
    for (;;) {
        atomic_store(&end->header->writer_sleeps, 1);
        if (unconsumed(end) != end->capacity || atomic_load(&end->is_interrupted)) return;
        syscall(SYS_futex, &end->header->writer_sleeps, FUTEX_WAIT, 1, NULL, NULL, 0);
    }
}

static void interrupt(End *end) {
    atomic_store(&end->is_interrupted, true);
    wake_writer(end);
}

#ifndef RING_WITHOUT_PYTHON /* _ring.pyi describes what follows. */

typedef struct {
    PyObject_HEAD
    End end;
    Py_buffer memory;
    unsigned long generation;
} Ring;

/* A forked child shares its parent's rings, and would corrupt them. So it finds them interrupted and empty. */
static unsigned long generation;
static void on_fork_in_child(void) { generation++; }
static End *own_end(PyObject *ring) { return ((Ring *)ring)->generation == generation ? &((Ring *)ring)->end : NULL; }

static PyObject *raise_damaged(void) {
    PyErr_SetString(PyExc_ValueError, "a ring's header is damaged");
    return NULL;
}

static PyObject *ring_new(PyTypeObject *type, PyObject *args, PyObject *keywords) {
    Ring *ring = (Ring *)type->tp_alloc(type, 0);
    if (ring && PyArg_ParseTuple(args, "w*", &ring->memory)) {
        Py_ssize_t capacity = ring->memory.len - HEADER_BYTES;
        if (capacity > 0 && capacity <= 1 << 30 && !(capacity & (capacity - 1)) && !((uintptr_t)ring->memory.buf % 8)) {
            ring->end.header = ring->memory.buf;
            ring->end.data = (char *)ring->memory.buf + HEADER_BYTES;
            ring->end.capacity = (uint32_t)capacity;
            ring->generation = generation;
            return (PyObject *)ring;
        }
        PyErr_SetString(PyExc_ValueError, "a ring needs aligned memory for its header and a power of two of bytes");
    }
    Py_XDECREF(ring);
    return NULL;
}

static void ring_dealloc(PyObject *ring) {
    PyBuffer_Release(&((Ring *)ring)->memory);
    Py_TYPE(ring)->tp_free(ring);
}

static PyObject *ring_write(PyObject *ring, PyObject *data) {
    End *end = own_end(ring);
    Py_buffer view;
    if (!end || atomic_load(&end->is_interrupted)) return PyErr_Format(PyExc_BrokenPipeError, "the ring is closed");
    if (PyObject_GetBuffer(data, &view, PyBUF_SIMPLE)) return NULL;
    int64_t count = view.len ? write_some(end, view.buf, view.len) : 0;
    PyBuffer_Release(&view);
    return count == DAMAGED ? raise_damaged() : PyLong_FromLongLong(count);
}

static PyObject *ring_read(PyObject *ring, PyObject *unused) {
    End *end = own_end(ring);
    int64_t count = end ? readable(end) : 0;
    if (count == DAMAGED) return raise_damaged();
    PyObject *bytes = PyBytes_FromStringAndSize(NULL, count);
    if (!bytes || !count || read_all(end, PyBytes_AS_STRING(bytes), (uint32_t)count)) return bytes;
    Py_DECREF(bytes);
    return raise_damaged();
}

static PyObject *ring_must_wake_reader(PyObject *ring, PyObject *unused) {
    return PyBool_FromLong(own_end(ring) && must_wake_reader(own_end(ring)));
}

static PyObject *ring_wait_for_room(PyObject *ring, PyObject *unused) {
    End *end = own_end(ring);
    Py_BEGIN_ALLOW_THREADS
    if (end) wait_for_room(end);
    Py_END_ALLOW_THREADS
    Py_RETURN_NONE;
}

static PyObject *ring_interrupt(PyObject *ring, PyObject *unused) {
    if (own_end(ring)) interrupt(own_end(ring));
    Py_RETURN_NONE;
}

static PyMethodDef ring_methods[] = {
    {"write", ring_write, METH_O, NULL},
    {"read", ring_read, METH_NOARGS, NULL},
    {"must_wake_reader", ring_must_wake_reader, METH_NOARGS, NULL},
    {"wait_for_room", ring_wait_for_room, METH_NOARGS, NULL},
    {"interrupt", ring_interrupt, METH_NOARGS, NULL},
    {NULL, NULL, 0, NULL},
};

static PyTypeObject RingType = {
    PyVarObject_HEAD_INIT(NULL, 0)
    .tp_name = "aiodag.transport._ring.Ring",
    .tp_basicsize = sizeof(Ring),
    .tp_flags = Py_TPFLAGS_DEFAULT,
    .tp_new = ring_new,
    .tp_dealloc = ring_dealloc,
    .tp_methods = ring_methods,
};

/* Gives the index of the first ring from `start` on for which `test` holds, or -1. */
static PyObject *find(PyObject *rings, Py_ssize_t start, bool (*test)(End *)) {
    if (!PyList_Check(rings) || start < 0) return PyErr_Format(PyExc_TypeError, "a list and an index are needed");
    for (Py_ssize_t index = start; index < PyList_GET_SIZE(rings); index++) {
        PyObject *ring = PyList_GET_ITEM(rings, index);
        if (!Py_IS_TYPE(ring, &RingType)) return PyErr_Format(PyExc_TypeError, "%R is no ring", ring);
        if (own_end(ring) && test(own_end(ring))) return PyLong_FromSsize_t(index);
    }
    return PyLong_FromLong(-1);
}

static bool is_readable(End *end) { return readable(end); }
static bool cannot_sleep(End *end) { return !announce_sleep(end); }
static bool after_waking(End *end) { return announce_waking(end), false; }

static PyObject *next_readable(PyObject *module, PyObject *const *args, Py_ssize_t count) {
    if (count != 2) return PyErr_Format(PyExc_TypeError, "a list and an index are needed");
    return find(args[0], PyLong_AsSsize_t(args[1]), is_readable);
}

static PyObject *sleep_on(PyObject *module, PyObject *rings) { return find(rings, 0, cannot_sleep); }
static PyObject *wake_on(PyObject *module, PyObject *rings) { return find(rings, 0, after_waking); }

static PyObject *yield_core(PyObject *module, PyObject *unused) {
    Py_BEGIN_ALLOW_THREADS
    sched_yield();
    Py_END_ALLOW_THREADS
    Py_RETURN_NONE;
}

static PyMethodDef functions[] = {
    {"next_readable", (PyCFunction)(void (*)(void))next_readable, METH_FASTCALL, NULL},
    {"announce_sleep", sleep_on, METH_O, NULL},
    {"announce_waking", wake_on, METH_O, NULL},
    {"yield_core", yield_core, METH_NOARGS, NULL},
    {NULL, NULL, 0, NULL},
};

static PyModuleDef definition = {PyModuleDef_HEAD_INIT, .m_name = "_ring", .m_size = -1, .m_methods = functions};

PyMODINIT_FUNC PyInit__ring(void) {
    if (pthread_atfork(NULL, NULL, on_fork_in_child)) return PyErr_NoMemory();
    PyObject *module = PyModule_Create(&definition);
    if (module && (PyModule_AddType(module, &RingType) || PyModule_AddIntMacro(module, HEADER_BYTES))) Py_CLEAR(module);
    return module;
}

#endif
