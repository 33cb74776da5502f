/* One engine's use of the drivers: its holds on them, its ring, and when `auto` turns to one. */
#pragma once

#include "gds/ring.h"

struct gds_client;

/* Keeps the pointer. NULL when out of memory. */
struct gds_client *gds_client_create(const duct_engine_options *settings);
void gds_client_destroy(struct gds_client *client);

struct gds_ring *gds_client_ring(struct gds_client *client);

enum gds_prospect { GDS_UNWANTED, GDS_IMPOSSIBLE, GDS_NOT_WORTH_IT, GDS_WORTH_TRYING };

/* For `auto`, about to move `nbytes` past the page cache with `later_bytes` to follow. Never waits
 * for a driver. Gives the driver meant, or for GDS_IMPOSSIBLE the refusal. */
enum gds_prospect gds_client_weigh(struct gds_client *client, duct_gds wanted, uint64_t nbytes,
                                   uint64_t later_bytes, const struct gds_driver **driver,
                                   struct refusal *refusal);

/* Opens the driver and holds it until the client ends. Only `is_forced` tries again after a
 * failure. */
bool gds_client_open(struct gds_client *client, const struct gds_driver *driver, bool is_forced,
                     struct refusal *refusal);
