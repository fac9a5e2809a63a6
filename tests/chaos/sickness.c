/* Preloaded into a process, this makes its disk calls fail, hang or lag, and moves its wall clock.
 * The orders are in the file that SICKNESS_CONTROL names, which sickness.py rewrites at any time. */
#define _GNU_SOURCE
#include <dirent.h>
#include <dlfcn.h>
#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <linux/futex.h>
#include <pthread.h>
#include <stdarg.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <sys/statvfs.h>
#include <sys/syscall.h>
#include <sys/time.h>
#include <sys/uio.h>
#include <time.h>
#include <unistd.h>

enum { READS = 1, WRITES = 2, SYNCS = 4, LOOKUPS = 8 };
enum { HANG = -1, HANG_POLL_US = 10000 };

/* Laid out as sickness.py writes it. */
static volatile struct {
    int64_t clock_seconds, calls, error, delay_us;
    char under[PATH_MAX];
} *orders;

#define REAL(name) \
    static __typeof__(name) *real; \
    if (!real) real = dlsym(RTLD_NEXT, #name)

__attribute__((constructor)) static void map_orders(void) {
    const char *path = getenv("SICKNESS_CONTROL");
    int file = path ? open(path, O_RDONLY) : -1;
    void *mapped = mmap(NULL, sizeof *orders, PROT_READ, MAP_SHARED, file, 0);
    if (mapped == MAP_FAILED) {
        perror("cannot map the file that SICKNESS_CONTROL names");
        _exit(1);
    }
    close(file);
    orders = mapped;
}

static int is_struck(int calls, const char *path) {
    if (!orders || !(orders->calls & calls)) return 0;
    size_t length = strlen((const char *)orders->under);
    return !strncmp(path, (const char *)orders->under, length) && (path[length] == '/' || !path[length]);
}

/* Waits as long as is ordered. Then sets errno and returns true if the call must fail. */
static int path_fails(int calls, const char *path) {
    while (is_struck(calls, path) && orders->delay_us == HANG) usleep(HANG_POLL_US);
    if (!is_struck(calls, path)) return 0;
    int64_t delay_us = orders->delay_us, error = orders->error;
    if (delay_us > 0) usleep(delay_us);
    if (error) errno = error;
    return error != 0;
}

static int descriptor_fails(int calls, int descriptor) {
    if (!orders || !(orders->calls & calls)) return 0;
    char link[32], path[PATH_MAX] = "";
    snprintf(link, sizeof link, "/proc/self/fd/%d", descriptor);
    return readlink(link, path, sizeof path - 1) > 0 && path_fails(calls, path);
}

#define ON_PATH(calls, name, parameters, ...) \
    int name parameters { REAL(name); return path_fails(calls, path) ? -1 : real(__VA_ARGS__); }
#define ON_DESCRIPTOR(calls, type, name, parameters, ...) \
    type name parameters { REAL(name); return descriptor_fails(calls, fd) ? -1 : real(__VA_ARGS__); }

ON_DESCRIPTOR(READS, ssize_t, read, (int fd, void *data, size_t size), fd, data, size)
ON_DESCRIPTOR(READS, ssize_t, pread64, (int fd, void *data, size_t size, off64_t at), fd, data, size, at)
ON_DESCRIPTOR(WRITES, ssize_t, write, (int fd, const void *data, size_t size), fd, data, size)
ON_DESCRIPTOR(WRITES, ssize_t, pwrite64, (int fd, const void *data, size_t size, off64_t at), fd, data, size, at)
ON_DESCRIPTOR(WRITES, ssize_t, pwritev64v2, (int fd, const struct iovec *parts, int count, off64_t at, int flags),
              fd, parts, count, at, flags)
ON_DESCRIPTOR(WRITES, int, ftruncate64, (int fd, off64_t size), fd, size)
ON_DESCRIPTOR(SYNCS, int, fsync, (int fd), fd)
ON_DESCRIPTOR(SYNCS, int, fdatasync, (int fd), fd)
ON_DESCRIPTOR(SYNCS, int, sync_file_range, (int fd, off64_t at, off64_t size, unsigned flags), fd, at, size, flags)
ON_PATH(WRITES, truncate64, (const char *path, off64_t size), path, size)
ON_PATH(WRITES, rename, (const char *path, const char *target), path, target)
ON_PATH(WRITES, unlink, (const char *path), path)
ON_PATH(WRITES, mkdir, (const char *path, mode_t mode), path, mode)
ON_PATH(WRITES, rmdir, (const char *path), path)
ON_PATH(LOOKUPS, stat64, (const char *path, struct stat64 *status), path, status)
ON_PATH(LOOKUPS, statvfs64, (const char *path, struct statvfs64 *status), path, status)

/* While reads are struck nothing counts as cached, so a read that must not wait is turned away. */
ssize_t preadv64v2(int fd, const struct iovec *parts, int count, off64_t at, int flags) {
    REAL(preadv64v2);
    if (flags & RWF_NOWAIT && orders && orders->calls & READS) return errno = EAGAIN, -1;
    return descriptor_fails(READS, fd) ? -1 : real(fd, parts, count, at, flags);
}

int open64(const char *path, int flags, ...) {
    REAL(open64);
    va_list rest;
    va_start(rest, flags);
    mode_t mode = flags & O_CREAT || (flags & O_TMPFILE) == O_TMPFILE ? va_arg(rest, mode_t) : 0;
    va_end(rest);
    return path_fails(flags & (O_CREAT | O_TRUNC) ? WRITES : LOOKUPS, path) ? -1 : real(path, flags, mode);
}

DIR *opendir(const char *path) {
    REAL(opendir);
    return path_fails(LOOKUPS, path) ? NULL : real(path);
}

/* The whole process sees the moved clock. The kernel's has not moved, so deadlines are moved back on their way to it. */
static int64_t clock_error(void) { return orders ? orders->clock_seconds : 0; }

/* A deadline on the steady clock counts from the machine's start, and so is far smaller than a date. */
static const struct timespec *for_kernel(const struct timespec *deadline, struct timespec *copy) {
    if (!deadline || deadline->tv_sec < 1000000000 || deadline->tv_sec > INT32_MAX * 4LL) return deadline;
    *copy = (struct timespec){deadline->tv_sec - clock_error(), deadline->tv_nsec};
    return copy;
}

int clock_gettime(clockid_t clock, struct timespec *reading) {
    REAL(clock_gettime);
    int result = real(clock, reading);
    if (clock == CLOCK_REALTIME) reading->tv_sec += clock_error();
    return result;
}

int gettimeofday(struct timeval *restrict reading, void *restrict zone) {
    REAL(gettimeofday);
    int result = real(reading, zone);
    reading->tv_sec += clock_error();
    return result;
}

time_t time(time_t *result) {
    REAL(time);
    time_t reading = real(NULL) + clock_error();
    return result ? (*result = reading) : reading;
}

int pthread_cond_timedwait(pthread_cond_t *condition, pthread_mutex_t *mutex, const struct timespec *deadline) {
    REAL(pthread_cond_clockwait);
    struct timespec copy;
    clockid_t clock = deadline->tv_sec < 1000000000 ? CLOCK_MONOTONIC : CLOCK_REALTIME;
    return real(condition, mutex, clock, for_kernel(deadline, &copy));
}

/* gRPC's core reads the clock, and waits, without the C library's wrappers. */
long syscall(long number, ...) {
    REAL(syscall);
    long arguments[6];
    va_list list;
    va_start(list, number);
    for (int index = 0; index < 6; index++) arguments[index] = va_arg(list, long);
    va_end(list);
    if (number == SYS_clock_gettime) return clock_gettime(arguments[0], (struct timespec *)arguments[1]);
    struct timespec copy;
    if (number == SYS_futex && arguments[1] & FUTEX_CLOCK_REALTIME)
        arguments[3] = (long)for_kernel((struct timespec *)arguments[3], &copy);
    return real(number, arguments[0], arguments[1], arguments[2], arguments[3], arguments[4], arguments[5]);
}
