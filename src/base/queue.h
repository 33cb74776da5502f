/* A first-in, first-out list of structs that embed a link. A zeroed queue is empty. */
#pragma once

#include <stddef.h>

struct link {
    struct link *next;
};

struct queue {
    struct link *first, *last;
};

#define CONTAINER_OF(pointer, type, member)                                                        \
    ((type *)(void *)((char *)(pointer) - offsetof(type, member)))

static inline void queue_push(struct queue *queue, struct link *link) {
    link->next = NULL;
    if (queue->first)
        queue->last->next = link;
    else
        queue->first = link;
    queue->last = link;
}

static inline struct link *queue_pop(struct queue *queue) {
    struct link *link = queue->first;
    if (link)
        queue->first = link->next;
    return link;
}
