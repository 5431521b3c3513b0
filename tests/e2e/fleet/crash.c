// For LD_PRELOAD: kills its process just before one call, to play a crash at that step.
// CRASH_CALLS names the functions that count, and CRASH_STEP the number of the fatal call.
// Calls count only while the file CRASH_ARMED exists.
#define _GNU_SOURCE
#include <dlfcn.h>
#include <signal.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>
#include <sys/types.h>
#include <unistd.h>

static atomic_int calls;

static void *step(const char *name) {
    int counts = strstr(getenv("CRASH_CALLS"), name) && access(getenv("CRASH_ARMED"), F_OK) == 0;
    if (counts && ++calls == atoi(getenv("CRASH_STEP"))) {
        raise(SIGKILL);
    }
    return dlsym(RTLD_NEXT, name);
}

int fsync(int file) {
    return ((int (*)(int))step("fsync"))(file);
}

int rename(const char *from, const char *to) {
    return ((int (*)(const char *, const char *))step("rename"))(from, to);
}

ssize_t send(int socket, const void *bytes, size_t length, int flags) {
    return ((ssize_t (*)(int, const void *, size_t, int))step("send"))(socket, bytes, length, flags);
}

ssize_t writev(int file, const void *parts, int count) {
    return ((ssize_t (*)(int, const void *, int))step("writev"))(file, parts, count);
}
