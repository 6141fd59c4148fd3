/* Finds the stored records for a file's bytes, and checks and decodes them: see docs/format.md. */
#pragma once

#include <sys/uio.h>

#include "shared.h"

enum {
    MOST_SPANS = 48, /* of one read; the keeper answers where blocks are smaller still */
    MOST_PARTS = MOST_READ_BYTES / PIECE_BYTES + 2 * MOST_SPANS,
};

/* A run of bytes in a segment's file. */
struct extent {
    uint32_t segment;
    uint64_t offset, length;
};

/* The bytes that a read wants of one block, and the pieces of its record that hold them. */
struct span {
    struct extent extent;
    uint32_t row;
    uint64_t stamp;
    uint64_t first, limit; /* in the file: where those pieces begin, and where the block ends */
    uint64_t start, stop;  /* in the file: what is wanted */
};

/* Collects checked bytes, for one thread. The first part is left free for a message's header. */
struct decoder {
    struct iovec parts[1 + MOST_PARTS];
    int count;
    size_t length; /* without the header */
    void *zstd;
    size_t expanded_bytes;
    char expanded[MOST_READ_BYTES + 2 * PIECE_BYTES];
};

/* Returns the number of spans, 0 beyond the file's end, and -1 unless all of them are stored. */
int locate(uint32_t node, uint64_t offset, uint32_t size, struct span spans[MOST_SPANS]);

void rewind_decoder(struct decoder *decoder);
void close_decoder(struct decoder *decoder);

/* Adds the span's bytes, which may point into `pieces`: its extent's content. False if damaged. */
bool decode(struct decoder *decoder, const struct span *span, const char *pieces);
