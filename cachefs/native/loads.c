#include "loads.h"

#include <pthread.h>
#include <stdlib.h>
#include <sys/eventfd.h>

#include "companion.h"

enum {
    SMALL_BYTES = 256 << 10,
    RESERVED = 4, /* free buffers that no guess may take */
    COLLECTED_AT_ONCE = 64,
};
static const double STALE_S = 0.5; /* after which a guess gives way to another guess */

struct load {
    struct extent extent; /* aligned */
    char *buffer;
    _Atomic int64_t got; /* bytes; UNDER_WAY, or 0 after a failure */
    unsigned users;
    double used_at;
    struct pool *pool;
};
enum { UNDER_WAY = -1 };

/* The loads in use come first in `loads`. The next is the one freed last, whose memory is warm. */
struct pool {
    struct load **loads;
    unsigned used, count;
    size_t buffer_bytes;
};

static struct pool pools[2];
static aio_context_t context;
static int ended_fd = -1;
static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER; /* for all but `got` and the buffers */

static bool fill_pool(struct pool *pool, unsigned count, size_t buffer_bytes) {
    char *buffers = map_buffer(count * buffer_bytes);
    struct load *loads = calloc(count, sizeof *loads);
    *pool = (struct pool){calloc(count, sizeof *pool->loads), 0, count, buffer_bytes};
    if (!buffers || !loads || !pool->loads) {
        free(loads);
        return false;
    }
    for (unsigned n = 0; n < count; n++) {
        loads[n].buffer = buffers + n * buffer_bytes;
        loads[n].pool = pool;
        pool->loads[n] = &loads[n];
    }
    return true;
}

int open_loads(unsigned loops) {
    unsigned small = 32 + 8 * loops, large = 16 + 4 * loops;
    if (!fill_pool(&pools[0], small, SMALL_BYTES) ||
        !fill_pool(&pools[1], large, MOST_READ_BYTES + 2 * PIECE_BYTES))
        return -1;
    context = aio_open(small + large);
    return ended_fd = eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK);
}

static struct load *find(struct extent extent) {
    for (struct pool *pool = pools; pool < pools + 2; pool++)
        for (unsigned n = 0; n < pool->used; n++)
            if (contains(pool->loads[n]->extent, extent))
                return pool->loads[n];
    return NULL;
}

static void give_back(struct load *load) {
    struct pool *pool = load->pool;
    unsigned n = 0;
    while (pool->loads[n] != load)
        n++;
    pool->loads[n] = pool->loads[--pool->used];
    pool->loads[pool->used] = load;
}

/* A free buffer, or else the one that has been of no use for longest, and since `idle_since`. */
static struct load *take(struct pool *pool, unsigned reserved, double idle_since) {
    if (pool->used + reserved < pool->count)
        return pool->loads[pool->used++];
    struct load *oldest = NULL;
    for (unsigned n = 0; n < pool->used; n++) {
        struct load *load = pool->loads[n];
        if (!load->users && has_ended(load) && load->used_at <= idle_since)
            idle_since = (oldest = load)->used_at;
    }
    return oldest;
}

static void submit(struct load *load, struct extent whole) {
    struct iocb read, *reads = &read;
    bool prepared = aio_prepare(&read, whole, load->buffer, (uintptr_t)load);
    read.aio_flags = IOCB_FLAG_RESFD;
    read.aio_resfd = (uint32_t)ended_fd;
    if (!prepared || !aio_submit(context, &reads, 1)) {
        load->got = 0;
        eventfd_write(ended_fd, 1); /* another loop may be waiting for it already */
    }
}

static struct load *find_or_start(struct extent extent, bool is_guess) {
    struct extent whole = aligned(extent);
    struct pool *pool = &pools[whole.length > SMALL_BYTES];
    if (!context || whole.length > pool->buffer_bytes)
        return NULL;
    double now = monotonic();
    take_lock(&lock);
    struct load *load = find(extent), *fresh = NULL;
    if (!load)
        load = fresh = is_guess ? take(pool, RESERVED, now - STALE_S) : take(pool, 0, now);
    if (fresh) {
        fresh->extent = whole;
        fresh->got = UNDER_WAY;
    }
    if (load) {
        load->users += !is_guess;
        load->used_at = now;
    }
    pthread_mutex_unlock(&lock);
    if (fresh)
        submit(fresh, whole);
    else if (!load)
        collect_loads(); /* guesses that nobody has asked for may have ended unnoticed */
    return load;
}

void guess_load(struct extent extent) {
    find_or_start(extent, true);
}

struct load *claim_load(struct extent extent) {
    return find_or_start(extent, false);
}

void collect_loads(void) {
    /* Whoever is woken for a load must find it either among the events or marked. */
    static pthread_mutex_t collecting = PTHREAD_MUTEX_INITIALIZER;
    struct io_event events[COLLECTED_AT_ONCE];
    take_lock(&collecting);
    for (int count = COLLECTED_AT_ONCE; count == COLLECTED_AT_ONCE;) {
        count = aio_collect(context, 0, COLLECTED_AT_ONCE, events);
        for (int n = 0; n < count; n++)
            ((struct load *)(uintptr_t)events[n].data)->got = MOST(events[n].res, 0);
    }
    pthread_mutex_unlock(&collecting);
}

bool has_ended(const struct load *load) {
    return load->got != UNDER_WAY;
}

const char *loaded(const struct load *load, struct extent extent) {
    uint64_t slack = extent.offset - load->extent.offset;
    return slack + extent.length <= (uint64_t)load->got ? load->buffer + slack : NULL;
}

void release_load(struct load *load, bool keep) {
    take_lock(&lock);
    if (!--load->users && !keep && has_ended(load))
        give_back(load);
    pthread_mutex_unlock(&lock);
}
