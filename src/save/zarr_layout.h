/* Lays a save out as a Zarr store: its nodes, each array's chunks, and which chunks it omits. */
#pragma once

#include "save/state.h"

/* Messages name no file. */
duct_status save_lay_out_zarr(struct save *save, duct_error *error);
