// Runs Python's signal handlers during a long call, so that Ctrl-C ends it.
#include <pthread.h>

#include "arrays.h"

static unsigned long main_thread;
static PyObject *exceptions;

// Returns whether a handler raised. Threads other than the main one must not acquire the GIL: at
// interpreter exit that terminates the thread, whose stack the workers are still reading.
static bool run_signal_handlers(void) {
    if (PyThread_get_thread_ident() != main_thread) return false;
    PyGILState_STATE gil = PyGILState_Ensure();
    bool raised = PyErr_CheckSignals();
    if (raised) PyList_SetItem(exceptions, 0, PyErr_GetRaisedException());
    PyGILState_Release(gil);
    return raised;
}

static void record_main_thread(void) { main_thread = PyThread_get_thread_ident(); }

void fx_py_watch_signals(unsigned long thread, uintptr_t list) {
    main_thread = thread;
    PyGILState_STATE gil = PyGILState_Ensure();
    exceptions = Py_NewRef((PyObject *)list);
    PyGILState_Release(gil);
    pthread_atfork(NULL, NULL, record_main_thread);
    fx_set_interrupt_check(run_signal_handlers);
}
