#include "waiting.h"

#include <poll.h>
#include <sys/epoll.h>
#include <sys/eventfd.h>

#include "companion.h"

#ifndef EPOLLEXCLUSIVE /* the C library may be older than the kernel */
#define EPOLLEXCLUSIVE (1u << 28)
#endif

enum { FIRST = COMPANION + 1, FOR_EVER = -1, BACKSTOP_MS = 20, OPENS_TO_BE_ALONE = 8 };

static const double BACKLOG_S = 500e-6; /* of work without a break, which calls up another loop */
static const double DUTY_S = 0.002;     /* without a backlog, which lets one go again */
static const double POLL_S = 50e-6, SPARE_CHECK_S = 0.004;
/* How long the first loop stays after a request that was not the lone reader's. */
static const double FEEDER_STAY_S = 0.005, OTHERS_STAY_S = 0.5;

static struct waiter {
    _Alignas(128) _Atomic uint64_t beats; /* counts up while the loop moves */
    uint64_t beats_seen;                  /* of the loops before it */
    double busy_since;                    /* 0 after a wait */
    int for_requests, for_both, bell;
} waiters[MOST_LOOPS];
static unsigned loops;

static _Atomic unsigned last_on_duty;
static _Atomic double backlog_at, others_until;

/* The thread that opened last, and how many opens in a row were its own. A race only miscounts. */
static _Atomic uint32_t lone_thread;
static _Atomic uint64_t lone_opens;

static bool watch(int poller, int fd, uint32_t events) {
    return !epoll_ctl(poller, EPOLL_CTL_ADD, fd, &(struct epoll_event){.events = events});
}

/* It gets two pollers, so that a load which nobody waits for yet wakes nobody.
 *
 * A request wakes one loop and leaves no mark in the others' pollers. So whoever is woken must read
 * until there is none, or ring the first loop, which hears its bell wherever it waits. */
bool open_waiting(unsigned loop, int fd, int loads_fd) {
    struct waiter *waiter = &waiters[loop];
    loops = loop + 1;
    last_on_duty = FIRST;
    waiter->for_requests = epoll_create1(EPOLL_CLOEXEC);
    waiter->for_both = epoll_create1(EPOLL_CLOEXEC);
    waiter->bell = eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK);
    if (loop == FIRST && !(watch(waiter->for_requests, waiter->bell, EPOLLIN | EPOLLET) &&
                           watch(waiter->for_both, waiter->bell, EPOLLIN | EPOLLET)))
        return false;
    return waiter->bell >= 0 && watch(waiter->for_requests, fd, EPOLLIN | EPOLLEXCLUSIVE) &&
           watch(waiter->for_both, fd, EPOLLIN | EPOLLEXCLUSIVE) &&
           watch(waiter->for_both, loads_fd, EPOLLIN | EPOLLET);
}

static bool await_event(unsigned loop, bool for_disk, int timeout_ms) {
    struct epoll_event events[2];
    int poller = for_disk ? waiters[loop].for_both : waiters[loop].for_requests;
    return epoll_wait(poller, events, 2, timeout_ms);
}

static void await_bell(unsigned loop, int timeout_ms) {
    eventfd_t rings;
    if (poll(&(struct pollfd){waiters[loop].bell, POLLIN, 0}, 1, timeout_ms) > 0)
        eventfd_read(waiters[loop].bell, &rings);
}

static void ring(unsigned loop) {
    if (loop < loops)
        eventfd_write(waiters[loop].bell, 1);
}

/* Whether any loop before this one has moved since it last asked. */
static bool others_move(unsigned loop) {
    uint64_t beats = 0, seen = waiters[loop].beats_seen;
    for (unsigned other = 0; other < loop; other++)
        beats += waiters[other].beats;
    waiters[loop].beats_seen = beats;
    return beats != seen;
}

static void call_up_another(double now) {
    unsigned last = last_on_duty;
    backlog_at = now;
    if (last + 1 < loops && atomic_compare_exchange_strong(&last_on_duty, &last, last + 1)) {
        ring(last + 1);
        ring(last + 2); /* which now has to look after the others */
    }
}

static bool is_alone(void) {
    return lone_opens >= OPENS_TO_BE_ALONE;
}

void note_open(uint32_t thread) {
    if (thread != lone_thread) {
        lone_thread = thread;
        dismiss_companion();
    } else if (++lone_opens == OPENS_TO_BE_ALONE) {
        ring(COMPANION);
    }
}

void dismiss_companion(void) {
    if (lone_opens && atomic_exchange(&lone_opens, 0) >= OPENS_TO_BE_ALONE)
        ring(FIRST);
}

void note_request(unsigned loop, uint32_t thread) {
    struct waiter *waiter = &waiters[loop];
    double now = monotonic();
    waiter->beats += 1;
    if (!waiter->busy_since) {
        waiter->busy_since = now;
    } else if (now - waiter->busy_since > BACKLOG_S && loop != COMPANION) {
        waiter->busy_since = now;
        call_up_another(now);
    }
    /* Such a request must not wait until the lone reader next leaves its CPU to the companion. */
    if (thread && thread != lone_thread && is_alone()) {
        double was_until = others_until;
        double until = now + (thread == pids[FEEDER_LANE] ? FEEDER_STAY_S : OTHERS_STAY_S);
        others_until = MOST(was_until, until);
        if (was_until <= now)
            ring(FIRST);
    }
}

void await_turn(unsigned loop) {
    while (loop == COMPANION && !(is_alone() && stay_with(lone_thread, lone_opens))) {
        dismiss_companion();
        ring(FIRST); /* a request may have woken this loop alone */
        leave_reader();
        await_bell(COMPANION, FOR_EVER);
    }
}

static void wait_as_companion(void) {
    if (follow_reader())
        await_event(COMPANION, false, RECHECK_MS);
    else
        dismiss_companion();
}

/* The lone reader pre-empts the companion with each answer, so its next request would wake this
 * loop, only for that to lose the race for it. Returns true if it has waited, and so must read. */
static bool stand_aside(void) {
    bool has_waited = false;
    for (uint64_t opens; (opens = lone_opens) >= OPENS_TO_BE_ALONE;) {
        if (!others_move(FIRST) || others_until > monotonic()) {
            /* Not for long: a request that wakes a starved companion wakes nobody else. */
            if (!await_event(FIRST, false, BACKSTOP_MS) && lone_opens == opens)
                dismiss_companion(); /* the reader has stopped, which the companion may miss */
            return true;
        }
        await_bell(FIRST, BACKSTOP_MS);
        has_waited = true;
    }
    return has_waited;
}

/* All of the machine's threads count against this process's cores, as they may be on them. */
static bool is_core_spare(double now) {
    static double checked_at, runnable;
    if (now - checked_at > SPARE_CHECK_S) {
        long count = runnable_threads();
        checked_at = now;
        runnable += ((count < 0 ? cores + 1.0 : (double)count) - runnable) / 4;
    }
    return cores > 1 && runnable < cores + 0.5;
}

static void wait_as_first(bool for_disk) {
    if (!for_disk && stand_aside())
        return;
    double now = monotonic();
    if (!is_alone() && is_core_spare(now))
        while (monotonic() < now + POLL_S)
            if (await_event(FIRST, for_disk, 0))
                return;
    await_event(FIRST, for_disk, FOR_EVER);
}

static void wait_as_reserve(unsigned loop) {
    for (;;) {
        unsigned last = last_on_duty;
        if (loop < last || (loop == last && monotonic() - backlog_at < DUTY_S)) {
            if (await_event(loop, false, BACKSTOP_MS))
                return;
        } else if (loop == last) {
            atomic_compare_exchange_strong(&last_on_duty, &last, last - 1);
        } else if (loop > last + 1) {
            await_bell(loop, FOR_EVER);
        } else if (others_move(loop)) {
            await_bell(loop, BACKSTOP_MS);
        } else { /* They are idle or stuck, and a request wakes this loop only if not idle. */
            await_event(loop, false, FOR_EVER);
            call_up_another(monotonic());
            return;
        }
    }
}

void await_work(unsigned loop, bool for_disk) {
    waiters[loop].busy_since = 0;
    if (loop == FIRST)
        wait_as_first(for_disk);
    else if (for_disk)
        await_event(loop, true, FOR_EVER);
    else if (loop == COMPANION)
        wait_as_companion();
    else
        wait_as_reserve(loop);
}
