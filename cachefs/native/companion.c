#include "companion.h"

#include <fcntl.h>
#include <sched.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/syscall.h>
#include <time.h>
#include <unistd.h>

#include "waiting.h"

enum { LOCK_PATIENCE_NS = 1000000, NS_PER_S = 1000000000 };
enum { CROWDED_CHECKS = 3, PROCESSOR_FIELD = 37, RUNNABLE_FIELD = 3 };
static const double FOLLOW_S = 0.002, STARVED_S = 0.25, LEAST_REST_S = 0.05, MOST_REST_S = 30;

static struct visit {
    cpu_set_t allowed;
    int reader_fd; /* 0 until it is opened */
    long cpu, machine_cpus;
    unsigned crowded;
    uint64_t opens;
    double checked_at, followed_at;
    bool must_rest;
} visit;
static double rest_s;
static _Atomic pid_t visitor; /* the companion's thread, while it is with a reader */

/* Of a file in /proc: the number behind so many spaces, counted from its last ')' if it has one. */
static long read_field(int fd, int field) {
    char line[1024];
    ssize_t length = pread(fd, line, sizeof line - 1, 0);
    if (length <= 0)
        return -1;
    line[length] = 0;
    const char *at = strrchr(line, ')') ?: line;
    while (at && field--)
        at = strchr(at + 1, ' ');
    return at ? strtol(at, NULL, 10) : -1;
}

long runnable_threads(void) {
    static _Thread_local int fd = -1;
    if (fd < 0)
        fd = open("/proc/loadavg", O_RDONLY | O_CLOEXEC);
    return read_field(fd, RUNNABLE_FIELD);
}

static bool is_of_use(uint64_t opens, double now) {
    if (opens == visit.opens)
        return false; /* the reader has paused */
    bool starved = visit.checked_at && now - visit.checked_at > STARVED_S;
    visit.checked_at = now;
    visit.opens = opens;
    /* Of the runnable threads, one is this one, which yields to the reader. */
    visit.crowded = runnable_threads() - 1 > visit.machine_cpus ? visit.crowded + 1 : 0;
    visit.must_rest = starved || visit.crowded >= CROWDED_CHECKS;
    rest_s = starved ? MOST_REST_S : rest_s * (visit.must_rest ? 2 : 0.99);
    rest_s = LEAST(MOST(rest_s, LEAST_REST_S), MOST_REST_S);
    return !visit.must_rest;
}

/* The scheduler moves the reader every few dozen files. */
bool follow_reader(void) {
    double now = monotonic();
    if (now - visit.followed_at < FOLLOW_S)
        return true;
    visit.followed_at = now;
    long cpu = read_field(visit.reader_fd, PROCESSOR_FIELD);
    if (cpu < 0 || cpu >= CPU_SETSIZE || !CPU_ISSET((size_t)cpu, &visit.allowed))
        return false;
    if (cpu == visit.cpu)
        return true;
    cpu_set_t only;
    CPU_ZERO(&only);
    CPU_SET((size_t)(visit.cpu = cpu), &only);
    return !sched_setscheduler(0, SCHED_IDLE, &(struct sched_param){0}) &&
           !sched_setaffinity(0, sizeof only, &only);
}

static bool arrive(uint32_t thread) {
    char path[64];
    snprintf(path, sizeof path, "/proc/%u/task/%u/stat", thread, thread);
    visit.cpu = -1;
    visitor = (pid_t)syscall(SYS_gettid);
    visit.machine_cpus = sysconf(_SC_NPROCESSORS_ONLN);
    visit.reader_fd = open(path, O_RDONLY | O_CLOEXEC); /* fails in another pid namespace */
    return visit.reader_fd > 0 && !sched_getaffinity(0, sizeof visit.allowed, &visit.allowed);
}

bool stay_with(uint32_t thread, uint64_t opens) {
    if (!visit.reader_fd && !(arrive(thread) && follow_reader()))
        return false;
    double now = monotonic();
    return now - visit.checked_at < RECHECK_MS * 1e-3 || is_of_use(opens, now);
}

void leave_reader(void) {
    visitor = 0;
    if (visit.reader_fd > 0) {
        close(visit.reader_fd);
        sched_setaffinity(0, sizeof visit.allowed, &visit.allowed);
    }
    if (visit.must_rest)
        sleep_for(rest_s);
    visit = (struct visit){0};
}

/* Priority inheritance would not help, as the kernel passes on only real-time priorities. */
static void free_companion(void) {
    pid_t thread = visitor;
    cpu_set_t ours;
    if (!thread || thread == syscall(SYS_gettid) || sched_getaffinity(0, sizeof ours, &ours))
        return;
    sched_setaffinity(thread, sizeof ours, &ours);
    sched_setscheduler(thread, SCHED_OTHER, &(struct sched_param){0}); /* needs privileges */
    dismiss_companion();
}

void take_lock(pthread_mutex_t *lock) {
    if (!pthread_mutex_trylock(lock))
        return;
    struct timespec until;
    clock_gettime(CLOCK_REALTIME, &until);
    long end_ns = until.tv_nsec + LOCK_PATIENCE_NS;
    until = (struct timespec){until.tv_sec + end_ns / NS_PER_S, end_ns % NS_PER_S};
    if (pthread_mutex_timedlock(lock, &until)) {
        free_companion();
        pthread_mutex_lock(lock);
    }
}
