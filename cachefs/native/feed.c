#include "feed.h"

#include <errno.h>
#include <linux/fuse.h>

#include "disk.h"
#include "hits.h"

enum {
    MOST_READS = 32,
    BATCH_BYTES = 2 << 20,
    MOST_JOINED_BYTES = 512 << 10, /* neighbouring records are read as one */
    MOST_GAP_BYTES = 16 << 10,     /* even with a few of LMDB's own pages between them */
};

static struct batch {
    char *buffer;
    int count, under_way;
    struct extent extents[MOST_READS]; /* aligned; once finished, cut to what was read */
    char *places[MOST_READS];
} batches[2], *coming = &batches[0], *ready = &batches[1];

static int device;
static aio_context_t context;
static char *scratch;
static struct decoder decoder;

bool open_feed(int fd) {
    device = fd;
    context = aio_open(MOST_READS);
    scratch = map_buffer(scratch_bytes());
    coming->buffer = map_buffer(BATCH_BYTES);
    ready->buffer = map_buffer(BATCH_BYTES);
    coming->count = ready->count = 0;
    return scratch && coming->buffer && ready->buffer;
}

static bool add_to_batch(struct extent whole) {
    char *place = coming->buffer, *end = coming->buffer + BATCH_BYTES;
    if (coming->count) {
        struct extent *last = &coming->extents[coming->count - 1];
        uint64_t gap = whole.offset - (last->offset + last->length); /* huge if it lies before */
        uint64_t joined = last->length + gap + whole.length;
        place = coming->places[coming->count - 1];
        if (whole.segment == last->segment && gap <= MOST_GAP_BYTES &&
            joined <= LEAST(MOST_JOINED_BYTES, (uint64_t)(end - place))) {
            last->length = joined;
            return true;
        }
        place += last->length;
    }
    if (coming->count == MOST_READS || whole.length > (uint64_t)(end - place))
        return false;
    coming->extents[coming->count] = whole;
    coming->places[coming->count++] = place;
    return true;
}

size_t start_batch(const uint32_t *nodes, size_t count) {
    size_t taken = 0;
    coming->count = 0;
    for (struct span spans[MOST_SPANS]; taken < count; taken++) {
        uint32_t node = nodes[taken];
        bool is_due = node < rows && fed[node] == QUEUED;
        if (is_due && locate(node, 0, MOST_READ_BYTES, spans) > 0 &&
            !add_to_batch(aligned(spans[0].extent)))
            break;
    }
    struct iocb reads[MOST_READS], *listed[MOST_READS];
    int prepared = 0;
    for (int n = 0; n < coming->count; n++) {
        if (aio_prepare(&reads[n], coming->extents[n], coming->places[n], (uint64_t)n))
            listed[prepared++] = &reads[n];
        coming->extents[n].length = 0;
    }
    coming->under_way = aio_submit(context, listed, prepared);
    return LEAST(MOST(taken, 1), count);
}

void finish_batch(void) {
    struct io_event events[MOST_READS];
    while (coming->under_way) {
        int ended = aio_collect(context, coming->under_way, MOST_READS, events);
        for (int n = 0; n < ended; n++)
            coming->extents[events[n].data].length = (uint64_t)MOST(events[n].res, 0);
        coming->under_way -= ended;
    }
    struct batch *finished = coming;
    coming = ready;
    ready = finished;
}

static bool decode_from_batch(const struct span *span) {
    rewind_decoder(&decoder);
    for (int n = 0; n < ready->count; n++) {
        struct extent read = ready->extents[n];
        if (contains(read, span->extent))
            return decode(&decoder, span, ready->places[n] + (span->extent.offset - read.offset));
    }
    return false;
}

static bool read_content(uint32_t node, uint64_t offset) {
    struct span spans[MOST_SPANS];
    int count = locate(node, offset, MOST_READ_BYTES, spans);
    return (count == 1 && decode_from_batch(spans)) ||
           (count > 0 && read_now(&decoder, spans, count, scratch));
}

static bool may_store(uint32_t node, uint64_t stamp) {
    bool is_taken = (uint16_t)(keeper_opens[node] + server_opens[node]);
    return !is_taken && !(node_flags[node] & BARS_OPEN) && node_stamp[node] == stamp &&
           fed[node] == QUEUED;
}

static int store(uint32_t node, uint64_t offset) {
    struct {
        struct fuse_out_header header;
        struct fuse_notify_store_out store;
    } out = {{(uint32_t)(sizeof out + decoder.length), FUSE_NOTIFY_STORE, 0},
             {node, offset, (uint32_t)decoder.length, 0}};
    decoder.parts[0] = (struct iovec){&out, sizeof out};
    return writev(device, decoder.parts, decoder.count) < 0 ? errno : 0;
}

int feed(uint32_t node) {
    uint64_t stamp = node_stamp[node], size = size_of(node);
    for (uint64_t offset = 0; offset < LEAST(size, MOST_FED_BYTES); offset += MOST_READ_BYTES) {
        if (!read_content(node, offset))
            return 0;
        flags[FEEDING] = node; /* before the last look at the node */
        bool is_allowed = may_store(node, stamp);
        int error = is_allowed ? store(node, offset) : 0;
        flags[FEEDING] = 0;
        if (!is_allowed || error)
            return error;
        counters[FED_BYTES] += (int64_t)decoder.length;
    }
    uint8_t queued = (uint8_t)QUEUED;
    atomic_compare_exchange_strong(&fed[node], &queued, (uint8_t)FED);
    return 0;
}
