/* Faulting host memory in before it is used. These only save time, so they cannot fail. */
#pragma once

#include <stddef.h>

void pages_populate(void *data, size_t length);

/* For a destination that is about to be filled, while other threads fill its neighbours. */
void pages_prepare_block(void *data, size_t length);
