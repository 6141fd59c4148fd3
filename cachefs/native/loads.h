/* A load is a read of the store, under way or done, in a buffer of a pool that all loops share.
 *
 * One loop may start it on a guess, and another find it when the reader asks. A load holds stored
 * bytes, which are checked at each use, so it cannot go out of date.
 */
#pragma once

#include "disk.h"

struct load;

/* Returns an eventfd that is written whenever a load ends, or -1. */
int open_loads(unsigned loops);

/* Starts to read what will probably be asked for, if a buffer is to spare. */
void guess_load(struct extent extent);

/* Finds or starts the extent's load, and keeps it until `release_load`. NULL if that cannot be. */
struct load *claim_load(struct extent extent);

/* Takes note of those that have ended. Does not wait. */
void collect_loads(void);

bool has_ended(const struct load *load);

/* Of a load that has ended: the extent's content, or NULL if it could not be read. */
const char *loaded(const struct load *load, struct extent extent);

/* With `keep`, the rest of it is likely to be asked for. */
void release_load(struct load *load, bool keep);
