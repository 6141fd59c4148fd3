/* The first loop answers a lone reader from that reader's own CPU, and otherwise sleeps.
 *
 * A thread that waits for each file leaves its CPU idle while it does. An answer from another CPU
 * costs two wake-ups from idle, several times as much as the work itself; one from the same CPU is
 * a context switch. The companion is pinned there, and runs as SCHED_IDLE so that the scheduler
 * does not move the reader away from it.
 *
 * Such a thread can be starved. So it stays only while the machine has a CPU for everything that
 * wants one, and the next loop steps in as soon as it stalls or another thread makes a request.
 */
#pragma once

#include <pthread.h>

#include "shared.h"

enum { COMPANION = 0, RECHECK_MS = 20 };

/* Before each request. False if it should leave. `opens` counts the thread's opens. */
bool stay_with(uint32_t thread, uint64_t opens);

/* On finding no request, which is rare while it shares the reader's CPU. False if it cannot. */
bool follow_reader(void);

/* Gives up the CPU, and sleeps for a while if it left because the machine is crowded. */
void leave_reader(void);

/* For any loop, in place of `pthread_mutex_lock`: the holder may be a starved companion. */
void take_lock(pthread_mutex_t *lock);

/* For any loop: how many threads of the machine want a CPU now, the caller too. -1 if unknown. */
long runnable_threads(void);
