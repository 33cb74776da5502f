/* Reading a slice's rows out of the page cache, and not the gaps between them. */
#pragma once

#include "engine/task.h"

/* Each row gets the place in the slot that a read of the whole range would give it. False, having
 * done nothing, if that read would be as quick. */
bool sparse_read(struct task *task);
