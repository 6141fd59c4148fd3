/* Puts files into the kernel's page cache: the twin of `engines/direct/pages.py`. One thread's. */
#pragma once

#include "shared.h"

bool open_feed(int fd);

/* Begins to read the first few nodes' first records. Returns how many it has dealt with. */
size_t start_batch(const uint32_t *nodes, size_t count);

/* Waits for those reads, which `feed` then uses until the next batch is finished. */
void finish_batch(void);

/* Returns 0, also where there was nothing to do, or the kernel's errno. */
int feed(uint32_t node);
