#include "save/commit_order.h"

#include "base/monitor.h"

#include <math.h>
#include <string.h>

/* Under the process lock. After a fork the parent's saves stay listed, and are ignored. */
static struct commit_order *latest;

static const char *folder_of(const struct destination *destination) {
    return destination->location ? destination->location : destination->folder;
}

static bool have_same_path(const struct commit_order *own, const struct commit_order *other) {
    const struct destination *first = own->destination, *second = other->destination;
    return other->generation == own->generation &&
           strcmp(folder_of(first), folder_of(second)) == 0 &&
           ((first->makes_folder && second->makes_folder) ||
            strcmp(first->name, second->name) == 0);
}

void commit_order_join(struct commit_order *order, const struct destination *destination) {
    unsigned generation = process_generation();
    process_lock();
    *order = (struct commit_order){
        .earlier = latest, .destination = destination, .generation = generation};
    latest = order;
    process_unlock();
}

static bool other_is_committing(const struct commit_order *order) {
    for (const struct commit_order *other = latest; other; other = other->earlier)
        if (other->is_committing && have_same_path(order, other))
            return true;
    return false;
}

bool commit_order_acquire(struct commit_order *order) {
    process_lock();
    while (other_is_committing(order))
        process_wait(INFINITY);
    bool may_commit = order->is_committing = !order->is_superseded;
    process_unlock();
    return may_commit;
}

void commit_order_release(struct commit_order *order, bool has_committed) {
    process_lock();
    order->is_committing = false;
    process_wake();
    for (struct commit_order *other = order->earlier; has_committed && other;
         other = other->earlier)
        other->is_superseded |= have_same_path(order, other);
    for (struct commit_order *other = latest; has_committed && other != order;
         other = other->earlier)
        other->is_preceded |= have_same_path(order, other);
    process_unlock();
}

bool commit_order_was_preceded(const struct commit_order *order) {
    process_lock();
    bool is_preceded = order->is_preceded;
    process_unlock();
    return is_preceded;
}

bool commit_order_has_company(const struct commit_order *order) {
    process_lock();
    const struct commit_order *other = latest;
    while (other && (other == order || !have_same_path(order, other)))
        other = other->earlier;
    process_unlock();
    return other != NULL;
}

bool commit_order_was_superseded(const struct commit_order *order) {
    process_lock();
    bool is_superseded = order->is_superseded;
    process_unlock();
    return is_superseded;
}

void commit_order_leave(struct commit_order *order) {
    if (!order->destination)
        return;
    process_lock();
    struct commit_order **link = &latest;
    while (*link != order)
        link = &(*link)->earlier;
    *link = order->earlier;
    process_unlock();
}
