/* Answers READ from loads, and starts the loads before it is asked wherever that has paid. */
#include <pthread.h>

#include "companion.h"
#include "loop.h"
#include "waiting.h"

/* A guess at a file's first read is wasted on a `stat`, and on a file that is still in RAM. So it
 * costs credit, which first reads earn: at most a quarter as many are wasted as there are reads. */
enum { GUESS_PRICE = 4, FIRST_READ_WAGE = 5, MOST_CREDIT = 32 * GUESS_PRICE, RECENT = 256 };
static _Atomic int debt;
static _Atomic uint32_t guessed[RECENT]; /* nodes, so that LOOKUP and OPEN make one guess */

/* The kernel's read-ahead also sets how much a cold or a random read fetches from the origin, so
 * it stays small. A stream is read further ahead here instead, in the store alone. */
enum { STREAMS = 64, LEAST_RUN_BYTES = 512 << 10, MOST_AHEAD_BYTES = 4 << 20 };
static struct stream {
    uint32_t node;
    uint64_t next, run_bytes;
} streams[STREAMS];

enum { SMALL_READ_BYTES = 256 << 10 };

static bool is_small(uint64_t size) {
    return size <= LEAST(block_bytes, MOST_READ_BYTES);
}

static void guess_bytes(uint32_t node, uint64_t offset, uint32_t size) {
    struct span spans[MOST_SPANS];
    int count = locate(node, offset, size, spans);
    for (int n = 0; n < count; n++)
        guess_load(spans[n].extent);
}

void guess_first_read(uint32_t node) {
    uint64_t size = size_of(node);
    if (debt + GUESS_PRICE > MOST_CREDIT || !size || !is_small(size) || !is_stored(node))
        return;
    if (atomic_exchange(&guessed[node % RECENT], node) != node) {
        debt += GUESS_PRICE;
        guess_bytes(node, 0, (uint32_t)size);
    }
}

static void earn_credit(uint32_t node) {
    int owed = debt; /* loops may race here, which at worst miscounts */
    debt = MOST(owed - FIRST_READ_WAGE, 0);
    guessed[node % RECENT] = 0;
}

/* How many bytes of the file have been read in a row, up to the end of these. */
static uint64_t extend_run(uint32_t node, uint64_t offset, uint32_t size) {
    static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
    static unsigned turn;
    take_lock(&lock);
    struct stream *stream = streams;
    while (stream < streams + STREAMS && (stream->node != node || stream->next != offset))
        stream++;
    uint64_t before = stream < streams + STREAMS ? stream->run_bytes : 0;
    if (!before)
        stream = &streams[turn++ % STREAMS];
    *stream = (struct stream){node, offset + size, before + size};
    pthread_mutex_unlock(&lock);
    return before ? before + size : 0;
}

static void read_ahead(uint32_t node, uint64_t offset, uint32_t size) {
    uint64_t run_bytes = extend_run(node, offset, size), stop = offset + size;
    if (run_bytes < LEAST_RUN_BYTES)
        return;
    uint64_t horizon = stop + LEAST(run_bytes, MOST_AHEAD_BYTES);
    for (uint64_t at = stop + -stop % MOST_READ_BYTES; at < horizon; at += MOST_READ_BYTES)
        guess_bytes(node, at, MOST_READ_BYTES);
}

static void answer_read(struct loop *loop, const struct read *read) {
    if (loop->decoder.length)
        count_read(read->node, read->offset, loop->decoder.length);
    for (int n = 0; n < read->count; n++)
        note_block(read->node, read->spans[n].row, read->pid, &loop->last_block);
    reply_decoded(loop, read->unique);
}

static void release_loads(const struct read *read, int count, bool are_sound) {
    for (int n = 0; n < count; n++)
        release_load(read->loads[n], are_sound && read->spans[n].stop < read->spans[n].limit);
}

static bool claim_loads(struct read *read) {
    for (int n = 0; n < read->count; n++) {
        if (!(read->loads[n] = claim_load(read->spans[n].extent))) {
            release_loads(read, n, true);
            return false;
        }
    }
    return true;
}

static bool is_loaded(const struct read *read) {
    for (int n = 0; n < read->count; n++)
        if (!has_ended(read->loads[n]))
            return false;
    return true;
}

static bool answer_from_loads(struct loop *loop, const struct read *read) {
    bool is_sound = true;
    rewind_decoder(&loop->decoder);
    for (int n = 0; is_sound && n < read->count; n++) {
        const struct span *span = &read->spans[n];
        const char *pieces = loaded(read->loads[n], span->extent);
        if (!(is_sound = pieces && decode(&loop->decoder, span, pieces)))
            close_segment(span->extent.segment);
    }
    if (is_sound)
        answer_read(loop, read);
    release_loads(read, read->count, is_sound);
    return is_sound;
}

/* Returns false to leave it to the keeper. */
static bool answer_or_park(struct loop *loop, struct read *read, uint32_t size) {
    if (loop->parked_count < MOST_PARKED && claim_loads(read)) {
        if (read->count && !is_small(size_of(read->node)))
            read_ahead(read->node, read->offset, size);
        if (!is_loaded(read))
            collect_loads();
        if (is_loaded(read))
            return answer_from_loads(loop, read);
        if ((read->slot = fill_slot(loop, SLOT_READING)) >= 0) {
            loop->parked[loop->parked_count++] = *read;
            return true;
        }
        release_loads(read, read->count, true);
    }
    /* There is no AIO here, or the disk has its hands full. */
    if (!read_now(&loop->decoder, read->spans, read->count, loop->scratch))
        return false;
    answer_read(loop, read);
    return true;
}

void handle_read(struct loop *loop, uint32_t node, uint64_t offset, uint32_t size) {
    struct read read = {.unique = loop->intake->unique, .offset = offset, .node = node};
    read.pid = loop->intake->pid;
    read.count = locate(node, offset, size, read.spans);
    if (size > SMALL_READ_BYTES)
        dismiss_companion();
    if (read.count > 0 && !offset && is_small(size_of(node)))
        earn_credit(node);
    if (read.count < 0 || !answer_or_park(loop, &read, size))
        pass_on(loop);
}

void finish_reads(struct loop *loop) {
    collect_loads();
    for (int n = 0; n < loop->parked_count;) {
        struct read *read = &loop->parked[n];
        if (!is_loaded(read)) {
            n++;
            continue;
        }
        if (answer_from_loads(loop, read))
            slot_states[read->slot] = (uint8_t)SLOT_FREE;
        else
            queue_slot(read->slot);
        if (n < --loop->parked_count)
            *read = loop->parked[loop->parked_count];
    }
}
