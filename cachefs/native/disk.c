#include "disk.h"

#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <stdio.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <unistd.h>

enum { HUGE_PAGE_BYTES = 2 << 20, MOST_OPEN_SEGMENTS = 1 << 15 };

/* A segment's number above its descriptor, at the place that the number picks; 0 if none. */
static _Atomic uint64_t open_segments[MOST_OPEN_SEGMENTS];

char *map_buffer(size_t bytes) {
    char *memory = mmap(NULL, bytes + HUGE_PAGE_BYTES, PROT_READ | PROT_WRITE,
                        MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    if (memory == MAP_FAILED)
        return NULL;
    memory += -(uintptr_t)memory % HUGE_PAGE_BYTES;
    madvise(memory, bytes, MADV_HUGEPAGE);
    return memory;
}

struct extent aligned(struct extent extent) {
    uint64_t slack = extent.offset % ALIGNMENT, length = slack + extent.length;
    return (struct extent){extent.segment, extent.offset - slack, length + -length % ALIGNMENT};
}

bool contains(struct extent outer, struct extent inner) {
    return outer.segment == inner.segment && outer.offset <= inner.offset &&
           inner.offset + inner.length <= outer.offset + outer.length;
}

static int open_in(const char *folder, uint32_t segment) {
    char path[PATH_MAX];
    snprintf(path, sizeof path, "%s/content-%08x.mdb", folder, segment);
    int fd = open(path, O_RDONLY | O_CLOEXEC | O_DIRECT);
    if (fd < 0 && (fd = open(path, O_RDONLY | O_CLOEXEC)) >= 0) /* not every filesystem has it */
        posix_fadvise(fd, 0, 0, POSIX_FADV_RANDOM);
    return fd;
}

static int open_segment(uint32_t segment) {
    int fd = -1;
    for (const char *folder = content_folders; fd < 0 && *folder; folder += strlen(folder) + 1)
        fd = open_in(folder, segment);
    return fd;
}

static _Atomic uint64_t *place_of(uint32_t segment) {
    return &open_segments[segment % LEAST(most_descriptors, MOST_OPEN_SEGMENTS)];
}

static void replace(_Atomic uint64_t *place, uint64_t with) {
    uint64_t before = atomic_exchange(place, with);
    if (before)
        close((int)(uint32_t)before);
}

static int descriptor(uint32_t segment) {
    _Atomic uint64_t *place = place_of(segment);
    uint64_t known = *place;
    if (known >> 32 == segment)
        return (int)(uint32_t)known;
    int fd = open_segment(segment);
    if (fd < 0)
        return fd;
    uint64_t opened = (uint64_t)segment << 32 | (uint32_t)fd;
    while (!atomic_compare_exchange_strong(place, &known, opened)) {
        if (known >> 32 == segment) { /* another thread was quicker, and is using its own */
            close(fd);
            return (int)(uint32_t)known;
        }
    }
    if (known)
        close((int)(uint32_t)known);
    return fd;
}

void close_segment(uint32_t segment) {
    replace(place_of(segment), 0);
}

void close_segments(void) {
    for (size_t place = 0; place < MOST_OPEN_SEGMENTS; place++)
        if (open_segments[place])
            replace(&open_segments[place], 0);
}

size_t scratch_bytes(void) {
    return 2 * (size_t)block_bytes + 2 * MOST_READ_BYTES;
}

bool read_now(struct decoder *decoder, const struct span *spans, int count, char *scratch) {
    size_t room = scratch_bytes();
    rewind_decoder(decoder);
    for (const struct span *span = spans; span < spans + count; span++) {
        struct extent whole = aligned(span->extent);
        if (whole.length > room)
            return false;
        uint64_t slack = span->extent.offset - whole.offset;
        ssize_t got = pread(descriptor(whole.segment), scratch, whole.length, (off_t)whole.offset);
        if (got < (ssize_t)(slack + span->extent.length) ||
            !decode(decoder, span, scratch + slack)) {
            close_segment(whole.segment);
            return false;
        }
        scratch += whole.length;
        room -= whole.length;
    }
    return true;
}

aio_context_t aio_open(unsigned most_reads) {
    aio_context_t context = 0;
    return syscall(SYS_io_setup, most_reads, &context) ? 0 : context;
}

bool aio_prepare(struct iocb *read, struct extent whole, char *buffer, uint64_t tag) {
    int fd = descriptor(whole.segment);
    *read = (struct iocb){
        .aio_data = tag,
        .aio_lio_opcode = IOCB_CMD_PREAD,
        .aio_fildes = (uint32_t)fd,
        .aio_buf = (uintptr_t)buffer,
        .aio_nbytes = whole.length,
        .aio_offset = (int64_t)whole.offset,
    };
    return fd >= 0;
}

int aio_submit(aio_context_t context, struct iocb **reads, int count) {
    long taken = context && count ? syscall(SYS_io_submit, context, (long)count, reads) : 0;
    return (int)MOST(taken, 0);
}

int aio_collect(aio_context_t context, int least, int most, struct io_event *events) {
    struct timespec at_once = {0, 0};
    long ended;
    do {
        ended = syscall(SYS_io_getevents, context, (long)least, (long)most, events,
                        least ? NULL : &at_once);
    } while (ended < 0 && errno == EINTR);
    return (int)MOST(ended, 0);
}
