/* The process's bound on the large things being decoded at once. One alone may exceed it. */
#pragma once

#include <tensorduct.h>

/* May wait, so hold no other share meanwhile. The message names no file. */
duct_status quota_take(uint64_t nbytes, duct_error *error);
void quota_give_back(uint64_t nbytes);

/* The same for those who hold the process lock, and do their own waiting. */
bool quota_has_room(uint64_t nbytes);
void quota_count(int64_t nbytes);
