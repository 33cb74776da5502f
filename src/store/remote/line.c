#include "store/remote/line.h"

#include "base/thread.h"
#include "store/remote.h"

#include <stdlib.h>

/* A line has a connection to the server, and one to where that redirects. */
enum { MOST_IDLE_LINES = 128, CONNECTIONS_IN_LINE = 2 };

static pthread_once_t start_once = PTHREAD_ONCE_INIT;
static bool has_started;

/* Under the process lock. */
static struct line *idle, *inherited;
static size_t idle_count;
static unsigned generation;

static void start_curl(void) {
    has_started = curl_global_init(CURL_GLOBAL_DEFAULT) == CURLE_OK;
}

static sigset_t broken_pipe(void) {
    sigset_t signals;
    sigemptyset(&signals);
    sigaddset(&signals, SIGPIPE);
    return signals;
}

struct pipe_guard pipe_guard_begin(void) {
    struct pipe_guard guard;
    sigset_t signals = broken_pipe();
    pthread_sigmask(SIG_BLOCK, &signals, &guard.previous);
    return guard;
}

void pipe_guard_end(const struct pipe_guard *guard) {
    if (sigismember(&guard->previous, SIGPIPE))
        return;
    sigset_t signals = broken_pipe();
    sigtimedwait(&signals, NULL, &(struct timespec){0});
    pthread_sigmask(SIG_SETMASK, &guard->previous, NULL);
}

static void destroy(struct line *line) {
    struct pipe_guard guard = pipe_guard_begin();
    curl_easy_cleanup(line->easy);
    if (line->multi)
        curl_multi_cleanup(line->multi);
    pipe_guard_end(&guard);
    free(line);
}

/* A forked child sets its parent's aside: even closing one would write to the shared socket. */
static struct line *take_idle(void) {
    process_lock();
    for (struct line *next; generation != process_generation() && idle; idle = next) {
        next = idle->next;
        idle->next = inherited;
        inherited = idle;
        idle_count--;
    }
    generation = process_generation();
    struct line *line = idle;
    if (line) {
        idle = line->next;
        idle_count--;
    }
    process_unlock();
    return line;
}

struct line *line_take(void) {
    struct line *line = take_idle();
    if (line)
        return line;
    pthread_once(&start_once, start_curl);
    if (!has_started || !(line = calloc(1, sizeof *line)))
        return NULL;
    if (!(line->multi = curl_multi_init()) || !(line->easy = curl_easy_init())) {
        destroy(line);
        return NULL;
    }
    curl_multi_setopt(line->multi, CURLMOPT_MAXCONNECTS, (long)CONNECTIONS_IN_LINE);
    return line;
}

void line_give_back(struct line *line) {
    curl_easy_reset(line->easy);
    process_lock();
    bool is_kept = idle_count < MOST_IDLE_LINES;
    if (is_kept) {
        line->next = idle;
        idle = line;
        idle_count++;
    }
    process_unlock();
    if (!is_kept)
        destroy(line);
}

void remote_trim(void) {
    for (struct line *line; (line = take_idle());)
        destroy(line);
}
