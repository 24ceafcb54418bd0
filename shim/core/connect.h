/* Finds a job's governor, or starts it. */
#pragma once

/* A socket to a governor of this user's, or -1. With no command, none is started. */
int connect_to_governor(const char *job, const char *start_command);

/* Moves a descriptor out of the way of the low numbers, which applications close and reuse without asking. */
int move_high(int fd);
