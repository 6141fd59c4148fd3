/* What Python hands over at start-up, by name: columns of shared memory, numbers and functions.
 *
 * No place and no value is written down here, only the names and types that the C expects, and
 * `attach` refuses a column of another type. A process serves one mount, so these are globals.
 * Every access to a column is atomic and sequentially consistent, unless it says otherwise.
 */
#pragma once

#include <stdatomic.h>
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>
#include <time.h>

/* Name, type, and its `struct` code. Of a column that comes in lanes, this process's own. */
#define COLUMNS(X)                                                                                 \
    X(text, const char, 'B')                                                                       \
    X(profiles, const char, 'B')                                                                   \
    X(entry_parent, const _Atomic uint32_t, 'I')                                                   \
    X(entry_name, const _Atomic uint32_t, 'I')                                                     \
    X(entry_hash, const _Atomic uint32_t, 'I')                                                     \
    X(entry_node, const _Atomic uint32_t, 'I')                                                     \
    X(fresh_until, const _Atomic double, 'd')                                                      \
    X(name_heads, const _Atomic uint32_t, 'I')                                                     \
    X(name_links, const _Atomic uint32_t, 'I')                                                     \
    X(name_mask, const _Atomic uint32_t, 'I')                                                      \
    X(node_attrs, const _Atomic uint64_t, 'B')                                                     \
    X(node_entry, const _Atomic uint32_t, 'I')                                                     \
    X(node_flags, const _Atomic uint8_t, 'B')                                                      \
    X(node_stamp, const _Atomic uint64_t, 'Q')                                                     \
    X(node_data, const _Atomic uint32_t, 'I')                                                      \
    X(node_asked, const _Atomic uint8_t, 'B')                                                      \
    X(node_sent, const _Atomic uint8_t, 'B')                                                       \
    X(node_generation, const _Atomic uint32_t, 'I')                                                \
    X(turnovers, const _Atomic uint32_t, 'I')                                                      \
    X(stored_bytes, const _Atomic uint64_t, 'Q')                                                   \
    X(writers, const _Atomic uint16_t, 'H')                                                        \
    X(admitted, const _Atomic uint32_t, 'I')                                                       \
    X(keeper_opens, const _Atomic uint16_t, 'H')                                                   \
    X(server_opens, _Atomic uint16_t, 'H')                                                         \
    X(fed, _Atomic uint8_t, 'B')                                                                   \
    X(told_until, _Atomic float, 'f')                                                              \
    X(block_heads, const _Atomic uint32_t, 'I')                                                    \
    X(block_links, const _Atomic uint32_t, 'I')                                                    \
    X(block_mask, const _Atomic uint32_t, 'I')                                                     \
    X(block_node, const _Atomic uint32_t, 'I')                                                     \
    X(block_start, const _Atomic uint64_t, 'Q')                                                    \
    X(block_size, const _Atomic uint32_t, 'I')                                                     \
    X(block_segment, const _Atomic uint32_t, 'I')                                                  \
    X(block_offset, const _Atomic uint32_t, 'I')                                                   \
    X(block_length, const _Atomic uint32_t, 'I')                                                   \
    X(counters, _Atomic int64_t, 'q')                                                              \
    X(flags, _Atomic int64_t, 'q')                                                                 \
    X(pids, const _Atomic int64_t, 'q')                                                            \
    X(trails, char, 'B')                                                                           \
    X(trail_ends, _Atomic int64_t, 'q')                                                            \
    X(priming, _Atomic uint32_t, 'I')                                                              \
    X(slot_requests, char, 'B')                                                                    \
    X(slot_states, _Atomic uint8_t, 'B')                                                           \
    X(slot_attempts, _Atomic uint8_t, 'B')                                                         \
    X(last_filled, _Atomic uint16_t, 'H')

// clang-format off
#define NUMBERS(X)                                                                                 \
    X(rows) X(cores) X(block_bytes) X(most_descriptors) X(trail_bell) X(keeper_bell) X(slot_count) \
    X(RETIRED) X(NO_XATTRS) X(HELD) X(PRIVATE) X(BARS_LOOKUP) X(BARS_OPEN) X(BARS_READ)            \
    X(QUEUED) X(FED) X(FED_AND_OPENED) X(FED_EARLIER) X(MOST_FED_BYTES)                            \
    X(RAM_OPENS) X(SSD_OPENS) X(SSD_BYTES) X(FED_BYTES) X(FED_BUT_DROPPED) X(INTERNAL_ERRORS)      \
    X(FEEDING) X(TRAIL_UNWATCHED) X(PAGES_DROPPED)                                                 \
    X(FEEDER_LANE) X(GOLDEN) X(TRAIL_EVENTS) X(PRIMED_AT_ONCE) X(PREFERRED_IO_BYTES)               \
    X(SLOTS_PER_SERVER) X(REQUEST_BYTES) X(OPENED_FLAGS)                                           \
    X(SLOT_FREE) X(SLOT_FILLING) X(SLOT_READING) X(SLOT_QUEUED)
// clang-format on

/* Numbers that the compiler must know. `attach` refuses to run if Python's differ. */
#define FIXED_NUMBERS(X)                                                                           \
    X(ATTRS_BYTES) X(PROFILE_BYTES) X(EVENT_BYTES) X(PIECE_BYTES) X(MOST_READ_BYTES)
enum { ATTRS_BYTES = 48, PROFILE_BYTES = 24, EVENT_BYTES = 32 };
enum { PIECE_BYTES = 64 << 10, MOST_READ_BYTES = 1 << 20 };

/* Of the xxHash and zstd libraries: name, result and arguments. */
#define FUNCTIONS(X)                                                                               \
    X(XXH32, uint32_t, (const void *data, size_t length, uint32_t seed))                           \
    X(XXH3_64bits_withSeed, uint64_t, (const void *data, size_t length, uint64_t seed))            \
    X(ZSTD_createDCtx, void *, (void))                                                             \
    X(ZSTD_freeDCtx, size_t, (void *context))                                                      \
    X(ZSTD_decompressDCtx, size_t,                                                                 \
      (void *context, void *to, size_t room, const void *from, size_t length))

#define DECLARE_COLUMN(name, type, code) extern type *name;
#define DECLARE_NUMBER(name) extern uint32_t name;
#define DECLARE_FUNCTION(name, result, arguments) extern result(*name) arguments;
COLUMNS(DECLARE_COLUMN)
NUMBERS(DECLARE_NUMBER)
FUNCTIONS(DECLARE_FUNCTION)
extern const char *content_folders; /* each ends with a NUL, and an empty one ends the list */

#define LEAST(a, b) ((a) < (b) ? (a) : (b))
#define MOST(a, b) ((a) > (b) ? (a) : (b))

/* In seconds, as Python's `time.monotonic`. */
static inline double monotonic(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return (double)now.tv_sec + (double)now.tv_nsec * 1e-9;
}

static inline void sleep_for(double seconds) {
    time_t whole = (time_t)seconds;
    nanosleep(&(struct timespec){whole, (long)((seconds - (double)whole) * 1e9)}, NULL);
}
