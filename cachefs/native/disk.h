/* Reads the segments' files with O_DIRECT, at once or through the kernel's AIO. For any thread.
 *
 * Nothing here is trusted: a descriptor that another thread closes just before it is used, like a
 * place that has gone stale, gives bytes that fail their checksum.
 */
#pragma once

#include <linux/aio_abi.h>

#include "record.h"

enum { ALIGNMENT = 4096 }; /* the device's, whatever the size of a page */

/* Untouched memory in huge pages: one page to pin, and one segment for the device. Or NULL. */
char *map_buffer(size_t bytes);

/* The least extent around this one that O_DIRECT can read. */
struct extent aligned(struct extent extent);
bool contains(struct extent outer, struct extent inner);

/* After a failure, as the segment may have been put back meanwhile. */
void close_segment(uint32_t segment);
void close_segments(void);

/* How much `read_now` may need for the spans of one read. */
size_t scratch_bytes(void);
/* Waits for the disk, and decodes the spans. The decoder may then point into `scratch`. */
bool read_now(struct decoder *decoder, const struct span *spans, int count, char *scratch);

/* 0 where AIO is not to be had, which the calls below then refuse. */
aio_context_t aio_open(unsigned most_reads);
bool aio_prepare(struct iocb *read, struct extent whole, char *buffer, uint64_t tag);
/* Returns how many of the reads were taken. */
int aio_submit(aio_context_t context, struct iocb **reads, int count);
/* Returns how many have ended, after waiting for `least`. */
int aio_collect(aio_context_t context, int least, int most, struct io_event *events);
