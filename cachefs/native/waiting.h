/* Which loops take requests, and how they wait for the next.
 *
 * One loop with warm caches answers faster than several that wake each other. So only as many are
 * on duty as the load keeps busy, and the rest sleep where no request wakes them. The first of
 * those looks now and then whether the others still move. An idle mount has no timers.
 */
#pragma once

#include "shared.h"

enum { MOST_LOOPS = 64 };

/* Call for each loop in turn, before any runs: a request wakes the first of them that is free. */
bool open_waiting(unsigned loop, int fd, int loads_fd);

/* Between requests, with none parked. Returns when the loop may take the next. */
void await_turn(unsigned loop);

/* Returns when there may be a request or, `for_disk`, a load that has ended. */
void await_work(unsigned loop, bool for_disk);

void note_request(unsigned loop, uint32_t thread);
void note_open(uint32_t thread);

/* The reader gains more from a second CPU, as when it reads a large file. */
void dismiss_companion(void);
