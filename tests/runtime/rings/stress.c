/* Two threads pass a known stream through a small ring, in pieces of random sizes and with random sleeps.
 * Each sleeps until the other wakes it, so a lost wake-up hangs the program. Then random headers are tried.
 *
 *     stress PIECES
 */
#define RING_WITHOUT_PYTHON
#include RING_SOURCE
#include <semaphore.h>
#include <stdio.h>
#include <stdlib.h>

enum { CAPACITY = 1 << 15, LONGEST = 3 * CAPACITY, PERIOD = 251 };
#define CHECK(condition) ((condition) || (fprintf(stderr, "failed: %s\n", #condition), exit(1), 0))

static char pattern[LONGEST + PERIOD];
static sem_t wake_ups, answers;
static _Atomic uint64_t awaited, total;
static long pieces;

/* Positions start just short of 4 GB, so that they wrap. */
static End end_of(Header *header, char *data) { return (End){header, data, CAPACITY, -100000, -100000, false}; }

static void sleep_sometimes(unsigned *seed) {
    if (rand_r(seed) % 4096 == 0) usleep(rand_r(seed) % 200);
    if (rand_r(seed) % 16 == 0) for (volatile int left = rand_r(seed) % 500; left; left--);
}

static void *write_stream(void *argument) {
    End *end = argument;
    unsigned seed = 1;
    uint64_t sent = 0;
    for (long piece = 1; piece <= pieces; piece++) {
        size_t size = 1 + rand_r(&seed) % (rand_r(&seed) % 512 ? 64 : LONGEST);
        bool awaits = piece == pieces || rand_r(&seed) % 32 == 0;
        if (piece == pieces) total = sent + size;
        if (awaits) awaited = sent + size;
        while (size) {
            int64_t count = write_some(end, pattern + sent % PERIOD, size);
            CHECK(count != DAMAGED);
            if (must_wake_reader(end)) sem_post(&wake_ups);
            sent += count;
            if ((size -= count)) wait_for_room(end);
        }
        if (awaits) sem_wait(&answers);
        sleep_sometimes(&seed);
    }
    return NULL;
}

static void read_stream(End *end) {
    unsigned seed = 2;
    for (uint64_t received = 0; !total || received < total; sleep_sometimes(&seed)) {
        int64_t count = readable(end);
        CHECK(count != DAMAGED);
        if (!count) {
            if (announce_sleep(end)) sem_wait(&wake_ups);
            announce_waking(end);
            continue;
        }
        char *bytes = malloc(count);
        CHECK(read_all(end, bytes, count) && !memcmp(bytes, pattern + received % PERIOD, count));
        free(bytes);
        if ((received += count) == awaited) sem_post(&answers);
    }
}

/* Most of these counters pass their checksum, so that only the bounds stand between them and the memory. */
static void try_random_headers(Header *header, char *data) {
    unsigned seed = 3;
    long refused = 0, tries = 20000;
    for (long try = 0; try < tries; try++) {
        End reader = end_of(header, data), writer = end_of(header, data);
        reader.origin = writer.origin = rand_r(&seed);
        header->origin = try % 2 ? reader.origin : (uint32_t)rand_r(&seed);
        header->written = sealed(reader.position + rand_r(&seed) % LONGEST - CAPACITY) ^ (try % 7 == 0);
        int64_t count = readable(&reader);
        char *bytes = malloc(count > 0 ? count : 1);
        refused += count == DAMAGED || (count && !read_all(&reader, bytes, count));
        free(bytes);
        header->consumed = sealed(writer.position - rand_r(&seed) % LONGEST + CAPACITY);
        CHECK(write_some(&writer, pattern, rand_r(&seed) % LONGEST) <= CAPACITY);
    }
    CHECK(refused > tries / 2 && refused < tries);
}

int main(int count, char **arguments) {
    pieces = atol(arguments[1]);
    for (size_t index = 0; index < sizeof pattern; index++) pattern[index] = index % PERIOD;
    Header *header = calloc(1, sizeof(Header));
    char *data = malloc(CAPACITY);
    End writer = end_of(header, data), reader = end_of(header, data);
    header->written = header->consumed = sealed(header->origin = reader.position);
    sem_init(&wake_ups, 0, 0);
    sem_init(&answers, 0, 0);
    pthread_t thread;
    pthread_create(&thread, NULL, write_stream, &writer);
    read_stream(&reader);
    pthread_join(thread, NULL);
    try_random_headers(header, data);
    free(header);
    free(data);
    puts("passed");
}
