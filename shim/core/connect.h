/* Finds a job's governor, or starts it. */
#pragma once

#include "descriptors.h"

/* Why the process's resource limits leave no room for clfreq, or NULL. */
const char *limit_too_low(void);

/* A socket to a governor of this user's, or none. With no command, no governor is started. */
descriptor connect_to_governor(const char *job, const char *start_command);

/* In steady work a governor leaves messages unread for a moment. A new connection ends that at once. */
void rouse_governor(const char *job);
