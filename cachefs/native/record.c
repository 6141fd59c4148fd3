#include "record.h"

#include <endian.h>
#include <string.h>

#include "hits.h"

struct __attribute__((packed)) piece_header {
    uint32_t stored_bytes;
    uint64_t checksum;
};

enum { HEADER_BYTES = sizeof(struct piece_header), PIECE_STRIDE = HEADER_BYTES + PIECE_BYTES };

static uint64_t pieces_in(uint64_t bytes) {
    return (bytes + PIECE_BYTES - 1) / PIECE_BYTES;
}

/* Where no piece is compressed, each has a known place, and the others need not be read. */
static void narrow(struct span *span) {
    uint64_t bytes = span->limit - span->first;
    if (span->extent.length != bytes + HEADER_BYTES * pieces_in(bytes))
        return;
    uint64_t skipped = (span->start - span->first) / PIECE_BYTES;
    uint64_t end = LEAST(span->extent.length, pieces_in(span->stop - span->first) * PIECE_STRIDE);
    span->extent.offset += skipped * PIECE_STRIDE;
    span->extent.length = end - skipped * PIECE_STRIDE;
    span->first += skipped * PIECE_BYTES;
}

static bool holds(uint32_t row, uint64_t offset) {
    return block_segment[row] && offset - block_start[row] < block_size[row];
}

/* The stored block that has this byte, or 0. See `Tables.start` for a file's first. */
static uint32_t find_block(uint32_t node, uint64_t offset) {
    uint32_t row = node_data[node];
    if (row < rows && block_segment[row] && offset < block_size[row])
        return row;
    row = block_heads[(node * GOLDEN + (uint32_t)(offset / block_bytes)) & *block_mask];
    for (int links = 0; row && links < MOST_LINKS_FOLLOWED; links++, row = block_links[row])
        if (block_node[row] == node && holds(row, offset))
            return row;
    return 0;
}

/* False if the block has just been evicted. Its bytes change only while its segment is 0, and no
 * place ever recurs, so what is read between two sights of one place belongs together. */
static bool describe(struct span *span, uint32_t node, uint32_t row) {
    struct extent *extent = &span->extent;
    span->row = row;
    extent->segment = block_segment[row];
    extent->offset = block_offset[row];
    extent->length = block_length[row];
    span->first = row == node_data[node] ? 0 : block_start[row];
    span->limit = span->first + block_size[row];
    return extent->segment && block_segment[row] == extent->segment &&
           block_offset[row] == extent->offset;
}

int locate(uint32_t node, uint64_t offset, uint32_t size, struct span spans[MOST_SPANS]) {
    uint64_t stamp = node_stamp[node], length = size_of(node);
    /* The keeper clears the stamp before it changes the size. */
    if (!stamp || node_stamp[node] != stamp || !is_readable(node) || size > MOST_READ_BYTES)
        return -1;
    if (offset >= length)
        return 0;
    uint64_t stop = offset + LEAST(size, length - offset);
    int count = 0;
    for (; offset < stop; count++) {
        struct span *span = &spans[count];
        if (count == MOST_SPANS || !describe(span, node, find_block(node, offset)))
            return -1;
        if (offset < span->first || offset >= span->limit)
            return -1;
        span->stamp = stamp;
        span->start = offset;
        span->stop = offset = LEAST(stop, span->limit);
        narrow(span);
    }
    return count;
}

void rewind_decoder(struct decoder *decoder) {
    decoder->count = 1;
    decoder->length = decoder->expanded_bytes = 0;
}

void close_decoder(struct decoder *decoder) {
    if (decoder->zstd)
        ZSTD_freeDCtx(decoder->zstd);
    decoder->zstd = NULL;
}

static const char *expand(struct decoder *decoder, const char *frame, size_t stored, size_t bytes) {
    char *to = decoder->expanded + decoder->expanded_bytes;
    if (bytes > sizeof decoder->expanded - decoder->expanded_bytes)
        return NULL;
    if (!decoder->zstd && !(decoder->zstd = ZSTD_createDCtx()))
        return NULL;
    decoder->expanded_bytes += bytes;
    return ZSTD_decompressDCtx(decoder->zstd, to, bytes, frame, stored) == bytes ? to : NULL;
}

bool decode(struct decoder *decoder, const struct span *span, const char *pieces) {
    uint64_t left = span->extent.length;
    for (uint64_t offset = span->first; offset < span->stop; offset += PIECE_BYTES) {
        struct piece_header header;
        if (left < HEADER_BYTES)
            return false;
        memcpy(&header, pieces, HEADER_BYTES);
        size_t stored = le32toh(header.stored_bytes);
        if (stored > left - HEADER_BYTES)
            return false;
        const char *piece = pieces + HEADER_BYTES;
        pieces = piece + stored;
        left -= HEADER_BYTES + stored;

        size_t bytes = LEAST(PIECE_BYTES, span->limit - offset);
        if (offset + bytes <= span->start)
            continue;
        if (XXH3_64bits_withSeed(piece, stored, span->stamp + offset) != le64toh(header.checksum))
            return false;
        if (stored != bytes && !(piece = expand(decoder, piece, stored, bytes)))
            return false;
        if (decoder->count > MOST_PARTS)
            return false;
        size_t from = MOST(span->start, offset) - offset, to = LEAST(span->stop - offset, bytes);
        decoder->parts[decoder->count++] = (struct iovec){(char *)piece + from, to - from};
        decoder->length += to - from;
    }
    return true;
}
