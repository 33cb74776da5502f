/* Reading a task's source. Each function returns true if the read is over, well or badly, and
 * false if the task now belongs to another thread, which will call its on_read. */
#pragma once

#include "engine/task.h"

/* Chooses the route, notes why, and takes it. */
bool route_read(struct task *task);

bool route_cached_read(struct task *task, bool is_resident);
bool route_uncached_read(struct task *task, size_t alignment);
